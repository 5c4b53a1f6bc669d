package gputest

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// Rank is one side of a scenario.
type Rank struct {
	*testing.T
	Index, Size int
	GPUs        int  // on the machine
	Shared      bool // ranks 0 and 1 can reach each other's memory, so NCCL uses registrations
	Mem         *segalloc.Memory
	Stream      *alloc.Stream

	timeout time.Duration
	steps   int // exchanges so far
}

func newRank(t *testing.T, j Job, index, gpus int, shared bool) *Rank {
	r := &Rank{T: t, Index: index, Size: j.Size, GPUs: gpus, Shared: shared, timeout: j.Timeout}
	var err error
	r.Mem, err = segalloc.Open(segalloc.CUDA, index%gpus)
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			r.Post("failed", nil)
			return
		}
		assert.NoError(t, r.Mem.Close())
	})
	r.Stream, err = r.Mem.NewStream()
	require.NoError(t, err)
	return r
}

// Note adds a line to the log of the test that started the job.
func (r *Rank) Note(format string, args ...any) {
	r.Logf("note: rank %d: %s", r.Index, fmt.Sprintf(format, args...))
}

// Post leaves data for any rank to fetch.
func (r *Rank) Post(name string, data []byte) {
	path := filepath.Join(os.Getenv(envDir), name)
	draft := path + ".draft" + strconv.Itoa(r.Index)
	require.NoError(r, os.WriteFile(draft, data, 0o600))
	require.NoError(r, os.Rename(draft, path))
}

// Fetch waits for what a rank posts.
func (r *Rank) Fetch(name string) (data []byte) {
	dir := os.Getenv(envDir)
	require.NoError(r, poll.For(r.timeout, func() (found bool, err error) {
		if _, err := os.Stat(filepath.Join(dir, "failed")); err == nil {
			return false, fmt.Errorf("another rank failed before %q", name)
		}
		data, err = os.ReadFile(filepath.Join(dir, name))
		return err == nil, nil
	}))
	return data
}

// Exchange is a barrier that returns what each rank passed. It does not use the GPU.
func (r *Rank) Exchange(data []byte) [][]byte {
	r.steps++
	r.Post(fmt.Sprint("step", r.steps, "-", r.Index), data)
	all := make([][]byte, r.Size)
	for i := range all {
		all[i] = r.Fetch(fmt.Sprint("step", r.steps, "-", i))
	}
	return all
}

// Barrier waits for every rank's host.
func (r *Rank) Barrier() { r.Exchange(nil) }

// Alloc allocates on the rank's stream.
func (r *Rank) Alloc(size device.Size) alloc.Block {
	b, err := r.Mem.Alloc(size, r.Stream)
	require.NoError(r, err)
	return b
}

// Free frees the blocks.
func (r *Rank) Free(blocks ...alloc.Block) {
	for _, b := range blocks {
		require.NoError(r, r.Mem.Free(b))
	}
}

// NCCLLog returns this process's log.
func (r *Rank) NCCLLog() string {
	data, err := os.ReadFile(os.Getenv("NCCL_DEBUG_FILE"))
	require.NoError(r, err)
	return string(data)
}
