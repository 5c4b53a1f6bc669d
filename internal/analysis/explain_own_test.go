package analysis_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

// program runs on segalloc's allocator, on a simulated device of 2 GiB. Sizes are in MiB.
type program struct {
	*alloc.Allocator
	t   *testing.T
	dev *sim.Device
}

func newProgram(t *testing.T, options ...alloc.Option) *program {
	dev, err := sim.Open(sim.Config{Capacity: 2 * device.GiB})
	require.NoError(t, err)
	a, err := alloc.New(dev, append(options, alloc.WithHistory(1<<16), alloc.WithTimeout(10*time.Millisecond))...)
	require.NoError(t, err)
	return &program{a, t, dev}
}

func (p *program) take(mib device.Size, s *alloc.Stream) alloc.Block {
	b, err := p.Alloc(mib*device.MiB, s)
	require.NoError(p.t, err)
	return b
}

func (p *program) give(blocks ...alloc.Block) {
	for _, b := range blocks {
		require.NoError(p.t, p.Free(b))
	}
}

func (p *program) stream() *alloc.Stream {
	s, err := p.NewStream()
	require.NoError(p.t, err)
	return s
}

func (p *program) pool(name string, options ...alloc.PoolOption) *alloc.Pool {
	pool, err := p.NewPool(name, options...)
	require.NoError(p.t, err)
	return pool
}

func (p *program) fail(mib device.Size) {
	_, err := p.Alloc(mib*device.MiB, nil)
	require.ErrorIs(p.t, err, alloc.ErrOutOfMemory)
}

// lose has another process take memory.
func (p *program) lose(mib device.Size) {
	_, err := p.dev.Map(mib * device.MiB)
	require.NoError(p.t, err)
}

func (p *program) explain() *analysis.Explanation { return explainUnder(p.t, p.Snapshot(), 0) }

// pin leaves a 30 MiB block in a segment of 1,200 MiB, under torch.
func (p *program) pin(s *alloc.Stream) {
	p.give(p.take(1200, s))
	require.NoError(p.t, p.SetLabel(p.take(30, s), "weights"))
}

func TestExplainOnOurOwnSnapshots(t *testing.T) {
	type causes = []analysis.Cause
	torch := alloc.WithPolicy(alloc.Torch)
	for _, c := range []struct {
		name   string
		option alloc.Option
		run    func(*program)
		want   causes
		text   string
	}{
		{"full", nil, func(p *program) { p.take(1500, nil); p.fail(600) }, causes{analysis.Full}, "pass the limit by 52 MiB"},
		{"nearly full", torch, func(p *program) {
			p.give(p.take(1000, nil))
			p.take(970, nil)
			p.take(1000, nil)
			p.fail(60)
		}, causes{analysis.Full}, "leave only 18 MiB"},
		{"pinned", torch, func(p *program) { p.pin(nil); p.fail(1300) }, causes{analysis.Pinned}, "from [weights]"},
		{"pinned, and no failure", torch, func(p *program) {
			p.pin(nil)
			require.NoError(p.t, p.SetLimit(0))
			p.take(700, nil)
		}, nil, "Nothing is wrong"},
		{"stranded", torch, func(p *program) { p.pin(p.stream()); p.fail(1000) }, causes{analysis.Stranded}, "1 other stream"},
		{"stranded, and no failure", torch, func(p *program) {
			for range 3 {
				p.give(p.take(500, p.stream()))
			}
		}, causes{analysis.Stranded}, "2 other streams"},
		{"streams that are all at work", torch, func(p *program) {
			for range 3 {
				p.take(500, p.stream())
			}
		}, nil, "Nothing is wrong"},
		{"pending", nil, func(p *program) {
			side, b := p.stream(), p.take(1200, nil)
			p.t.Cleanup(side.Raw().(*sim.Stream).Hold())
			require.NoError(p.t, p.RecordStream(b, side))
			p.give(b)
			p.fail(1000)
		}, causes{analysis.PendingFrees}, "1.17 GiB is held up by 1 block"},
		{"a pending free that finished in time", nil, func(p *program) {
			b := p.take(1200, nil)
			require.NoError(p.t, p.RecordStream(b, p.stream()))
			p.give(b)
			p.take(1200, nil)
			p.fail(1000)
		}, causes{analysis.Full}, "really full"},
		{"private pool", nil, func(p *program) {
			pool := p.pool("cache", alloc.Lockstep())
			b, err := pool.Alloc(1200*device.MiB, nil)
			require.NoError(p.t, err)
			p.give(b)
			p.fail(1000)
		}, causes{analysis.PrivatePools}, `1.17 GiB in 1 segment of pool "cache"`},
		{"a private pool that is in use", nil, func(p *program) {
			_, err := p.pool("cache").Alloc(1200*device.MiB, nil)
			require.NoError(p.t, err)
			p.fail(1000)
		}, causes{analysis.PrivatePools, analysis.Full}, "1.17 GiB was held by other pools"},
		{"a pool's own limit", nil, func(p *program) {
			p.take(1000, nil)
			pool := p.pool("small", alloc.PoolLimit(100*device.MiB))
			_, err := pool.Alloc(80*device.MiB, nil)
			require.NoError(p.t, err)
			_, err = pool.Alloc(40*device.MiB, nil)
			require.ErrorIs(p.t, err, alloc.ErrOutOfMemory)
		}, causes{analysis.Full}, "Live blocks hold 80 MiB, and with the request would pass the limit by 20 MiB"},
		{"another process", nil, func(p *program) {
			p.lose(1500)
			p.take(200, nil)
			p.fail(600)
		}, causes{analysis.Outside, analysis.Full}, "1.46 GiB of the device's 2 GiB is in use outside"},
		{"what any process takes", torch, func(p *program) {
			p.lose(250)
			p.give(p.take(200, nil))
			p.take(30, nil)
			p.take(1500, nil)
			p.fail(180)
		}, causes{analysis.Pinned}, ""},
		{"a small process that made the difference", nil, func(p *program) { p.lose(500); p.take(1500, nil); p.fail(100) },
			causes{analysis.Full, analysis.Outside}, "That is 244 MiB more than a process needs"},
		{"another process, and a limit", alloc.WithLimit(500 * device.MiB), func(p *program) { p.lose(1000); p.take(400, nil); p.fail(200) },
			causes{analysis.Full}, ""},
		{"a cache too small to have helped", torch, func(p *program) {
			require.NoError(p.t, p.SetLimit(110*device.MiB))
			p.take(100, nil)
			p.fail(2)
		}, causes{analysis.Full}, "leave only 8 MiB"},
		{"a lesser cause", torch, func(p *program) {
			p.pin(nil)
			side := p.stream()
			p.give(p.take(400, side))
			p.take(30, side)
			p.fail(1300)
		}, causes{analysis.Pinned, analysis.Stranded}, ""},
		{"a pending free that holds a larger segment", torch, func(p *program) {
			p.give(p.take(1200, nil))
			side, b := p.stream(), p.take(30, nil)
			p.t.Cleanup(side.Raw().(*sim.Stream).Hold())
			require.NoError(p.t, p.RecordStream(b, side))
			p.give(b)
			p.fail(1300)
		}, causes{analysis.PendingFrees}, "1.17 GiB is held up by 1 block"},
		{"idle, but little", torch, func(p *program) {
			for _, mib := range []device.Size{20, 30, 40} {
				p.give(p.take(mib, nil))
			}
		}, nil, "Nothing is wrong"},
		{"a third idle", torch, func(p *program) { p.give(p.take(300, nil)); p.take(600, nil) },
			causes{analysis.Idle}, "300 MiB sat in idle segments. Other settings would reserve less."},
		{"a limit that was lowered afterwards", nil, func(p *program) {
			p.give(p.take(1000, nil))
			require.NoError(p.t, p.EmptyCache())
			require.NoError(p.t, p.SetLimit(100*device.MiB))
		}, nil, "Nothing is wrong"},
		{"idle", torch, func(p *program) {
			for _, mib := range []device.Size{300, 500, 400, 600} {
				p.give(p.take(mib, nil))
			}
		}, causes{analysis.Idle}, "800 MiB is in 2 segments with no live block"},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := newProgram(t, c.option)
			c.run(p)
			e := p.explain()
			require.Equal(t, c.want, causesOf(e), e.String())
			assert.Contains(t, unwrapped(e), c.text)
			if e.Failure != nil && c.name != "private pool" { // a snapshot does not say that a pool is in lockstep
				assert.False(t, e.Trials[0].Fits, "the recorded settings fail in the replay too")
			}
		})
	}
}

func TestADumpWithoutAHistoryTellsPendingFreesFromLiveBlocks(t *testing.T) {
	p := newProgram(t)
	side, b := p.stream(), p.take(1200, nil)
	t.Cleanup(side.Raw().(*sim.Stream).Hold())
	require.NoError(t, p.RecordStream(b, side))
	p.give(b)
	p.fail(1000)
	snap := cut(p.Snapshot(), 100)
	assert.Equal(t, []analysis.Cause{analysis.PendingFrees}, causesOf(explainUnder(t, snap, 0)))
}

func TestOurAdviceWorksWhenItIsTaken(t *testing.T) {
	p := newProgram(t, alloc.WithConf("policy:torch,limit:1800MiB"))
	p.pin(nil)
	p.fail(1300)
	e := p.explain()
	assert.Equal(t, 1800*device.MiB, e.Limit)
	require.Equal(t, []string{"SEGALLOC_CONF=limit:1800MiB,policy:lean"}, settingsOf(e, true))

	p = newProgram(t, alloc.WithConf("limit:1800MiB,policy:lean"))
	p.pin(nil)
	p.take(1300, nil)
}

func TestReplaysTakeNoSettingsFromTheEnvironment(t *testing.T) {
	snap := recording(t, "oom.pickle")
	want := explainUnder(t, snap, 0)
	for _, conf := range []string{"debug:True,per_process_memory_fraction:0.0000001,large_segment_size_mb:1000", "a typo"} {
		t.Setenv(alloc.ConfVariable, conf)
		assert.Equal(t, want, explainUnder(t, snap, 0))
	}
}

func TestAPausedPoolTakesNoMemoryInTheReplay(t *testing.T) {
	p := newProgram(t)
	pool := p.pool("weights")
	_, err := pool.Alloc(1500*device.MiB, nil)
	require.NoError(t, err)
	require.NoError(t, pool.Pause(context.Background(), alloc.KeepContents))
	p.take(1500, nil)
	for _, trial := range explainUnder(t, p.Snapshot(), 2*device.GiB).Trials {
		assert.True(t, trial.Fits, trial.Name)
	}
	assert.Empty(t, explainUnder(t, p.Snapshot(), 2*device.GiB).Findings)
}

func TestExplainOnALog(t *testing.T) {
	p := newProgram(t)
	p.take(1500, nil)
	p.fail(600)
	log := &snapshot.Snapshot{Source: snapshot.RMM, Traces: p.Snapshot().Traces}
	log.Traces[0].Events = log.Traces[0].Events[1:] // without its segment
	assert.Contains(t, explainUnder(t, log, 0).Summary, "give it with --limit")
	e := explainUnder(t, log, 2*device.GiB)
	assert.Equal(t, []analysis.Cause{analysis.Full}, causesOf(e))
	e = explainUnder(t, log, 4*device.GiB)
	assert.Empty(t, causesOf(e))
	assert.Contains(t, e.Summary, "though the limit had room for it")
	assert.Contains(t, e.Advice[0].Message, "segalloc, ")

	log.Traces[0].Events = log.Traces[0].Events[:1]
	assert.Empty(t, explainUnder(t, log, 4*device.GiB).Advice, "nothing failed")
}
