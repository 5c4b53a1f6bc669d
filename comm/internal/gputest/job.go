// Package gputest runs the ranks of a test that needs a GPU and NCCL.
//
// NCCL reads its settings once, and a rank may crash or be stopped. So the ranks
// run in child processes, which run that same test again. All traffic is on loopback.
package gputest

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/internal/dylib"
)

const (
	envRanks   = "SEGALLOC_TEST_RANKS"   // the ranks that a child plays, a digit each
	envDir     = "SEGALLOC_TEST_DIR"     // where the ranks meet
	envMachine = "SEGALLOC_TEST_MACHINE" // what ranksPerHost has returned in the parent

	sharedGPUVersion = 23003
)

// Layout says what a rank is.
type Layout string

// The layouts.
const (
	Threads   Layout = "threads"
	Processes Layout = "processes"
)

// Job is how a test's ranks run. Where there are too few GPUs, two share one if NCCL
// allows that, and pairs pose as machines. If it does not, each process poses as one.
type Job struct {
	Layout  Layout
	Size    int           // 2 if zero; at most 10
	Env     []string      // added to the ranks' environment
	Killed  []int         // the ranks whose processes must end by SIGKILL
	Timeout time.Duration // 90 s if zero
	Apart   bool          // each process poses as a machine in any case
	Quiet   bool          // NCCL logs warnings only, as timings need
	// After is called in the test's own process once the ranks have ended, with their directory.
	After func(dir string)
}

// ranksPerHost returns how many ranks can be on one machine. A child takes its parent's answer, because
// nccl.Load does not trust its own settings if NCCL is in the process already, and graphs then behave differently.
func ranksPerHost(t *testing.T) (ranks, gpus int) {
	if answer := os.Getenv(envMachine); answer != "" {
		_, err := fmt.Sscan(answer, &ranks, &gpus)
		require.NoError(t, err)
		return ranks, gpus
	}
	driver, err := cuda.Load()
	require.NoError(t, err)
	lib, err := dylib.Open(cmp.Or(os.Getenv("SEGALLOC_NCCL"), "libnccl.so.2"))
	require.NoError(t, err)
	var getVersion func(*int32) int32
	var version int32
	require.True(t, dylib.BindOptional(lib, &getVersion, "ncclGetVersion") && getVersion(&version) == 0)
	if gpus = driver.Count(); gpus == 1 && version >= sharedGPUVersion {
		return 2, gpus
	}
	return gpus, gpus
}

// Run runs scenario on every rank, and fails unless every process ends as it should.
func (j Job) Run(t *testing.T, scenario func(*Rank)) {
	j.Size, j.Timeout = cmp.Or(j.Size, 2), cmp.Or(j.Timeout, 90*time.Second)
	perHost, gpus := ranksPerHost(t)
	machine := fmt.Sprintf("%s=%d %d", envMachine, perHost, gpus)
	if j.Apart {
		perHost = 1
	}
	var wg sync.WaitGroup
	if ranks := os.Getenv(envRanks); ranks != "" {
		for _, digit := range ranks {
			wg.Go(func() {
				t.Run("rank"+string(digit), func(t *testing.T) { scenario(newRank(t, j, int(digit-'0'), gpus, perHost > 1)) })
			})
		}
		wg.Wait()
		return
	}
	children := strings.Split("0123456789"[:j.Size], "")
	if j.Layout == Threads {
		if children = []string{strings.Join(children, "")}; perHost < j.Size {
			t.Skipf("%d ranks in a process need more GPUs, or for two, NCCL 2.30.3", j.Size)
		}
	}
	dir := t.TempDir()
	for i, ranks := range children {
		env := []string{
			envRanks + "=" + ranks, envDir + "=" + dir, machine, "SEGALLOC_DUMP_DIR=" + filepath.Join(dir, "dumps"),
			"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_NVLS_ENABLE=0",
			"NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=REG,INIT,DESTROY", "NCCL_DEBUG_FILE=" + filepath.Join(dir, "log"+ranks),
		}
		if j.Quiet {
			env = append(env, "NCCL_DEBUG=WARN")
		}
		if perHost < j.Size {
			env = append(env, fmt.Sprint("NCCL_HOSTID=host", i/perHost))
		}
		if perHost > gpus {
			env = append(env, "NCCL_MULTI_RANK_GPU_ENABLE=1")
		}
		wg.Go(func() { j.runChild(t, dir, ranks, append(env, j.Env...)) })
	}
	if wg.Wait(); j.After != nil && !t.Failed() {
		j.After(dir)
	}
}

func (j Job) runChild(t *testing.T, dir, ranks string, env []string) {
	ctx, cancel := context.WithTimeout(t.Context(), j.Timeout+10*time.Second)
	defer cancel()
	pattern := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
	cmd := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.run="+pattern, "-test.timeout="+j.Timeout.String())
	cmd.Env = append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	for line := range strings.Lines(string(output)) {
		if _, note, ok := strings.Cut(line, "note: "); ok {
			t.Log(strings.TrimSpace(note))
		}
	}
	if rank, _ := strconv.Atoi(ranks); slices.Contains(j.Killed, rank) && ctx.Err() == nil && cmd.ProcessState != nil {
		if status, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signal() == syscall.SIGKILL {
			return
		}
		err = fmt.Errorf("it was not killed: %v", cmd.ProcessState)
	}
	if err != nil {
		log, _ := os.ReadFile(filepath.Join(dir, "log"+ranks))
		assert.NoError(t, os.WriteFile(filepath.Join(dir, "failed"), nil, 0o600))
		t.Errorf("ranks %s: %v\n%s\nthe end of NCCL's log:\n%s", ranks, err, output, log[max(len(log)-3000, 0):])
		return
	}
	for _, r := range ranks {
		assert.Contains(t, string(output), "--- PASS: "+t.Name()+"/rank"+string(r))
	}
}
