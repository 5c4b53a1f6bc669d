package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/snapshot"
)

// Policy decides where blocks go, and when segments are given back.
type Policy uint8

const (
	// Lean typically reserves 2 to 4% more than the program's peak. It starts with whole segments, and turns to pages at the first
	// sign of fragmentation. Where it must keep whole segments it typically reserves a tenth more than the peak; see [WithLeeway].
	// Without pages it is weak where long-lived blocks replace larger ones, as when weights are converted to a smaller type. Give those Tight, or a pool of their own.
	Lean = Policy(settings.Lean)
	// Torch places blocks exactly as PyTorch's allocator does by default. It keeps
	// every segment until memory runs out or the cache is emptied. Among free blocks of one size it takes the
	// newer segment's, where PyTorch goes by address, so single blocks can land elsewhere.
	Torch = Policy(settings.TorchPolicy)
	// Tight reserves the least, and pays for it with driver calls.
	Tight = Policy(settings.Tight)
)

// String returns "lean", "tight" or "torch".
func (p Policy) String() string { return settings.Policy(p).String() }

// ParsePolicy returns the policy with the given name.
func ParsePolicy(name string) (Policy, error) {
	p, err := settings.ParsePolicy(name)
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return Policy(p), nil
}

// The defaults of [WithTimeout], [WithPatience] and [WithLeeway]: 30 seconds, one second, and 0.1.
const (
	DefaultTimeout  = settings.DefaultTimeout
	DefaultPatience = settings.DefaultPatience
	DefaultLeeway   = settings.DefaultLeeway
)

// config is what the options set. The allocator keeps the current tuning, limit and history elsewhere, since those can change.
type config struct {
	settings.Settings
	log         *slog.Logger
	oomHandler  func(*OOMError) bool
	oomObserver func(*OOMError, *snapshot.Snapshot)
	processes   func(device.Info) ([]device.Process, error)
	err         error // This is the error of the first settings string that was wrong.
}

func newConfig(options []Option) (config, error) {
	c := config{Settings: settings.Default()}
	if err := c.Apply(os.Getenv(ConfVariable)); err != nil {
		c.err = fmt.Errorf("%s: %w", ConfVariable, err)
	}
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	c.Stacks = c.Stacks || c.Debug
	if c.log == nil {
		c.log = slog.New(slog.DiscardHandler)
	}
	return c, settings.Invalid(cmp.Or(c.err, c.Validate()))
}

// forHost returns the settings of the allocator of pinned host memory.
func (c config) forHost() config {
	c.Limit = 0
	c.processes = nil
	c.Tuning = c.ForHost()
	return c
}

// Option is a setting for [New].
type Option func(*config)

// WithDefaults undoes the settings before it. As the first option, it makes an allocator ignore [ConfVariable].
func WithDefaults() Option { return func(c *config) { *c = config{Settings: settings.Default()} } }

// WithPolicy chooses the placement policy. The default is [Lean].
func WithPolicy(p Policy) Option { return func(c *config) { c.Policy = settings.Policy(p) } }

// WithLimit caps the bytes reserved from the device. Zero, the default, is no cap. [Allocator.SetLimit] changes it later.
//
// A page that is in use cannot be split, so a program may need a few percent more than its peak, and more with many streams.
// The sizes of pages follow the limit. So within that margin, a slightly higher limit can fail where a lower one did not.
func WithLimit(limit device.Size) Option { return func(c *config) { c.Limit = limit } }

// WithMemoryFraction caps the reserved bytes at a part of the device's capacity, from 0 to 1. The lower cap counts.
func WithMemoryFraction(f float64) Option { return func(c *config) { c.Fraction = f } }

// WithTorchSettings tunes the pools whose policy is [Torch].
func WithTorchSettings(s TorchSettings) Option {
	return func(c *config) { c.Torch = settings.Torch(s) }
}

// WithTimeout bounds each wait that a call cannot succeed without: for streams
// and communicators when memory has run out, and in EmptyCache, Pause and Close.
func WithTimeout(d time.Duration) Option { return func(c *config) { c.Timeout = d } }

// WithPatience bounds a wait that only saves memory. The whole of it is used only when memory is
// nearly full, and a tenth while there is plenty, unless the wait is for a collective that the stream has waited for too.
// When a wait runs out, the allocator
// grows instead, and for a while does not wait at all.
func WithPatience(d time.Duration) Option { return func(c *config) { c.Patience = d } }

// WithLeeway bounds the allowance of [Lean]: the memory that it may spend on making fewer driver calls.
// The bound is a part of the peak, from 0 to 1. The allowance starts at zero, grows
// each time that idle segments have to be released or while pages keep being remapped, and shrinks near a limit.
// It does not bound all waste, since segments that are partly in use cannot be released.
func WithLeeway(part float64) Option { return func(c *config) { c.Leeway = part } }

// WithPages says whether [Lean] and [Tight] may turn to pages once memory fragments, which by default they may.
// Without pages every block lies in one segment, at the price of more memory and more driver calls.
// Kernels and copies need no care for pages. A library that takes a pointer for one physical allocation needs a block from a pool without them.
//
// Under [Torch], in a [Lockstep], [NoSplit], [PoolSource] or pinned host pool, and on a device that is not a [device.Aliaser], there are never pages.
// A pool places no new block in pages while it has graphs, while a target that takes no spans is attached to it, or
// while a communicator exists that has captured work on its pages. Blocks that span pages already stay valid.
func WithPages(allowed bool) Option { return func(c *config) { c.Pages = allowed } }

// WithPromptFrees has a small block that another stream has used come back as soon as that work has ended, as in PyTorch.
// Each such free then records an event, and each small request polls those events. By default only a miss polls, and small frees share events.
func WithPromptFrees() Option { return func(c *config) { c.PromptFrees = true } }

// WithOOMHandler sets a function to call before an allocation fails. It runs with no lock held, and
// may free blocks. If it returns true the request is tried again, and it is called again for as long
// as blocks are being freed or the limit changes. It is not called for an allocation of its own.
// A request that is larger than the limit or the device comes to it at once, and the cache is kept.
func WithOOMHandler(f func(*OOMError) (retry bool)) Option {
	return func(c *config) { c.oomHandler = f }
}

// WithOOMObserver sets a function to call when an allocation has failed, with a
// snapshot whose history ends at the failure. It runs with no lock held,
// after those of [Allocator.ObserveOOM].
func WithOOMObserver(f func(*OOMError, *snapshot.Snapshot)) Option {
	return func(c *config) { c.oomObserver = f }
}

// WithProcesses lets an [OOMError] name the other processes on the device.
// Package device/topology has such a function, on NVML.
// Without it, or in a container whose process IDs NVML does not see, the error gives only the bytes outside the allocator.
// Of those, an eighth of the device up to 1 GiB, or a 64th if that is more, is taken to be this process's own context and libraries.
func WithProcesses(others func(device.Info) ([]device.Process, error)) Option {
	return func(c *config) { c.processes = others }
}

// WithLogger has the allocator, its hooks and its communicators log to l. By default nothing is logged.
//
//   - Debug has each segment that is mapped or released.
//   - Info has pauses and resumes, waits to save memory that ran out, and automatic snapshots.
//   - Warn has settings that have no effect, pages that the driver would not map again, and what keeps a communicator from registering.
//   - Error has failed allocations and registrations, the findings of debug mode, and snapshots that could not be written.
func WithLogger(l *slog.Logger) Option { return func(c *config) { c.log = l } }

// WithHistory keeps the latest n events for snapshots. [Allocator.RecordHistory] changes that later.
func WithHistory(n int) Option { return func(c *config) { c.History = n } }

// WithStacks records where each block is allocated and freed, for snapshots, events and errors.
func WithStacks() Option { return func(c *config) { c.Stacks = true } }

// WithDebug turns debug mode on, which is slow and takes more memory. It records
// stacks, follows each block with guard bytes, and fills freed blocks with poison and
// keeps them out of use for a while. Free, [Allocator.Check] and Close then report
// overruns and writes after free, and Close reports the blocks that were never freed, other than managed ones.
//
// A guard has at least 512 bytes. The poison is 0xff, which is a NaN in every floating-point type. The last 1,024 freed blocks,
// up to 256 MiB, are kept out of use, and EmptyCache or a shortage ends that early. A write that comes later is missed.
// Work that was enqueued before a Free, on the block's stream or a recorded one, is no fault. Free reports an overrun only if no other stream
// has used the block. Blocks in a graph's pool have no guards, and on the sim back end only leaks are found.
func WithDebug() Option { return func(c *config) { c.Debug = true } }

// ConfVariable is the environment variable whose settings [New] starts from.
const ConfVariable = "SEGALLOC_CONF"

// TorchSettings is PyTorch's tuning of its allocator, with the same meanings.
// Each zero field is PyTorch's default.
type TorchSettings struct {
	// LargeSegmentSize is the segment for requests from 1 to 10 MiB. It must exceed 10 MiB; the default is 20.
	LargeSegmentSize device.Size
	// MaxSplitSize is the size from which blocks are not split. It must be at least LargeSegmentSize.
	MaxSplitSize device.Size
	// MaxNonSplitRounding bounds the surplus in such a block. It is at least, and by default, LargeSegmentSize.
	MaxNonSplitRounding device.Size
	// GCThreshold is the part of the limit above which a miss first releases old idle segments.
	GCThreshold float64
	// RoundupDivisions[i] is the number of sizes, a power of two, that requests
	// from 2^i MiB up to twice that are rounded to. The ends serve all sizes beyond them.
	RoundupDivisions [16]int
	// ThrowOnOOM fails a request that would pass the limit at once, without emptying the cache.
	ThrowOnOOM bool

	// PinnedMaxRound is the size above which pinned host memory is not rounded to a power of two.
	PinnedMaxRound device.Size
	// PinnedMaxCached is the size above which it is neither rounded nor cached.
	PinnedMaxCached device.Size
	// PinnedReserve is the least size of its first segment.
	PinnedReserve device.Size
}

// WithConf applies settings in PyTorch's grammar, as in
// "policy:torch,max_split_size_mb:128". It takes every key of PYTORCH_CUDA_ALLOC_CONF,
// and policy, pages, limit, timeout_ms, patience_ms, leeway, prompt_frees, history, stacks and debug. A typo, a bad
// value or a stray separator makes New fail. See also [Allocator.Ineffective].
//
// The string is key:value pairs joined by commas. Lists are in brackets, booleans are exactly True or False, and white space is ignored.
// A size in MiB may also be given in bytes, as in max_split_size_mb:100000000B. PyTorch's own environment variables are not read.
//
// The keys that stand for the fields of [TorchSettings] tune only the policy [Torch], and per_process_memory_fraction
// is [WithMemoryFraction]. PyTorch's other keys, such as expandable_segments, take any value and have no effect.
//
// As in PyTorch, each string first resets max_split_size_mb,
// max_non_split_rounding_mb, roundup_power2_divisions and garbage_collection_threshold.
func WithConf(text string) Option {
	return func(c *config) {
		if c.err == nil {
			c.err = c.Apply(text)
		}
	}
}

var errFixedSetting = errors.New("policy, pages, timeout_ms, patience_ms, leeway, prompt_frees, stacks and debug are fixed when the allocator is made")

// Configure applies a string like [WithConf]'s to later requests. It cannot change the policy, pages,
// the timeout, the patience, the leeway, prompt frees, stacks or debug mode. After an error, nothing has changed.
// A new value for history discards the events kept so far.
func (a *Allocator) Configure(text string) error {
	oldHistory := a.events.Capacity()
	s := settings.Settings{Fixed: a.config.Fixed, History: oldHistory}
	err := a.reconfigure(func() error {
		s.Tuning, s.Limit = *a.tuning.Load(), a.limit
		if err := s.Apply(text); err != nil {
			return settings.Invalid(err)
		}
		s.Stacks = s.Stacks || s.Debug
		if s.Fixed != a.config.Fixed {
			return settings.Invalid(errFixedSetting)
		}
		if err := a.checkOpen(); err != nil {
			return err
		}
		a.limit = s.Limit
		a.tuning.Store(&s.Tuning)
		a.host.tuning.Store(new(s.ForHost()))
		return nil
	})
	if err != nil {
		return err
	}
	if s.History != oldHistory {
		a.RecordHistory(s.History)
	}
	a.warnOfIneffective()
	return nil
}

// Ineffective is a setting that was accepted and has no effect.
type Ineffective struct{ Key, Why string }

// String formats i as in "expandable_segments has no effect: ...".
func (i Ineffective) String() string { return i.Key + " has no effect: " + i.Why }

// Ineffective returns the settings that have no effect on the default pool. They are also logged.
func (a *Allocator) Ineffective() (list []Ineffective) {
	a.lock()
	defer a.unlock()
	ignored := a.tuning.Load().Ineffective(a.config.Policy, a.ceiling() != sizes.Unlimited, a.defaultPool.limit != 0)
	for _, i := range ignored {
		list = append(list, Ineffective(i))
	}
	return list
}

func (a *Allocator) warnOfIneffective() {
	for _, i := range a.Ineffective() {
		a.config.log.Warn("setting has no effect", "key", i.Key, "why", i.Why)
	}
}
