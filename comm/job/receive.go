package job

import (
	"bufio"
	"crypto/hmac"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// inbound is a connection whose message has not been read yet.
type inbound struct {
	order     uint64
	raw       syscall.RawConn
	tokenSeen atomic.Bool // set before anything is read
	heard     chan struct{}
}

// tokenWaits reports whether a whole token waits on the socket, or it is closed. It consumes nothing.
func tokenWaits(fd uintptr) bool {
	var token [tokenSize]byte
	n, _, err := syscall.Recvfrom(int(fd), token[:], syscall.MSG_PEEK)
	return n == tokenSize || n == 0 && err == nil
}

// hasSentToken tells a caller that is worth waiting for from a silent one.
func (c *inbound) hasSentToken() (yes bool) {
	_ = c.raw.Control(func(fd uintptr) { yes = tokenWaits(fd) })
	return yes || c.tokenSeen.Load()
}

// admit lists a connection among those that a later drain waits for.
func (j *Job) admit(conn net.Conn) func() {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return func() {}
	}
	c := &inbound{raw: raw, heard: make(chan struct{})}
	j.locked(func() {
		j.admitted++
		c.order, j.inbound[c] = j.admitted, struct{}{}
	})
	return func() { j.serve(conn, c) }
}

func (j *Job) serve(conn net.Conn, c *inbound) {
	heard := sync.OnceFunc(func() {
		j.locked(func() { delete(j.inbound, c) })
		close(c.heard)
	})
	defer heard()
	_ = conn.SetReadDeadline(time.Now().Add(2 * stallLimit))
	if c.raw.Read(tokenWaits) != nil && !c.hasSentToken() {
		return
	}
	c.tokenSeen.Store(true)

	var token [tokenSize]byte
	if _, err := io.ReadFull(stallConn{conn}, token[:]); err != nil {
		return
	}
	from := int(binary.BigEndian.Uint32(token[:]))
	if from >= j.env.Size || !hmac.Equal(token[:], j.token(from, j.env.Rank)) {
		return
	}
	in := bufio.NewReader(stallConn{conn})
	msg, err := readFrame[message](in, maxFrame)
	if err != nil {
		return
	}

	var r receipt
	switch msg.Kind {
	case msgWatch:
		heard()
		_ = writeFrame(conn, receipt{FoundUnreachable: j.fateOf(from) == unreachable})
		_ = conn.SetReadDeadline(time.Time{})
		_, _ = conn.Read(token[:1])
		return
	case msgDrain:
		heard()
		j.awaitInbound(c.order)
	case msgLeave:
		j.hearNotices(from, msg.Notices)
		j.locked(func() {
			j.leases.leftEarly[from] = msg.Following
			j.record(from, left)
		})
	case msgDied:
		j.hearDeaths(from, msg)
	case msgRenew:
		heard()
		r = j.collectPromises(from, msg.Ranks.list())
	case msgPromise:
		j.locked(func() { r.Uninformed = j.uninformed() })
	case msgAnnounce:
		running := j.hearNotices(from, msg.Notices)
		heard()
		for _, done := range running {
			<-done
		}
	default:
		var m *meeting
		m, r = j.hearMeeting(msg)
		heard()
		data, err := readPayloads(in, msg.Payloads, j.env.Size)
		j.takePayloads(m, msg, data)
		if err != nil {
			return
		}
	}
	heard()
	_ = writeFrame(conn, r)
}

// awaitInbound waits until the messages of those admitted before this one have been read.
func (j *Job) awaitInbound(before uint64) {
	var earlier []*inbound
	j.locked(func() {
		for c := range j.inbound {
			if c.order < before {
				earlier = append(earlier, c)
			}
		}
	})
	for _, c := range earlier {
		if c.hasSentToken() {
			<-c.heard
		}
	}
}
