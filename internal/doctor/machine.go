package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/hooks"
)

// ProbeCommand is the subcommand under which this program must call [Probe].
const ProbeCommand = "zero-copy-probe"

const (
	probeTimeout = 2 * time.Minute
	probeSize    = 32 * device.MiB // NCCL copies small messages whatever is registered
)

type machine struct{ ncclPath string }

// ThisMachine returns the real machine. The path is as for [nccl.Load].
func ThisMachine(ncclPath string) Machine { return machine{ncclPath} }

func (machine) Driver() (cuda.Version, int, error) {
	driver, err := cuda.Load()
	if err != nil {
		return 0, 0, err
	}
	return driver.Version(), driver.Count(), nil
}

func (machine) GPU(ctx context.Context, ordinal int) (info device.Info, available device.Size, err error) {
	m, err := segalloc.Open(segalloc.CUDA, ordinal)
	if err != nil {
		return info, 0, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	if available, err = m.Device().Available(); err != nil {
		return info, 0, err
	}
	b, err := filled(m.DefaultStream(), m, 64, 0x5a)
	if err == nil {
		err = expect(ctx, m.DefaultStream(), b, bytes.Repeat([]byte{0x5a}, 64))
	}
	return m.Device().Info(), available, err
}

func (m machine) NCCL() (Library, error) {
	lib, err := nccl.Load(m.ncclPath)
	if err != nil {
		return Library{}, err
	}
	return Library{lib.Path(), lib.Version(), lib.CanRevoke()}, nil
}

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

// Probe runs all-gathers with one rank on each of the GPUs, given by ordinal, and checks the bytes.
func Probe(ctx context.Context, gpus []string) (err error) {
	lib, err := nccl.Load("")
	if err != nil {
		return err
	}
	var memories []*segalloc.Memory
	var ranks []*hooks.Hooks
	defer func() {
		for _, m := range memories {
			err = errors.Join(err, m.Close())
		}
	}()
	for _, gpu := range gpus {
		ordinal, err := strconv.Atoi(gpu)
		if err != nil {
			return err
		}
		m, err := segalloc.Open(segalloc.CUDA, ordinal)
		if err != nil {
			return err
		}
		memories, ranks = append(memories, m), append(ranks, m.Hooks.WithAllPools()) // the ranks make the same calls
	}
	comms, err := lib.CreateAll(ctx, ranks)
	if err != nil {
		return err
	}
	err = comms.Each(ctx, func(ctx context.Context, c *comm.Comm) error { return gather(ctx, memories[c.Rank()], c) })
	return errors.Join(err, comms.Abort(context.WithoutCancel(ctx)))
}

func gather(ctx context.Context, m *segalloc.Memory, c *comm.Comm) error {
	s, err := m.NewStream() // ranks on one GPU would deadlock on the default stream
	if err != nil {
		return err
	}
	send, err := filled(s, m, probeSize, byte(c.Rank()+1))
	if err != nil {
		return err
	}
	recv, err := filled(s, m, probeSize*device.Size(c.Size()), 0)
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

func filled(s *alloc.Stream, m *segalloc.Memory, size device.Size, value byte) (alloc.Block, error) {
	b, err := m.Alloc(size, s)
	if err != nil {
		return b, err
	}
	return b, s.Fill(b, value)
}

func expect(ctx context.Context, s *alloc.Stream, b alloc.Block, want []byte) error {
	got := make([]byte, len(want))
	if err := s.Download(ctx, got, b); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errors.New("the bytes read back are wrong")
	}
	return nil
}
