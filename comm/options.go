package comm

import (
	"cmp"
	"os"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm/internal/ranklist"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// DefaultTimeout is how long a group's oldest operation may take, unless [WithTimeout] says otherwise.
const DefaultTimeout = 10 * time.Minute

// DumpDirVariable is the environment variable that names the directory for dumps.
const DumpDirVariable = "SEGALLOC_DUMP_DIR"

// Option is a setting of a group. Children inherit all but the name and the members.
type Option func(*settings)

type settings struct {
	label     string
	members   []int
	timeout   time.Duration
	patience  time.Duration
	watched   bool // it has a timeout, and a failure aborts it
	timing    bool
	unordered bool
	inline    bool
	dumpDir   string
	link      Link

	allowMinority               bool
	noRegistration, copyEngines bool
	fabric                      func(device.Info) (device.Fabric, error)
	wrappers                    []func(*hooks.Hooks, string, Engine) Engine
}

// WithName names the group in errors, snapshots and dumps. Give all its ranks the same.
func WithName(name string) Option { return func(s *settings) { s.label = name } }

// WithTimeout sets how long the group's oldest operation may take before the
// watchdog aborts the group. An adopted communicator is aborted only if it has this option.
func WithTimeout(d time.Duration) Option {
	return func(s *settings) { s.timeout, s.watched = d, true }
}

// WithPatience sets how long [Comm.Regroup] waits for a rank that lives. The default is twice
// the timeout, which covers a rank that learns of the failure only through its own timeout.
func WithPatience(d time.Duration) Option { return func(s *settings) { s.patience = d } }

// WithTiming has each operation timed on the device. See [Work.Duration].
func WithTiming() Option { return func(s *settings) { s.timing = true } }

// WithDumpDir sets where the group writes its recent operations when it fails.
// The default is $SEGALLOC_DUMP_DIR, or else the directory for temporary files.
func WithDumpDir(dir string) Option { return func(s *settings) { s.dumpDir = dir } }

// WithMembers gives each rank's number in the job, which plans, dumps and links go by.
// The default counts from 0.
func WithMembers(members ...int) Option {
	members = append([]int{}, members...)
	return func(s *settings) { s.members = members }
}

// WithLink lets the group hear at once that a peer has died or aborted, and [Comm.Regroup].
func WithLink(link Link) Option { return func(s *settings) { s.link = link } }

// Inline has each operation run on the stream that it is given, and not on the group's own. That stream
// then waits for it. It is cheaper where nothing could overlap anyway, as in tensor parallelism.
func Inline() Option { return func(s *settings) { s.inline = true } }

// Unordered takes the group out of its device's order of issue: it waits for no other
// group, and none waits for it. The caller must see that they cannot deadlock; package overlap has the rule.
func Unordered() Option { return func(s *settings) { s.unordered = true } }

// NoRegistration has the group register nothing, so that NCCL copies through its own buffers and the pools go on paging.
// With NCCL, it is enough that one rank asks for it.
func NoRegistration() Option { return func(s *settings) { s.noRegistration = true } }

// CopyEngines has all-gathers and all-to-alls into windows run on the GPU's copy engines, which leaves the multiprocessors
// to other work; see [Comm.RegisterWindows]. Give it to every rank. Before NCCL 2.31.2 it has no effect.
//
// NCCL cannot revoke such a collective. If a peer never joins it, Abort times
// out, and the streams and groups that wait for it hang until the process ends.
func CopyEngines() Option { return func(s *settings) { s.copyEngines = true } }

// WithFabric has the engine ask f, such as topology.Fabric, which multi-node NVLink fabric the GPU is in.
// Before 2.32.3, NCCL can register all pools on such a fabric, although the GPUs have multicast.
func WithFabric(f func(device.Info) (device.Fabric, error)) Option {
	return func(s *settings) { s.fabric = f }
}

// WithEngineWrapper puts what wrap returns between a communicator and its engine, to check or to trace the engine's calls.
// The function gets the hooks and the name that were given to [Attach]. Its result should be [Featured], and pass
// on the engine's features. A later wrapper goes around an earlier one.
func WithEngineWrapper(wrap func(h *hooks.Hooks, name string, e Engine) Engine) Option {
	return func(s *settings) { s.wrappers = append(slices.Clip(s.wrappers), wrap) }
}

func (s *settings) apply(options []Option) {
	for _, option := range options {
		if option != nil {
			option(s)
		}
	}
}

func newSettings(engine Engine, options []Option) (settings, error) {
	rank, size := engine.Rank(), engine.Size()
	s := settings{timeout: DefaultTimeout, watched: engine.Owned()}
	s.apply(options)
	s.dumpDir = cmp.Or(s.dumpDir, os.Getenv(DumpDirVariable), os.TempDir())
	if s.members == nil {
		s.members = ranklist.UpTo(size)
	}
	sorted := slices.Compact(slices.Sorted(slices.Values(s.members)))
	switch {
	case rank < 0 || rank >= size:
		return s, invalid("the engine is rank %d of %d", rank, size)
	case s.timeout <= 0 || s.patience < 0:
		return s, invalid("a timeout of %v, and a patience of %v", s.timeout, s.patience)
	case len(s.members) != size || len(sorted) != size || sorted[0] < 0:
		return s, invalid("%d ranks need as many different members, from 0 up; got %v", size, s.members)
	case s.link != nil && (s.link.Rank() != s.members[rank] || sorted[size-1] >= s.link.Size()):
		return s, invalid("rank %d of members %v is not rank %d of a job of %d", rank, s.members, s.link.Rank(), s.link.Size())
	}
	return s, nil
}
