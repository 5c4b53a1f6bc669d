//go:build gpu

package nccl

import (
	"bytes"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/device"
)

const (
	worldSize = 2
	chunk     = 32 * device.MiB

	threads, processes = gputest.Threads, gputest.Processes
)

var loadOnce = sync.OnceValues(func() (*Library, error) { return Load("") })

// rank is one side of a scenario.
type rank struct {
	*gputest.Rank
	lib   *Library
	fills byte // all-gathers so far, so that each has other bytes
}

func runPair(t *testing.T, l gputest.Layout, scenario func(*rank)) {
	runJob(t, gputest.Job{Layout: l}, scenario)
}

func runJob(t *testing.T, j gputest.Job, scenario func(*rank)) {
	j.Run(t, func(r *gputest.Rank) {
		lib, err := loadOnce()
		require.NoError(r, err)
		scenario(&rank{Rank: r, lib: lib})
	})
}

// swap is a barrier of two ranks that returns what the other passed.
func (r *rank) swap(data []byte) []byte { return r.Exchange(data)[1-r.Index] }

func (r *rank) uniqueID() (id UniqueID) {
	if r.Index == 0 {
		var err error
		id, err = r.lib.NewUniqueID()
		require.NoError(r, err)
	}
	return UniqueID(r.Exchange(id[:])[0])
}

func (r *rank) create(options ...comm.Option) *comm.Comm {
	c, err := r.lib.Create(r.Context(), r.Mem.Hooks, r.uniqueID(), r.Index, r.Size, options...)
	require.NoError(r, err)
	return c
}

// checkGather has launch run twice, and checks the bytes. It reports whether NCCL used recv's registration.
func (r *rank) checkGather(send, recv alloc.Block, launch func()) (zeroCopy bool) {
	before := len(r.NCCLLog())
	for range 2 {
		r.fills += worldSize
		require.NoError(r, r.Stream.Fill(send, r.fills+byte(r.Index)))
		launch()
		got := make([]byte, recv.Size())
		require.NoError(r, r.Stream.Download(r.Context(), got, recv))
		for peer := range worldSize {
			part := got[peer*int(send.Size()):][:send.Size()]
			require.Equal(r, len(part), bytes.Count(part, []byte{r.fills + byte(peer)}), "right bytes from rank %d", peer)
		}
	}
	return strings.Contains(r.NCCLLog()[before:], fmt.Sprintf("rank %d - IPC reuse buffer %v ", r.Index, recv.Ptr()))
}

func (r *rank) gatherOnce(c *comm.Comm, send, recv alloc.Block) {
	work, err := c.AllGather(r.Context(), send, recv, r.Stream)
	require.NoError(r, err)
	require.NoError(r, work.Wait(r.Context()))
}

// gather runs checked all-gathers on c, and requires zero copy where it is possible.
func (r *rank) gather(c *comm.Comm, send, recv alloc.Block, what string) {
	zeroCopy := r.checkGather(send, recv, func() { r.gatherOnce(c, send, recv) })
	require.Equal(r, r.Shared, zeroCopy, "IPC reuse buffer for %s", what)
}
