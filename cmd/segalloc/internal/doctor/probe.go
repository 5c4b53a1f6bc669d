package doctor

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
)

// ProbeCommand is the subcommand under which this program must call [Probe].
const ProbeCommand = "zero-copy-probe"

const (
	probeTimeout = 2 * time.Minute
	probeSize    = 32 * device.MiB // NCCL copies small messages whatever is registered

	// idVariable passes the communicator's id from the first rank's process to the second's.
	idVariable = "SEGALLOC_PROBE_ID"
	// spanNote goes in the log if the all-gather's result spans pages.
	spanNote = "the probe's block spans pages"
)

// Probe uses a child process: NCCL reads its settings once and logs to standard
// output, and if it crashes or hangs there must still be a report.
func (m machine) Probe(ctx context.Context, gpus []int) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	args := []string{ProbeCommand}
	for _, g := range gpus {
		args = append(args, strconv.Itoa(g))
	}
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Env = append(os.Environ(), "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=REG", "NCCL_DEBUG_FILE=/dev/stdout", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1")
	if m.ncclPath != "" {
		cmd.Env = append(cmd.Env, nccl.PathVariable+"="+m.ncclPath)
	}
	if len(gpus) > 1 && gpus[0] == gpus[1] {
		cmd.Env = append(cmd.Env, "NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0")
	}
	cmd.WaitDelay = time.Second // The second rank may outlive the first, and has the same output.
	log, err := cmd.Output()
	if ctx.Err() != nil {
		return "", fmt.Errorf("it did not finish in %v", probeTimeout)
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && len(exit.Stderr) > 0 {
		first, _, _ := strings.Cut(strings.TrimSpace(string(exit.Stderr)), "\n")
		err = errors.New(strings.TrimPrefix(first, "segalloc: "))
	}
	return string(log), err
}

// Probe runs all-gathers with a process on each of one or two GPUs, given by ordinal, and checks the bytes. It starts the second process itself.
func Probe(ctx context.Context, gpus []string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	lib, err := nccl.Load("")
	if err != nil {
		return err
	}
	var id nccl.UniqueID
	if text := os.Getenv(idVariable); text != "" {
		decoded, err := hex.DecodeString(text)
		if err != nil {
			return err
		}
		copy(id[:], decoded)
		return probeRank(ctx, lib, id, gpus, 1)
	}
	if id, err = lib.NewUniqueID(); err != nil {
		return err
	}
	if len(gpus) == 1 {
		return probeRank(ctx, lib, id, gpus, 0)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	ranks, ctx := errgroup.WithContext(ctx) // The failure of either rank ends the other.
	second := exec.CommandContext(ctx, self, append([]string{ProbeCommand}, gpus...)...)
	second.Env, second.Stdout, second.Stderr = append(os.Environ(), idVariable+"="+hex.EncodeToString(id[:])), os.Stdout, os.Stderr
	ranks.Go(second.Run)
	ranks.Go(func() error { return probeRank(ctx, lib, id, gpus, 0) })
	return ranks.Wait()
}

func probeRank(ctx context.Context, lib *nccl.Library, id nccl.UniqueID, gpus []string, rank int) (err error) {
	if rank >= len(gpus) {
		return fmt.Errorf("no GPU for rank %d", rank)
	}
	ordinal, err := strconv.Atoi(gpus[rank])
	if err != nil {
		return err
	}
	m, err := segalloc.Open(segalloc.CUDA, ordinal)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	c, err := lib.Create(ctx, m.Hooks.WithAllPools(), id, rank, len(gpus)) // The ranks make the same calls, so NVLS cannot hang.
	if err != nil {
		return err
	}
	return errors.Join(gather(ctx, m, c), c.Close(ctx))
}

// receiveBlock returns a block that spans pages if the group takes spans. To grow a block puts it in pages where its pool may have them.
func receiveBlock(s *alloc.Stream, m *segalloc.Memory, c *comm.Comm) (alloc.Block, error) {
	b, err := m.Alloc(probeSize/2, s)
	if err == nil {
		b, err = m.Resize(b, probeSize*device.Size(c.Size()))
	}
	if err != nil {
		return b, err
	}
	if _, err := m.SegmentOf(b); errors.Is(err, alloc.ErrSpans) && c.TakesSpans() {
		fmt.Println(spanNote)
	}
	return b, s.Fill(b, 0)
}

func gather(ctx context.Context, m *segalloc.Memory, c *comm.Comm) error {
	s, err := m.NewStream()
	if err != nil {
		return err
	}
	send, err := filled(s, m, probeSize, byte(c.Rank()+1))
	if err != nil {
		return err
	}
	recv, err := receiveBlock(s, m, c)
	if err != nil {
		return err
	}
	for range 2 { // NCCL sets the registration up in the first, and reuses it in the second
		work, err := c.AllGather(ctx, send, recv, s)
		if err == nil {
			err = work.Wait(ctx)
		}
		if err != nil {
			return err
		}
	}
	var want []byte
	for rank := range c.Size() {
		want = append(want, bytes.Repeat([]byte{byte(rank + 1)}, int(probeSize))...)
	}
	return expect(ctx, s, recv, want)
}
