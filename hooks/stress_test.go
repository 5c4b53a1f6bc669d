package hooks_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// tolerate fails the test on any error but an injected fault, or a communicator having ended.
func (w *world) tolerate(err error) bool {
	w.t.Helper()
	if err != nil && !errors.Is(err, errInjected) && !errors.Is(err, hooks.ErrAborted) && !errors.Is(err, alloc.ErrClosed) &&
		!strings.Contains(err.Error(), "could not let go") {
		w.t.Error(err)
	}
	return err == nil
}

// churn has goroutines allocate, operate, free and empty the cache, while others attach and end communicators.
func (w *world) churn(seed uint64, rounds int) {
	const workers, slots = 3, 2
	var current [slots]atomic.Pointer[fake]
	for i := range current {
		current[i].Store(w.attach(fmt.Sprint("comm", i)))
	}
	ctx := context.Background()
	var wg sync.WaitGroup
	for worker := range uint64(workers) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(seed, worker))
			s, err := w.alloc.NewStream()
			if !w.tolerate(err) {
				return
			}
			for i := range rounds {
				b, err := w.alloc.Alloc(1+device.Size(random.Int64N(int64(40*MiB))), s)
				if !w.tolerate(err) {
					continue
				}
				w.tolerate(current[random.IntN(slots)].Load().operate(ctx, b))
				if i%2 == 0 {
					assert.NoError(w.t, w.alloc.RecordStream(b, nil))
				}
				assert.NoError(w.t, w.alloc.Free(b))
				if i%3 == 2 {
					w.tolerate(w.alloc.EmptyCache())
				}
			}
			w.tolerate(s.Close())
		})
	}
	for slot := range current {
		wg.Go(func() {
			for i := range rounds / 2 {
				next := w.attach(fmt.Sprint("comm", slot), func(f *fake) { f.adopted = (i+slot)%2 == 0 })
				if old := current[slot].Swap(next); i%2 == 0 {
					w.tolerate(old.Abort(ctx))
				} else {
					w.tolerate(old.Close(ctx))
				}
			}
		})
	}
	wg.Wait()

	// Rule 3: those that are left, and have not failed, hold exactly the segments there are.
	for i := range current {
		if f := current[i].Load(); w.tolerate(f.Sync(ctx)) {
			for _, seg := range w.alloc.Snapshot().Segments {
				assert.True(w.t, seg.Releasing || slices.Contains(seg.Registered, f.Name()), "rule 3: %s has missed segment %d", f.name, seg.ID)
			}
		}
	}
	w.tolerate(w.hooks.Close(ctx))
	w.tolerate(w.alloc.Close())
}

func eachSetting(t *testing.T, test func(*testing.T, []alloc.Option)) {
	for name, options := range map[string][]alloc.Option{
		"lean":             nil,
		"torch at a limit": {alloc.WithPolicy(alloc.Torch), alloc.WithLimit(160 * MiB)},
	} {
		t.Run(name, func(t *testing.T) { test(t, options) })
	}
}

func TestAttachAndAbortWhileOthersAllocate(t *testing.T) {
	eachSetting(t, func(t *testing.T, options []alloc.Option) {
		for seed := range uint64(4) {
			w := newWorld(t, options...)
			if seed%2 == 0 {
				w.hooks.SetGrace(0) // leaves more to whoever takes the lock next
			}
			w.churn(seed, 200)
			stats := w.hooks.Stats()
			assert.Positive(t, stats.Registrations)
			assert.Equal(t, stats.Registrations, stats.Deregistrations)
		}
	})
}

// For each kind of call: the first fails, then in a new world the second, and so on until there are no more.
func TestAFaultAtEachCallInTurn(t *testing.T) {
	kinds := []string{
		"map", "unmap", "new-stream", "close-stream", "new-event", "close-event", "record", "query",
		"register", "deregister", "operate", "revoke", "abort", "close",
	}
	eachSetting(t, func(t *testing.T, options []alloc.Option) {
		for _, kind := range kinds {
			faults := 0
			for hit := true; hit; faults++ {
				var seen atomic.Int64
				nth := int64(faults + 1)
				require.True(t, t.Run(fmt.Sprint(kind, " ", nth), func(t *testing.T) {
					w := newWorld(t, options...)
					w.inject(func(call string) error {
						if slices.Contains(strings.Fields(call), kind) && seen.Add(1) == nth {
							return errInjected
						}
						return nil
					})
					w.churn(1, 6)
				}))
				hit = seen.Load() >= nth
			}
			assert.Greater(t, faults, 1, "no call to %s was ever made", kind)
		}
	})
}
