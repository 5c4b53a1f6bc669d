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
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	defaultTimeout = 5 * time.Minute
	protocol       = "segalloc job 2"
	joining        = "joining"
)

// The rendezvous: rank 0 sends a challenge, gets a hello, answers it, and later
// sends the outcome. A rank that gives up asks for that with an outcome of its own.
type (
	challenge struct{ Protocol, Nonce string }
	hello     struct {
		ID         []byte
		Rank, Size int
		Port       uint16
		Nonce      string
		Proof      []byte
	}
	answer struct {
		Refusal string
		Early   bool // the caller has come for the next job on this port, and should call again
		Proof   []byte
	}
	outcome struct {
		// Peers has each rank's address. An unspecified IP stands for the master's.
		Peers  []netip.AddrPort
		Salt   string
		Failed *absence
	}
)

// proof shows that one side of this exchange knows the secret.
func (h hello) proof(secret Secret, side string, c challenge) []byte {
	h.Proof = nil
	return sign([]byte(secret), side, frame(c), frame(h))
}

// Join waits until every rank of the job has called it, in any order. If ctx has no deadline, it waits for
// five minutes. The Job outlives ctx. One launch may run several jobs in turn: a rank that has called
// [Job.Close] and joins again waits for rank 0 to do the same. A rank cannot rejoin a job that has formed.
//
// When the first rank gives up, all who came get a [*MissingError]. A process with another identity, secret or world
// size, or whose rank is taken, gets [ErrRefused], and the job goes on. An error that matches alloc.ErrInvalid
// means that the ranks and sizes do not fit together, or that there is no secret.
//
// A job of several ranks needs a secret. Without [Env.Secret], Join reads ~/.segalloc/secret, and makes that file if
// it is missing, so on one machine or with shared homes there is nothing to do. Otherwise set SEGALLOC_SECRET, or copy the file
// to every machine. It holds one line and must be private (chmod 600). Spaces and line ends around a secret do not count.
func Join(ctx context.Context, env Env) (*Job, error) {
	if err := env.check(); err != nil {
		return nil, err
	}
	env, err := env.withSecret()
	if err != nil {
		return nil, err
	}
	j := newJob(env)
	if env.Size == 1 {
		return j, nil
	}
	ctx, cancel := withDefaultDeadline(ctx)
	defer cancel()
	if err := j.join(ctx); err != nil {
		j.halt()
		return nil, err
	}
	return j, nil
}

func withDefaultDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, defaultTimeout)
}

func (j *Job) join(ctx context.Context) error {
	l, err := listen(j.listenAt, "0")
	if err != nil {
		return fmt.Errorf("job: %w", err)
	}
	port := addressOf(l.Addr()).Port()
	rendezvous := j.callMaster
	if j.env.Rank == 0 {
		rendezvous = j.host
	}
	out, master, err := rendezvous(ctx, port)
	switch {
	case err != nil:
	case out.Failed != nil:
		err = out.Failed.err(joining)
	case len(out.Peers) != j.env.Size:
		err = fmt.Errorf("job: rank 0 sent %d addresses for %d ranks", len(out.Peers), j.env.Size)
	default:
		j.key = sign([]byte(j.env.Secret), "key", []byte(out.Salt))
		j.peers = locate(out.Peers, master)
		j.peers[j.env.Rank] = net.JoinHostPort(cmp.Or(j.listenAt, loopback), strconv.Itoa(int(port)))
		j.wg.Go(func() { accept(j.alive, l, &j.wg, j.admit) })
		j.startWatching()
		return nil
	}
	_ = l.Close()
	return err
}

func addressOf(a net.Addr) netip.AddrPort {
	tcp := a.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(tcp.Addr().Unmap(), tcp.Port())
}

// locate returns the peers' addresses for a rank that reaches rank 0's machine at master.
func locate(peers []netip.AddrPort, master netip.Addr) []string {
	addresses := make([]string, len(peers))
	for r, peer := range peers {
		if peer.Addr().IsUnspecified() {
			peer = netip.AddrPortFrom(master, peer.Port())
		}
		addresses[r] = peer.String()
	}
	return addresses
}

// callMaster is the part of every rank but 0. It returns the IP at which it found the master.
func (j *Job) callMaster(ctx context.Context, port uint16) (outcome, netip.Addr, error) {
	var last error
	for pause := time.Millisecond; ; pause = min(2*pause, answerWait/2) {
		out, master, err := j.callMasterOnce(ctx, port)
		if err == nil || errors.Is(err, ErrRefused) {
			return out, master, err
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if !sleep(ctx, pause) {
			missing := absence{Missing: setOf([]int{0}), Ending: endingOf(ctx)}.err(joining)
			missing.detail = fmt.Sprintf("only it would know who else is missing: %v", last)
			return out, master, missing
		}
	}
}

func (j *Job) callMasterOnce(ctx context.Context, port uint16) (out outcome, master netip.Addr, err error) {
	host, masterPort, _ := j.env.route()
	// An exchange that has begun outlasts ctx a little, to learn who is missing.
	extended, cancel := context.WithCancel(j.alive)
	defer cancel()
	j.wg.Go(func() {
		select {
		case <-ctx.Done():
			sleep(extended, 2*answerWait)
			cancel()
		case <-extended.Done():
		}
	})
	c, err := dial(ctx, net.JoinHostPort(host, masterPort))
	if err != nil {
		return out, master, err
	}
	defer closeWith(extended, c)()
	if err := j.greet(c, port); err != nil {
		return out, master, err
	}
	defer context.AfterFunc(ctx, func() { _ = writeFrame(c, outcome{Failed: &absence{Ending: endingOf(ctx)}}) })()
	if out, err = readFrame[outcome](c, maxFrame); err != nil {
		if ctx.Err() != nil {
			return out, master, fmt.Errorf("no answer from %s", c.RemoteAddr())
		}
		return outcome{Failed: &absence{Died: setOf([]int{0})}}, master, nil
	}
	// Until rank 0 hangs up, its death could leave some ranks without the outcome.
	_, _ = c.Read(make([]byte, 1))
	return out, addressOf(c.RemoteAddr()).Addr(), nil
}

func (j *Job) greet(c net.Conn, port uint16) error {
	refused := func(why string) error { return fmt.Errorf("%w from %s: %s", ErrRefused, c.RemoteAddr(), why) }
	ch, err := readFrame[challenge](c, maxHello)
	if errors.Is(err, errGarbled) || err == nil && ch.Protocol != protocol {
		return refused("another program, or another version, has that port; set SEGALLOC_MASTER")
	} else if err != nil {
		return fmt.Errorf("no greeting from %s: %w", c.RemoteAddr(), err)
	}
	h := hello{ID: []byte(j.env.ID), Rank: j.env.Rank, Size: j.env.Size, Port: port, Nonce: rand.Text()}
	h.Proof = h.proof(j.env.Secret, "rank", ch)
	if err := writeFrame(c, h); err != nil {
		return err
	}
	a, err := readFrame[answer](c, maxHello)
	switch {
	case err != nil:
		return err
	case a.Refusal != "":
		return refused(printable(a.Refusal))
	case a.Early:
		return fmt.Errorf("%s is still in an earlier job", c.RemoteAddr())
	case !hmac.Equal(a.Proof, h.proof(j.env.Secret, "master", ch)):
		return refused("the master does not know SEGALLOC_SECRET")
	}
	return nil
}

// printable drops control characters from what may be a stranger's words.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, text)
}
