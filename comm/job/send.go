package job

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// width is how many ranks a fan-out talks to at once, not counting the slow ones.
const width = 32

// post writes a message on c. The first write takes payloads along, so that a sender's death cannot part a proposal
// from its data unless that is large. A member that has the one without the other can neither finish nor lead.
func (j *Job) post(c net.Conn, to int, msg message, s *payloads) error {
	if s == nil {
		s = &payloads{}
	}
	msg.Payloads = s.count
	head := min(len(s.bytes), chunk)
	_, err := stallConn{c}.Write(slices.Concat(j.token(j.env.Rank, to), frame(msg), s.bytes[:head]))
	if err == nil {
		_, err = stallConn{c}.Write(s.bytes[head:])
	}
	return err
}

// errUnanswered means that a message was delivered, to a process that is stopped or slow.
var errUnanswered = errors.New("no answer")

// exchange delivers a message, and waits for the receipt: for as long as ctx lasts if wait is 0.
func (j *Job) exchange(ctx context.Context, to int, msg message, s *payloads, wait time.Duration) (receipt, error) {
	c, err := j.dial(ctx, j.peers[to])
	if err != nil {
		return receipt{}, err
	}
	defer closeWith(ctx, c)()
	var r receipt
	if err = j.post(c, to, msg, s); err == nil {
		if wait > 0 {
			_ = c.SetReadDeadline(time.Now().Add(wait))
		}
		r, err = readFrame[receipt](c, maxFrame)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = errUnanswered
	}
	return r, err
}

// send delivers a message unless the rank cannot be reached, and waits briefly for the receipt.
func (j *Job) send(ctx context.Context, to int, msg message, s *payloads) (r receipt, answered bool) {
	for try := range 3 {
		if j.gone(to) || !sleep(ctx, time.Duration(try)*backoff) {
			break
		}
		r, err := j.exchange(ctx, to, msg, s, answerWait)
		if err == nil || errors.Is(err, errUnanswered) || errors.Is(err, syscall.ECONNREFUSED) {
			return r, err == nil
		}
	}
	return receipt{}, false
}

// sendUntilAnswered sends a message until it is answered, the rank is gone, or ctx ends.
func (j *Job) sendUntilAnswered(ctx context.Context, to int, msg message, s *payloads) (r receipt, answered bool) {
	for pause := backoff; !j.gone(to); pause = min(2*pause, answerWait) {
		r, err := j.exchange(ctx, to, msg, s, 0)
		if err == nil || errors.Is(err, syscall.ECONNREFUSED) || !sleep(ctx, pause) {
			return r, err == nil
		}
	}
	return receipt{}, false
}

// sendUntilDelivered sends a message until it is delivered, the rank is gone, or ctx ends. It waits so long for the receipt.
func (j *Job) sendUntilDelivered(ctx context.Context, to int, msg message, wait time.Duration) (r receipt, answered bool) {
	for !j.gone(to) {
		r, err := j.exchange(ctx, to, msg, nil, wait)
		if err == nil || errors.Is(err, errUnanswered) || !sleep(ctx, backoff) {
			return r, err == nil
		}
	}
	return receipt{}, false
}

// tell sends a message to the other living ranks among these.
func (j *Job) tell(ctx context.Context, ranks []int, msg message, s *payloads) {
	j.fanOut(ranks, func(to int) { j.send(ctx, to, msg, s) })
}

// fanOut calls f for the other living ranks among these, side by side, and waits for
// all. Each rank starts at a different one, so that they do not all call on the same.
func (j *Job) fanOut(ranks []int, f func(to int)) {
	var wg sync.WaitGroup
	slots := make(chan struct{}, width)
	for i := range ranks {
		to := ranks[(i+j.env.Rank)%len(ranks)]
		if to == j.env.Rank || j.gone(to) {
			continue
		}
		slots <- struct{}{}
		wg.Go(func() {
			release := sync.OnceFunc(func() { <-slots })
			defer release()
			defer time.AfterFunc(answerWait, release).Stop()
			f(to)
		})
	}
	wg.Wait()
}

// drain reports whether every message that had reached this machine has been read. Their payloads may not have been.
func (j *Job) drain(ctx context.Context) bool {
	_, answered := j.sendUntilAnswered(ctx, j.env.Rank, message{Kind: msgDrain}, nil)
	return answered
}
