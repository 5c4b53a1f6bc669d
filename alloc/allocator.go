package alloc

import (
	"context"
	"fmt"
	"log/slog"
	"path"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc/internal/callers"
	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/garbage"
	"github.com/segalloc/segalloc/alloc/internal/history"
	"github.com/segalloc/segalloc/alloc/internal/hostmem"
	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/ordered"
	"github.com/segalloc/segalloc/alloc/internal/pages"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/trace"
)

// Allocator caches one device's memory. It is safe for concurrent use.
type Allocator struct {
	forHooks

	// These fields never change after New.
	config        config
	dev           device.Device
	aliaser       device.Aliaser // It is nil if the device cannot have pages.
	info          device.Info
	defaultPool   *Pool
	defaultStream *Stream
	events        *history.Recorder
	callbacks     *reentry.Detector         // The two allocators of a device share it.
	garbage       *garbage.Collector[Block] // They share this too.
	stacks        *callers.Table            // It is nil unless stacks are recorded.
	debug         *debugger                 // It is nil unless debug mode is on.

	// Pinned host memory is cached by a second Allocator, whose device is that memory. Both fields are the same in the two.
	root, host *Allocator

	tuning atomic.Pointer[settings.Tuning] // It is replaced under every lock.
	closed atomic.Bool                     // It is set under every lock.

	foreignStacks atomic.Pointer[foreignStacks] // It is replaced under every lock, and is nil until RecordStacks.

	// Each of these has a lock of its own, which is taken last.
	peaks       stats.Peaks[*heap]
	labels      label.Table
	changed     changedHeaps
	deviceWaits fence.DeviceWaits

	closing sync.Mutex // It lets one Close run at a time.

	// The lock guards all the fields after it.
	mu        lockrank.Mutex
	account                               // It adds up all pools.
	pools     []*Pool                     // These are open or still have segments. The oldest comes first.
	streams   ordered.Set[*Stream]        // These have not finished closing.
	byRawID   map[device.StreamID]*Stream // These have not begun to close.
	graphs    []*Graph                    // These are not closed.
	captures  int                         // This many captures are under way.
	watches   []*watch                    // The slice is replaced and never changed, so a copy can be read without the lock.
	observers []*oomObserver              // The same holds for this slice.
	segments  segmentTable
	idle      idleIndex
	budget    policy.Budget
	backoff   wait.Backoff
	outside   outsideMemory
	serials   struct{ segment, heap, stream, pool, namedPool, graph uint64 } // Each is the last number that was given out.
}

// New returns an allocator of dev's memory. Closing it leaves dev open.
// It applies the settings in the variable [ConfVariable], and then the options in order.
func New(dev device.Device, options ...Option) (*Allocator, error) {
	if dev == nil {
		return nil, fmt.Errorf("alloc: %w: nil device", ErrInvalid)
	}
	c, err := newConfig(options)
	if err != nil {
		return nil, err
	}
	if info := dev.Info(); info.Granularity <= 0 || info.Granularity%sizes.Alignment != 0 {
		return nil, fmt.Errorf("alloc: %w: the granularity of %v, %d, is not a multiple of %d", ErrInvalid, info, info.Granularity, sizes.Alignment)
	}
	a, host, callbacks := new(Allocator), new(Allocator), new(reentry.Detector)
	collector := garbage.New(a.freeGarbage, Block.isFreed)
	for _, each := range []*Allocator{a, host} {
		each.root, each.host, each.callbacks, each.garbage = a, host, callbacks, collector
	}
	a.init(dev, c, DefaultPoolName)
	host.init(hostmem.Of(dev), c.forHost(), HostPoolName)
	a.RecordHistory(c.History)
	a.warnOfIneffective()
	return a, nil
}

// ownFunctions start the names of the calls that recorded stacks leave out. A segment is released from within a wait, so those are among them.
var ownFunctions = func() []string {
	here := reflect.TypeFor[Block]().PkgPath()
	return []string{here + ".", here + "/internal/wait.", path.Dir(here) + "/internal/poll."}
}()

func (a *Allocator) init(dev device.Device, c config, poolName string) {
	a.forHooks = friend.Offer(hooksAPI{a})
	a.config, a.dev, a.info = c, dev, dev.Info()
	if a.info.Granularity == pages.Unit {
		a.aliaser, _ = dev.(device.Aliaser)
	}
	a.deviceWaits.Device, _ = dev.(device.Interop)
	a.events = history.NewRecorder(a.info.Ordinal)
	a.tuning.Store(&c.Tuning)
	a.account = account{limit: c.Limit, totals: &a.peaks.Device}
	a.byRawID = map[device.StreamID]*Stream{}
	a.segments = newSegmentTable()
	a.budget.Leeway = c.Leeway
	if c.Stacks {
		a.stacks = callers.NewTable(ownFunctions...)
	}
	if c.Debug {
		a.debug = newDebugger(a)
	}
	a.lock()
	defer a.unlock()
	a.defaultPool = a.addPool(poolName, trace.PoolID{}, a.defaultPoolOptions())
	a.defaultStream = a.addNamedStream(dev.DefaultStream(), false)
}

// isHost reports whether a is the allocator of pinned host memory.
func (a *Allocator) isHost() bool { return a == a.host }

// both returns the device's allocator, and that of its pinned host memory.
func (a *Allocator) both() [2]*Allocator { return [2]*Allocator{a.root, a.host} }

// Device returns the device whose memory a hands out.
func (a *Allocator) Device() device.Device { return a.dev }

// Policy returns the default pool's placement policy.
func (a *Allocator) Policy() Policy { return Policy(a.config.Policy) }

// Timeout returns the bound set by [WithTimeout].
func (a *Allocator) Timeout() time.Duration { return a.config.Timeout }

// Logger returns the logger set by [WithLogger], or one that discards.
func (a *Allocator) Logger() *slog.Logger { return a.config.log }

func (a *Allocator) checkOpen() error {
	if a.closed.Load() {
		return errAllocatorClosed
	}
	return nil
}

// bounded gives the allocator's timeout to a context that has no deadline.
func (a *Allocator) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return poll.Bounded(ctx, a.config.Timeout)
}

func (a *Allocator) lock()   { a.mu.Lock(lockrank.Allocator) }
func (a *Allocator) unlock() { a.mu.Unlock() }

// lockAll takes every lock. Its cost grows with the number of heaps, so neither a hit nor a miss that succeeds calls it.
func (a *Allocator) lockAll() {
	a.lock()
	for h := range a.heaps.All() {
		h.lock()
	}
}

func (a *Allocator) unlockAll() {
	for h := range a.heaps.All() {
		h.unlock()
	}
	a.unlock()
}

// reconfigure runs f under every lock. Then it has each heap work out again whether it can serve hits.
func (a *Allocator) reconfigure(f func() error) error {
	a.lockAll()
	defer a.unlockAll()
	err := f()
	for h := range a.heaps.All() {
		h.refresh()
	}
	return err
}
