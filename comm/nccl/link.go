package nccl

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ranklist"
	"github.com/segalloc/segalloc/comm/internal/route"
	"github.com/segalloc/segalloc/comm/job"
)

// ownLink carries the notice of an abort between ranks that share no abort flag, and that the application has given no link. It lives as long as the communicator.
type ownLink struct {
	job     *job.Job
	group   string
	ranks   []int
	members []int // If it is not nil, it has each rank's number in notices.
	stop    func()
	notice  atomic.Pointer[comm.PeerError]
	closed  atomic.Bool
}

// formLink is a collective. The members give each rank's number in notices, unless they are nil.
func (e *engine) formLink(ctx context.Context, id UniqueID, members []int) (*ownLink, error) {
	at, addressErr := id.localAddress() // Only rank 0 needs the address, and Form tells the others if that rank has none.
	j, err := job.Form(ctx, e.rank, e.size, at, func(ctx context.Context, mine []byte) ([][]byte, error) { return e.lib.gather(ctx, e, mine) })
	if err != nil {
		return nil, errors.Join(err, addressErr)
	}
	l := &ownLink{job: j, group: e.id, ranks: ranklist.UpTo(e.size), members: members}
	l.stop = j.Follow(l.group, l.ranks, func(notice comm.PeerError) { l.notice.Store(l.byMember(notice)) })
	return l, nil
}

// byMember renumbers a notice of the job's own, which counts by rank. Any other notice has been written by a rank of the group.
func (l *ownLink) byMember(notice comm.PeerError) *comm.PeerError {
	if notice.Died && notice.Member < len(l.members) {
		notice.Member = l.members[notice.Member]
	}
	return &notice
}

// localAddress returns this machine's address on the network that NCCL sets the communicator up over.
// An id has a magic number, and then the socket address at which its maker listens.
func (id *UniqueID) localAddress() (netip.Addr, error) {
	var root netip.Addr
	switch socket := id[8:]; binary.NativeEndian.Uint16(socket) {
	case unix.AF_INET:
		root = netip.AddrFrom4([4]byte(socket[4:]))
	case unix.AF_INET6:
		root = netip.AddrFrom16([16]byte(socket[8:]))
		if scope := binary.NativeEndian.Uint32(socket[24:]); scope != 0 {
			root = root.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
	default:
		return root, errors.New("NCCL's id has no address that is known here")
	}
	const anyPort = 1
	return route.LocalAddress(netip.AddrPortFrom(root, anyPort))
}

func (l *ownLink) err() error {
	if notice := l.notice.Load(); notice != nil {
		return notice
	}
	return nil
}

func (l *ownLink) leased() (bool, error) {
	leased, err := l.job.Leased(l.ranks)
	if l.closed.Load() { // The communicator has ended, and has nothing left to hear.
		return true, nil
	}
	if notice, ok := errors.AsType[*comm.PeerError](err); ok {
		return false, l.byMember(*notice)
	}
	return leased, err
}

func (l *ownLink) announce(notice comm.PeerError) {
	if notice.Died { // The followers would take its member for a rank of this job.
		notice = comm.PeerError{Member: notice.Member, Fault: true, Reason: "its process is gone"}
	}
	l.job.Announce(context.Background(), l.group, l.ranks, notice)
}

func (l *ownLink) close() {
	l.closed.Store(true)
	l.stop()
	_ = l.job.Close() // The peers take a connection that breaks for an end too.
}
