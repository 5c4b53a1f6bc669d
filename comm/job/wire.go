package job

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// answerWait is how long a rank waits for an answer that a running process gives at once.
	answerWait = 500 * time.Millisecond
	// stallLimit is how long a dial, a read or a write may make no progress.
	stallLimit = 3 * time.Second
	// backoff is the pause before something that failed is tried again.
	backoff = 20 * time.Millisecond

	maxHello = 8 << 10  // a frame from someone who has proved nothing yet
	maxFrame = 2 << 20  // any other: the longest holds maxSize addresses
	chunk    = 64 << 10 // the most that one write must get through within stallLimit
)

const (
	// lostAfter is how long keepAlive lets a machine be silent.
	lostAfter = 15 * time.Second
	// lossSpread is how much later one side of a partition may notice it than the other.
	// It is keepAlive's idle time, and a second for the news to spread.
	lossSpread = 6 * time.Second
)

var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 5}

func listen(host, port string) (net.Listener, error) {
	config := net.ListenConfig{KeepAliveConfig: keepAlive}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", net.JoinHostPort(host, port))
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: stallLimit, KeepAliveConfig: keepAlive}
	return dialer.DialContext(ctx, "tcp", address)
}

// closeWith closes c when ctx ends, or when the function that it returns is called.
func closeWith(ctx context.Context, c io.Closer) func() {
	once := sync.OnceFunc(func() { _ = c.Close() }) // a second Close would not wait for the first
	stop := context.AfterFunc(ctx, once)
	return func() {
		stop()
		once()
	}
}

// accept serves l's connections until ctx ends. It calls admit in the order of
// their arrival, and runs what that returns in a goroutine, which wg counts.
func accept(ctx context.Context, l net.Listener, wg *sync.WaitGroup, admit func(net.Conn) func()) {
	defer closeWith(ctx, l)()
	for {
		c, err := l.Accept()
		if err != nil {
			if !sleep(ctx, backoff) { // it may be out of descriptors for now
				return
			}
			continue
		}
		serve := admit(c)
		wg.Go(func() {
			defer closeWith(ctx, c)()
			serve()
		})
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// stallConn is a connection that fails when it stalls. It tries each call twice,
// since a deadline also passes while this process is stopped.
type stallConn struct{ net.Conn }

func (c stallConn) Read(p []byte) (n int, err error) {
	for range 2 {
		_ = c.SetReadDeadline(time.Now().Add(stallLimit))
		if n, err = c.Conn.Read(p); !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return n, err
}

func (c stallConn) Write(p []byte) (done int, err error) {
	for stalls := 0; done < len(p); {
		_ = c.SetWriteDeadline(time.Now().Add(stallLimit))
		n, err := c.Conn.Write(p[done:min(len(p), done+chunk)])
		done += n
		if err == nil {
			stalls = 0
		} else if stalls++; stalls == 2 || !errors.Is(err, os.ErrDeadlineExceeded) {
			return done, err
		}
	}
	return done, nil
}

type wireType interface {
	challenge | hello | answer | outcome | message | receipt
}

// frame is a length, then JSON.
func frame[M wireType](m M) []byte {
	text, _ := json.Marshal(m) // no message holds anything that can fail
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(text))), text...)
}

func writeFrame[M wireType](c net.Conn, m M) error {
	_, err := stallConn{c}.Write(frame(m))
	return err
}

var errGarbled = errors.New("not a message of this protocol")

func readFrame[M wireType](r io.Reader, limit uint32) (m M, err error) {
	var length [4]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return m, err
	}
	n := binary.BigEndian.Uint32(length[:])
	if n > limit {
		return m, errGarbled
	}
	text := make([]byte, n)
	if _, err := io.ReadFull(r, text); err != nil {
		return m, err
	}
	if err := json.Unmarshal(text, &m); err != nil {
		return m, fmt.Errorf("%w: %w", errGarbled, err)
	}
	return m, nil
}

// sign returns a code that only a holder of key can make for this purpose and these parts.
func sign(key []byte, purpose string, parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(purpose))
	for _, part := range parts {
		mac.Write(binary.BigEndian.AppendUint32(nil, uint32(len(part))))
		mac.Write(part)
	}
	return mac.Sum(nil)
}

// rankSet is a bitmap, so that a message which names thousands of ranks stays small.
type rankSet []byte

func setOf(ranks []int) (s rankSet) {
	for _, r := range ranks {
		for r/8 >= len(s) {
			s = append(s, 0)
		}
		s[r/8] |= 1 << (r % 8)
	}
	return s
}

func (s rankSet) has(r int) bool { return r/8 < len(s) && s[r/8]&(1<<(r%8)) != 0 }

func (s rankSet) list() (ranks []int) {
	for r := range 8 * len(s) {
		if s.has(r) {
			ranks = append(ranks, r)
		}
	}
	return ranks
}

// ending is a context's error, in a form that can be sent.
type ending string

const (
	expired   ending = "deadline"
	cancelled ending = "cancelled"
)

func endingOf(ctx context.Context) ending {
	switch err := ctx.Err(); {
	case err == nil:
		return ""
	case errors.Is(err, context.DeadlineExceeded):
		return expired
	}
	return cancelled
}

func (e ending) err() error {
	switch e {
	case expired:
		return context.DeadlineExceeded
	case cancelled:
		return context.Canceled
	}
	return nil
}

// absence is a MissingError, in a form that can be sent.
type absence struct {
	Missing, Died, Left rankSet
	Ending              ending
}

func (a absence) err(during string) *MissingError {
	return &MissingError{Missing: a.Missing.list(), Died: a.Died.list(), Left: a.Left.list(), during: during, cause: a.Ending.err()}
}
