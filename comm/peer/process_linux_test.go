package peer_test

import (
	"context"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

const envChild = "SEGALLOC_TEST_CHILD"

// pipes is a group of two processes. It can only exchange, and does not notice a death.
type pipes struct {
	peer.Group
	rank *rank
	in   *gob.Decoder
	out  *gob.Encoder
}

func (g pipes) Rank() int                   { return g.rank.index }
func (g pipes) Size() int                   { return 2 }
func (g pipes) Members() []int              { return []int{10, 11} }
func (g pipes) Timeout() time.Duration      { return time.Minute }
func (g pipes) Allocator() *alloc.Allocator { return g.rank.Allocator }
func (g pipes) Err() error                  { return nil }
func (g pipes) Fail(error)                  {}
func (g pipes) Done() <-chan struct{}       { return nil }

func (g pipes) Exchange(_ context.Context, data []byte) ([][]byte, error) {
	all := make([][]byte, 2)
	all[g.Rank()] = data
	return all, errors.Join(g.out.Encode(data), g.in.Decode(&all[1-g.Rank()]))
}

func mapOverPipes(t *testing.T, index int, in io.Reader, out io.Writer) *rank {
	dev, err := host.Open(host.Config{Shareable: true})
	require.NoError(t, err)
	r := newRank(t, index, dev)
	t.Cleanup(func() { assert.NoError(t, errors.Join(r.Close(), dev.Close())) })
	r.buffer, err = peer.MapOver(t.Context(), pipes{rank: r, in: gob.NewDecoder(in), out: gob.NewEncoder(out)}, r.recv)
	require.NoError(t, err)
	require.Equal(t, device.ByDescriptor, r.buffer.Route(1-index))
	return r
}

// twoProcesses returns rank 0 and the child, which runs the same test and gets rank 1 and nil.
func twoProcesses(t *testing.T) (*rank, *exec.Cmd) {
	if os.Getenv(envChild) != "" {
		return mapOverPipes(t, 1, os.Stdin, os.NewFile(3, "to the parent")), nil
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=2m")
	in, theirs, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, in.Close()) })
	child.Env = append(os.Environ(), envChild+"=1", "GORACE=atexit_sleep_ms=0")
	child.ExtraFiles, child.Stdout, child.Stderr = []*os.File{theirs}, t.Output(), t.Output()
	out, err := child.StdinPipe()
	require.NoError(t, errors.Join(err, child.Start(), theirs.Close()))
	return mapOverPipes(t, 0, in, out), child
}

func TestASlowProcessGetsEveryRound(t *testing.T) {
	r, child := twoProcesses(t)
	corrupt, _ := r.soakOnHost()
	assert.Zero(t, corrupt)
	assert.NoError(t, r.buffer.Close(t.Context()))
	if child != nil {
		assert.NoError(t, child.Wait())
	}
}

func TestAKilledPeerIsAnErrorAndFreesTheStream(t *testing.T) {
	before := descriptors(t)
	t.Cleanup(func() { assert.Equal(t, before, descriptors(t)) })
	r, child := twoProcesses(t)
	if child == nil {
		hold(t, r.stream.Raw())
	}
	work, err := r.permute(swap...)
	require.NoError(t, err)
	if child == nil {
		_, err = io.ReadAll(os.Stdin)
		require.Fail(t, "it was not killed", "%v", err)
	}
	require.NoError(t, work.Before(r.stream))
	time.AfterFunc(20*time.Millisecond, func() { assert.NoError(t, child.Process.Kill()) })

	_, err = r.permute(swap...) // its host waits, and the first one's stream
	for _, err := range []error{err, work.Wait(t.Context()), r.buffer.Close(t.Context())} {
		var died *comm.PeerError
		require.ErrorAs(t, err, &died)
		assert.Equal(t, comm.PeerError{Member: 11, Died: true, Fault: true}, *died)
	}
	assert.NoError(t, r.stream.Synchronize(t.Context()))
	assert.ErrorContains(t, child.Wait(), "killed")
}
