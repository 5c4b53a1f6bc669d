//go:build gpu

package nccl

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/internal/poll"
)

// NCCL reads its settings once, and a rank may crash or be stopped. So a test
// runs its two ranks in child processes, which run that same test again.
const (
	envRanks = "SEGALLOC_TEST_RANKS" // the ranks that a child plays
	envDir   = "SEGALLOC_TEST_DIR"   // where the ranks meet

	worldSize  = 2
	chunk      = 32 * device.MiB
	jobTimeout = 90 * time.Second
)

type layout string

const (
	threads   layout = "threads"
	processes layout = "processes"
)

var loadOnce = sync.OnceValues(func() (*Library, error) { return Load("") })

// sharesMemory reports whether two ranks here can reach each other's memory. If
// not, they pose as two hosts, and registrations are recorded but not used.
func sharesMemory(t *testing.T) (lib *Library, gpus int, ok bool) {
	lib, err := loadOnce()
	require.NoError(t, err)
	driver, err := cuda.Load()
	require.NoError(t, err)
	return lib, driver.Count(), driver.Count() > 1 || lib.Version() >= SharedGPUVersion
}

// job runs scenario on both ranks, and fails unless every process exits cleanly.
func job(t *testing.T, l layout, scenario func(*rank)) {
	if ranks := os.Getenv(envRanks); ranks != "" {
		var wg sync.WaitGroup
		for _, digit := range ranks {
			wg.Go(func() {
				t.Run("rank"+string(digit), func(t *testing.T) { scenario(newRank(t, int(digit-'0'))) })
			})
		}
		wg.Wait()
		return
	}
	_, gpus, shared := sharesMemory(t)
	children := []string{"0", "1"}
	if l == threads {
		if children = []string{"01"}; !shared {
			t.Skipf("two ranks in a process need two GPUs, or NCCL %v", SharedGPUVersion)
		}
	}
	dir := t.TempDir()
	var wg sync.WaitGroup
	for _, ranks := range children {
		ctx, cancel := context.WithTimeout(t.Context(), jobTimeout+10*time.Second)
		defer cancel()
		pattern := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
		cmd := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.run="+pattern, "-test.timeout="+jobTimeout.String())
		cmd.Env = append(os.Environ(), envRanks+"="+ranks, envDir+"="+dir,
			"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_NVLS_ENABLE=0",
			"NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=REG,INIT,DESTROY", "NCCL_DEBUG_FILE="+filepath.Join(dir, "log"+ranks))
		if !shared {
			cmd.Env = append(cmd.Env, "NCCL_HOSTID=host"+ranks)
		} else if gpus == 1 {
			cmd.Env = append(cmd.Env, "NCCL_MULTI_RANK_GPU_ENABLE=1")
		}
		wg.Go(func() {
			output, err := cmd.CombinedOutput()
			if err != nil {
				log, _ := os.ReadFile(filepath.Join(dir, "log"+ranks))
				assert.NoError(t, os.WriteFile(filepath.Join(dir, "failed"), nil, 0o600))
				t.Errorf("ranks %s: %v\n%s\nthe end of NCCL's log:\n%s", ranks, err, output, log[max(len(log)-3000, 0):])
				return
			}
			for _, r := range ranks {
				assert.Contains(t, string(output), "--- PASS: "+t.Name()+"/rank"+string(r))
			}
			for line := range strings.Lines(string(output)) {
				if _, note, ok := strings.Cut(line, "note: "); ok {
					t.Log(strings.TrimSpace(note))
				}
			}
		})
	}
	wg.Wait()
}

// rank is one side of a scenario.
type rank struct {
	*testing.T
	index  int
	lib    *Library
	shared bool
	mem    *segalloc.Memory
	stream *alloc.Stream
	steps  int  // barriers and exchanges so far
	fills  byte // all-gathers so far, so that each has other bytes
}

func newRank(t *testing.T, index int) *rank {
	r := &rank{T: t, index: index}
	var gpus int
	var err error
	r.lib, gpus, r.shared = sharesMemory(t)
	r.mem, err = segalloc.Open(segalloc.CUDA, index%gpus)
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			r.post("failed", nil)
			return
		}
		assert.NoError(t, r.mem.Close())
	})
	r.stream, err = r.mem.NewStream()
	require.NoError(t, err)
	return r
}

func (r *rank) note(format string, args ...any) {
	r.Logf("note: rank %d: %s", r.index, fmt.Sprintf(format, args...))
}

func (r *rank) post(name string, data []byte) {
	path := filepath.Join(os.Getenv(envDir), name)
	draft := path + ".draft" + strconv.Itoa(r.index)
	require.NoError(r, os.WriteFile(draft, data, 0o600))
	require.NoError(r, os.Rename(draft, path))
}

func (r *rank) fetch(name string) (data []byte) {
	dir := os.Getenv(envDir)
	require.NoError(r, poll.For(jobTimeout, func() (found bool, err error) {
		if _, err := os.Stat(filepath.Join(dir, "failed")); err == nil {
			return false, fmt.Errorf("the other rank failed before %q", name)
		}
		data, err = os.ReadFile(filepath.Join(dir, name))
		return err == nil, nil
	}))
	return data
}

// exchange is a barrier that returns what the other rank passed.
func (r *rank) exchange(data []byte) []byte {
	r.steps++
	r.post(fmt.Sprint("step", r.steps, "-", r.index), data)
	return r.fetch(fmt.Sprint("step", r.steps, "-", 1-r.index))
}

func (r *rank) barrier() { r.exchange(nil) }

func (r *rank) uniqueID() (id UniqueID) {
	if r.index != 0 {
		return UniqueID(r.exchange(nil))
	}
	id, err := r.lib.NewUniqueID()
	require.NoError(r, err)
	r.exchange(id[:])
	return id
}

func (r *rank) create() *comm.Comm {
	c, err := r.lib.Create(r.Context(), r.mem.Hooks, r.uniqueID(), r.index, worldSize)
	require.NoError(r, err)
	return c
}

func (r *rank) alloc(size device.Size) alloc.Block {
	b, err := r.mem.Alloc(size, r.stream)
	require.NoError(r, err)
	return b
}

func (r *rank) free(blocks ...alloc.Block) {
	for _, b := range blocks {
		require.NoError(r, r.mem.Free(b))
	}
}

// log returns this process's NCCL log.
func (r *rank) log() string {
	data, err := os.ReadFile(os.Getenv("NCCL_DEBUG_FILE"))
	require.NoError(r, err)
	return string(data)
}

// checkGather has launch run twice, and checks the bytes. It reports whether NCCL used recv's registration.
func (r *rank) checkGather(send, recv alloc.Block, launch func()) (zeroCopy bool) {
	before := len(r.log())
	for range 2 {
		r.fills += worldSize
		require.NoError(r, r.stream.Fill(send, r.fills+byte(r.index)))
		launch()
		got := make([]byte, recv.Size())
		require.NoError(r, r.stream.Download(r.Context(), got, recv))
		for peer := range worldSize {
			part := got[peer*int(send.Size()):][:send.Size()]
			require.Equal(r, len(part), bytes.Count(part, []byte{r.fills + byte(peer)}), "right bytes from rank %d", peer)
		}
	}
	return strings.Contains(r.log()[before:], fmt.Sprintf("rank %d - IPC reuse buffer %v ", r.index, recv.Ptr()))
}

// gather runs checked all-gathers on c, and requires zero copy where it is possible.
func (r *rank) gather(c *comm.Comm, send, recv alloc.Block, what string) {
	zeroCopy := r.checkGather(send, recv, func() {
		work, err := c.AllGather(r.Context(), send, recv, r.stream)
		require.NoError(r, err)
		require.NoError(r, work.Wait(r.Context()))
	})
	require.Equal(r, r.shared, zeroCopy, "IPC reuse buffer for %s", what)
}
