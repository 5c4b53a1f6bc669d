package job

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

// joinServer is rank 0's side of the rendezvous. It stays open while the job
// lives, to tell latecomers why they cannot join.
type joinServer struct {
	env     Env
	left    func(rank int) bool
	fixed   chan struct{} // closed once out and framed are set
	telling sync.WaitGroup

	mu      sync.Mutex
	peers   []netip.AddrPort // zero for a rank that is not here
	present int
	refusal string // the latest: a hint at why a rank is missing
	out     outcome
	framed  []byte
}

// host is rank 0's part. It returns the IP at which it finds its own machine.
func (j *Job) host(ctx context.Context, port uint16) (outcome, netip.Addr, error) {
	self, _ := netip.ParseAddr(cmp.Or(j.listenAt, loopback))
	l, err := j.listenAsMaster(ctx, port)
	if err != nil {
		return outcome{}, self, err
	}
	b := &joinServer{env: j.env, left: j.hasLeft, fixed: make(chan struct{}), peers: make([]netip.AddrPort, j.env.Size), present: 1}
	b.peers[0] = netip.AddrPortFrom(netip.IPv4Unspecified(), port)
	j.wg.Go(func() {
		accept(j.alive, l, &j.wg, func(c net.Conn) func() { return func() { b.serve(c) } })
	})
	select {
	case <-b.fixed:
	case <-ctx.Done():
	}
	b.mu.Lock()
	b.fixOutcome(endingOf(ctx))
	refusal := b.refusal
	b.mu.Unlock()
	b.telling.Wait()
	if b.out.Failed != nil && refusal != "" {
		missing := b.out.Failed.err(joining)
		missing.detail = "a caller was turned away: " + refusal
		return b.out, self, missing
	}
	return b.out, self, nil
}

// listenAsMaster listens at the master's port, unless Form has done so.
func (j *Job) listenAsMaster(ctx context.Context, port uint16) (net.Listener, error) {
	if j.masterListener != nil {
		return j.masterListener, nil
	}
	_, masterPort, _ := j.env.route()
	l, err := listen(j.listenAt, masterPort)
	if err == nil {
		return l, nil
	}
	// If a job has the port, it can say whether it is ours.
	brief, cancel := context.WithTimeout(ctx, answerWait)
	defer cancel()
	if _, _, why := j.callMasterOnce(brief, port); errors.Is(why, ErrRefused) {
		return nil, why
	}
	if l, err = listen(j.listenAt, masterPort); err != nil { // its holder may have been ending
		return nil, fmt.Errorf("job: rank 0 needs another port, in SEGALLOC_MASTER: %w", err)
	}
	return l, nil
}

// fixOutcome fixes the outcome, unless it is fixed. It needs b.mu.
func (b *joinServer) fixOutcome(why ending) {
	if b.framed != nil {
		return
	}
	var missing []int
	for r, peer := range b.peers {
		if !peer.IsValid() {
			missing = append(missing, r)
		}
	}
	b.out = outcome{Peers: b.peers, Salt: rand.Text()}
	if missing != nil {
		b.out = outcome{Failed: &absence{Missing: setOf(missing), Ending: why}}
	}
	b.framed = frame(b.out)
	close(b.fixed)
}

func (b *joinServer) serve(c net.Conn) {
	ch := challenge{Protocol: protocol, Nonce: rand.Text()}
	if writeFrame(c, ch) != nil {
		return
	}
	// A caller that drips bytes gets no longer than a silent one. A rank that is cut off calls again.
	_ = c.SetReadDeadline(time.Now().Add(2 * stallLimit))
	h, err := readFrame[hello](c, maxHello)
	if err != nil {
		_ = writeFrame(c, answer{Refusal: "this port is for the ranks of a segalloc job"})
		return
	}
	_ = c.SetReadDeadline(time.Time{})
	if a := b.enter(h, ch, seenAt(addressOf(c.RemoteAddr()).Addr(), h.Port)); a.Refusal != "" || a.Early {
		_ = writeFrame(c, a)
		return
	}
	_ = writeFrame(c, answer{Proof: h.proof(b.env.Secret, "master", ch)}) // the read finds a broken connection

	read := make(chan struct{})
	go func() {
		defer close(read)
		quit, err := readFrame[outcome](c, maxHello)
		b.mu.Lock()
		defer b.mu.Unlock()
		if err == nil && quit.Failed != nil {
			b.fixOutcome(quit.Failed.Ending)
		} else if b.framed == nil { // it has died, and may be started again
			b.peers[h.Rank] = netip.AddrPort{}
			b.present--
			_ = c.Close()
		}
	}()
	select {
	case <-b.fixed:
	case <-read:
	}
	b.mu.Lock()
	framed := b.framed
	b.mu.Unlock()
	_, _ = stallConn{c}.Write(framed)
	if b.telling.Done(); framed != nil {
		b.telling.Wait() // hanging up says that every rank has been sent the outcome
	}
	_ = c.Close()
	<-read
}

// seenAt is the address to publish for a rank that called from ip. Loopback
// would mean something else on every other machine.
func seenAt(ip netip.Addr, port uint16) netip.AddrPort {
	if ip.IsLoopback() {
		ip = netip.IPv4Unspecified()
	}
	return netip.AddrPortFrom(ip, port)
}

// enter lets a rank in, or says why not.
func (b *joinServer) enter(h hello, ch challenge, address netip.AddrPort) answer {
	b.mu.Lock()
	defer b.mu.Unlock()
	var refusal string
	switch {
	case string(h.ID) != b.env.ID:
		refusal = fmt.Sprintf("the master belongs to another job than %.100q", h.ID)
	case !hmac.Equal(h.Proof, h.proof(b.env.Secret, "rank", ch)):
		refusal = "SEGALLOC_SECRET differs from the master's; set it to the same string on every rank, or unset it and give every machine the same ~/" + secretFile
	case h.Size != b.env.Size:
		refusal = fmt.Sprintf("the job has %d ranks, not %d", b.env.Size, h.Size)
	case h.Rank < 0 || h.Rank >= h.Size:
		refusal = fmt.Sprintf("the job has no rank %d", h.Rank)
	case b.out.Failed != nil || b.left(h.Rank):
		return answer{Early: true}
	case b.peers[h.Rank].IsValid():
		refusal = fmt.Sprintf("the job already has a rank %d, which may be a process that an earlier launch has left running", h.Rank)
	default:
		b.telling.Add(1)
		b.peers[h.Rank] = address
		if b.present++; b.present == b.env.Size {
			b.fixOutcome("")
		}
		return answer{}
	}
	b.refusal = refusal
	return answer{Refusal: refusal}
}
