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

// caller is a connection whose message has not been read yet.
type caller struct {
	order   uint64
	raw     syscall.RawConn
	knocked atomic.Bool // set before anything is read
	heard   chan struct{}
}

// knocking reports whether a whole pass waits on the socket, or it is closed. It consumes nothing.
func knocking(fd uintptr) bool {
	var pass [passSize]byte
	n, _, err := syscall.Recvfrom(int(fd), pass[:], syscall.MSG_PEEK)
	return n == passSize || n == 0 && err == nil
}

// hasKnocked tells a caller that is worth waiting for from a silent one.
func (c *caller) hasKnocked() (yes bool) {
	_ = c.raw.Control(func(fd uintptr) { yes = knocking(fd) })
	return yes || c.knocked.Load()
}

// admit lists a connection among those that a later drain waits for.
func (j *Job) admit(conn net.Conn) func() {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return func() {}
	}
	c := &caller{raw: raw, heard: make(chan struct{})}
	j.locked(func() {
		j.admitted++
		c.order, j.callers[c] = j.admitted, struct{}{}
	})
	return func() { j.serve(conn, c) }
}

func (j *Job) serve(conn net.Conn, c *caller) {
	heard := sync.OnceFunc(func() {
		j.locked(func() { delete(j.callers, c) })
		close(c.heard)
	})
	defer heard()
	_ = conn.SetReadDeadline(time.Now().Add(2 * stall))
	if c.raw.Read(knocking) != nil && !c.hasKnocked() {
		return
	}
	c.knocked.Store(true)

	var pass [passSize]byte
	if _, err := io.ReadFull(steady{conn}, pass[:]); err != nil {
		return
	}
	from := int(binary.BigEndian.Uint32(pass[:]))
	if from >= j.env.Size || !hmac.Equal(pass[:], j.pass(from, j.env.Rank)) {
		return
	}
	in := bufio.NewReader(steady{conn})
	msg, err := readFrame[message](in, maxFrame)
	if err != nil {
		return
	}

	var r receipt
	switch msg.Kind {
	case msgWatch:
		heard()
		_ = writeFrame(conn, receipt{Shunned: j.fateOf(from) == unreachable})
		_ = conn.SetReadDeadline(time.Time{})
		_, _ = conn.Read(pass[:1])
		return
	case msgDrain:
		heard()
		j.awaitCallers(c.order)
	case msgLeave:
		j.hearNotices(from, msg.Notices)
		j.locked(func() { j.record(from, left) })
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
		data, err := readShares(in, msg.Shares, j.env.Size)
		j.takeShares(m, msg, data)
		if err != nil {
			return
		}
	}
	heard()
	_ = writeFrame(conn, r)
}

// awaitCallers waits until the messages of those admitted before this one have been read.
func (j *Job) awaitCallers(before uint64) {
	var earlier []*caller
	j.locked(func() {
		for c := range j.callers {
			if c.order < before {
				earlier = append(earlier, c)
			}
		}
	})
	for _, c := range earlier {
		if c.hasKnocked() {
			<-c.heard
		}
	}
}
