package alloc_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

// ownSegment is a size that has a segment to itself under every policy, and does not quite fill it.
const ownSegment = 12*MiB - 4*KiB

// crowd is an allocator that is too large to audit after each step.
type crowd struct {
	*alloc.Allocator
	t       testing.TB
	streams []*alloc.Stream
	release func() // lets the pending frees end
}

func newCrowd(t testing.TB, policy alloc.Policy, streams int) *crowd {
	dev, err := sim.Open(sim.Config{Capacity: 4096 * device.GiB})
	require.NoError(t, err)
	a, err := alloc.New(dev, alloc.WithPolicy(policy), alloc.WithPatience(0))
	require.NoError(t, err)
	c := &crowd{Allocator: a, t: t, release: func() {}}
	for range streams {
		s, err := a.NewStream()
		require.NoError(t, err)
		c.streams = append(c.streams, s)
	}
	return c
}

func (c *crowd) must(err error) {
	if err != nil {
		c.t.Fatal(err)
	}
}

// fill allocates on each stream in turn.
func (c *crowd) fill(count int, size func() device.Size) []alloc.Block {
	blocks := make([]alloc.Block, count)
	for i := range blocks {
		var err error
		blocks[i], err = c.Alloc(size(), c.streams[i%len(c.streams)])
		c.must(err)
	}
	return blocks
}

func (c *crowd) freeAll(blocks []alloc.Block) {
	for _, b := range blocks {
		c.must(c.Free(b))
	}
}

// leaveIdle leaves so many small segments idle.
func (c *crowd) leaveIdle(segments int) { c.freeAll(c.fill(2*segments, always(MiB))) }

// leavePending frees so many blocks under the work of a stream that is held.
func (c *crowd) leavePending(count int) {
	side, err := c.NewStream()
	c.must(err)
	c.release = side.Raw().(*sim.Stream).Hold()
	blocks := c.fill(count, always(ownSegment))
	for _, b := range blocks {
		c.must(c.RecordStream(b, side))
	}
	c.freeAll(blocks)
}

func (c *crowd) close() {
	c.release()
	c.must(c.Close())
}

func always(size device.Size) func() device.Size { return func() device.Size { return size } }

// mixed gives sizes from 512 bytes to 4 MiB, of which one in 64 is large.
func mixed() func() device.Size {
	random := rand.New(rand.NewPCG(1, 1))
	return func() device.Size {
		if random.IntN(64) == 0 {
			return MiB + device.Size(random.Int64N(int64(3*MiB)))
		}
		return 512 << random.IntN(10)
	}
}

func benchmarkPolicies(b *testing.B, name string, run func(*testing.B, alloc.Policy)) {
	for _, p := range []alloc.Policy{alloc.Lean, alloc.Tight, alloc.Torch} {
		b.Run(fmt.Sprintf("%s/policy=%v", name, p), func(b *testing.B) { run(b, p) })
	}
}

// timeEach reports the time that work takes for each of count things, without that of setUp.
func timeEach(b *testing.B, count int, unit string, setUp func() (c *crowd, work func())) {
	var spent time.Duration
	for b.Loop() {
		c, work := setUp()
		start := time.Now()
		work()
		spent += time.Since(start)
		c.close()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(spent)/float64(b.N*count), "ns/"+unit)
}

// BenchmarkGrowth times an allocation that needs new memory, which should cost the same however many segments there are.
func BenchmarkGrowth(b *testing.B) {
	for _, c := range []struct {
		name    string
		streams int
		prepare func(c *crowd, segments int)
	}{
		{"nothing", 1, func(*crowd, int) {}},
		{"streams", 64, func(*crowd, int) {}},
		{"idle", 1, func(c *crowd, segments int) { c.leaveIdle(segments / 2) }},
		{"idle-large", 1, func(c *crowd, _ int) {
			c.fill(1, always(512*device.GiB))
			c.freeAll(c.fill(500, always(10*MiB)))
		}},
		{"pending", 1, func(c *crowd, segments int) { c.leavePending(segments / 10) }},
	} {
		for _, segments := range []int{10_000, 50_000} {
			benchmarkPolicies(b, fmt.Sprintf("beside=%s/segments=%d", c.name, segments), func(b *testing.B, p alloc.Policy) {
				timeEach(b, segments, "alloc", func() (*crowd, func()) {
					a := newCrowd(b, p, c.streams)
					c.prepare(a, segments)
					return a, func() { a.fill(segments, always(ownSegment)) }
				})
			})
		}
	}
}

// BenchmarkMissBesideStreams times a miss that releases one segment and maps another. Each
// of the other streams has a live block and a pending free, and should add nothing to the cost.
func BenchmarkMissBesideStreams(b *testing.B) {
	for _, streams := range []int{10, 100, 5000} {
		b.Run(fmt.Sprint("streams=", streams), func(b *testing.B) {
			r := newRig(b, alloc.WithLeeway(0))
			r.addBystanders(streams)
			before := r.Stats().DeviceAllocs
			for i := 0; b.Loop(); i++ {
				r.miss(i)
			}
			b.ReportMetric(float64(r.Stats().DeviceAllocs-before)/float64(b.N), "maps/op")
		})
	}
}

func TestAMissMakesNoMoreDriverCallsBesideThousandsOfStreams(t *testing.T) {
	callsBeside := func(streams int) (calls int) {
		r := newRig(t, alloc.WithLeeway(0))
		r.addBystanders(streams)
		r.miss(0)
		r.dev.Intercept(func(sim.Call) error { calls++; return nil })
		for i := 1; i <= 32; i++ {
			r.miss(i)
		}
		return calls
	}
	few := callsBeside(20)
	assert.GreaterOrEqual(t, few, 2*32, "each miss unmaps and maps")
	assert.Equal(t, few, callsBeside(2000))
}

// addBystanders adds streams that each have a live block, and a free that stays pending.
func (r *rig) addBystanders(streams int) {
	hold := alloc.NewHold("bystander", nil)
	r.t.Cleanup(hold.Release)
	for range streams {
		s := r.stream()
		b, err := r.Alloc(KiB, s)
		require.NoError(r.t, errors.Join(err, errOf(r.Alloc(KiB, s)), r.Hold(b, hold), r.Free(b)))
	}
}

// miss allocates and frees a block that does not fit the segment of the call before.
func (r *rig) miss(i int) { pair(r.t, r.Allocator, [...]device.Size{4096 * MiB, 400 * MiB}[i%2], nil) }

const manyBlocks = 1_000_000

func BenchmarkGrowthToAMillionBlocks(b *testing.B) {
	for _, streams := range []int{1, 64} {
		benchmarkPolicies(b, fmt.Sprint("streams=", streams), func(b *testing.B, p alloc.Policy) {
			timeEach(b, manyBlocks, "block", func() (*crowd, func()) {
				c := newCrowd(b, p, streams)
				return c, func() { c.fill(manyBlocks, mixed()) }
			})
		})
	}
}

func BenchmarkLookupAmongAMillionBlocks(b *testing.B) {
	for name, size := range map[string]func() device.Size{"mixed": mixed(), "least": always(512)} {
		b.Run("sizes="+name, func(b *testing.B) {
			c := newCrowd(b, alloc.Lean, 1)
			defer c.close()
			blocks, random := c.fill(manyBlocks, size), rand.New(rand.NewPCG(2, 2))
			for b.Loop() {
				want := blocks[random.IntN(len(blocks))]
				if _, got, _ := c.Lookup(want.Ptr()); got != want {
					b.Fatalf("found %v, and not %v", got, want)
				}
			}
		})
	}
}

// BenchmarkRelease times the ways to give back the segments of 64 streams.
func BenchmarkRelease(b *testing.B) {
	for _, way := range []struct {
		name    string
		release func(*crowd)
	}{
		{"EmptyCache", func(c *crowd) { c.must(c.EmptyCache()) }},
		{"Close", (*crowd).close},
		{"Stream.Close", func(c *crowd) {
			for _, s := range c.streams {
				c.must(s.Close())
			}
		}},
	} {
		for _, segments := range []int{10_000, 50_000} {
			b.Run(fmt.Sprintf("by=%s/segments=%d", way.name, segments), func(b *testing.B) {
				timeEach(b, segments, "segment", func() (*crowd, func()) {
					c := newCrowd(b, alloc.Torch, 64)
					c.freeAll(c.fill(segments, always(ownSegment)))
					return c, func() { way.release(c) }
				})
			})
		}
	}
}

func BenchmarkCloseWithAMillionBlocks(b *testing.B) {
	timeEach(b, manyBlocks, "block", func() (*crowd, func()) {
		c := newCrowd(b, alloc.Torch, 1)
		c.fill(manyBlocks, mixed())
		return c, c.close
	})
}
