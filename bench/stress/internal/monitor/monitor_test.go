package monitor_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

const size = 2 * device.MiB

// scene is a device whose calls the monitor checks, with one segment, two streams and an engine.
type scene struct {
	*testing.T
	*monitor.Device
	inner    *sim.Device
	p        device.Ptr
	seg      alloc.Segment
	x, y     device.Stream
	fake     *fake
	engine   *monitor.Engine
	findings []string
}

type fake struct {
	comm.Engine
	registerErr error
	inCall      func()
}

func (f *fake) Register(alloc.Segment) (hooks.Handle, error) { f.inCall(); return 0, f.registerErr }
func (f *fake) Launch(context.Context, comm.Launch) error    { f.inCall(); return nil }
func (*fake) Deregister(hooks.Handle) error                  { return nil }
func (*fake) Revoke() error                                  { return nil }
func (*fake) Abort() error                                   { return nil }

func newScene(t *testing.T) *scene {
	s := &scene{T: t, fake: &fake{inCall: func() {}}}
	var errs [4]error
	s.inner, errs[0] = sim.Open(sim.Config{})
	w := monitor.New(monitor.NewFaults(1, func(monitor.Fault) {}), func(_ monitor.Kind, text string) { s.findings = append(s.findings, text) })
	s.Device = w.Watch("dev", s.inner, 2*size)
	s.p, errs[1] = s.Map(size)
	s.x, errs[2] = s.NewStream()
	s.y, errs[3] = s.NewStream()
	require.NoError(t, errors.Join(errs[:]...))
	s.seg, s.engine = alloc.Segment{Addr: s.p, Size: size}, s.NewEngine("c", s.fake)
	return s
}

func (s *scene) fill(on device.Stream) { _ = on.Fill(s.p, 1, 8) }

func (s *scene) mark(on device.Stream) device.Event {
	e, err := s.NewEvent()
	require.NoError(s, err)
	require.NoError(s, e.Record(on))
	return e
}

func (s *scene) register() hooks.Handle {
	h, _ := s.engine.Register(s.seg)
	return h
}

func (s *scene) launch(e *monitor.Engine) error {
	return e.Launch(s.Context(), comm.Launch{Stream: s.x, Tasks: []comm.Task{{Send: comm.Buffer{Ptr: s.p, Size: 8}}}})
}

// pages maps a page and, after it, an alias of the scene's segment, in a reservation that has room for one more.
func (s *scene) pages() (page, alias device.Ptr) {
	page, err := s.aliaser().Reserve(3 * size)
	require.NoError(s, err)
	alias = page.Add(size)
	require.NoError(s, errors.Join(s.aliaser().MapAt(page, size), s.aliaser().Alias(alias, s.p)))
	return page, alias
}

func (s *scene) aliaser() device.Aliaser { return s.Outer().(device.Aliaser) }

// rule is something that is done in a scene, and what the monitor makes of it.
type rule struct {
	runRound func(*scene)
	want     string // in the first finding; none if empty
}

func checkRules(t *testing.T, rules map[string]rule) {
	for name, c := range rules {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			if c.runRound(s); c.want == "" {
				assert.Empty(t, s.findings)
			} else if assert.NotEmpty(t, s.findings) {
				assert.Contains(t, s.findings[0], c.want)
			}
		})
	}
}

func TestRules(t *testing.T) {
	checkRules(t, map[string]rule{
		"one stream":            {func(s *scene) { s.fill(s.x); s.fill(s.x) }, ""},
		"two streams":           {func(s *scene) { s.fill(s.x); s.fill(s.y) }, "reused early"},
		"side by side":          {func(s *scene) { s.fill(s.x); _ = s.y.Fill(s.p+8, 1, 8) }, ""},
		"two reads":             {func(s *scene) { _ = s.x.Copy(s.p+8, s.p, 8); _ = s.y.Copy(s.p+16, s.p, 8) }, ""},
		"a write after a read":  {func(s *scene) { _ = s.x.Copy(s.p+8, s.p, 8); s.fill(s.y) }, "after a read"},
		"after a wait":          {func(s *scene) { s.fill(s.x); _ = s.y.Wait(s.mark(s.x)); s.fill(s.y) }, ""},
		"after an event":        {func(s *scene) { s.fill(s.x); _, _ = s.mark(s.x).Done(); s.fill(s.y) }, ""},
		"an event nobody asked": {func(s *scene) { s.fill(s.x); s.mark(s.x); s.fill(s.y) }, "reused early"},
		"an earlier event":      {func(s *scene) { e := s.mark(s.x); s.fill(s.x); _, _ = e.Done(); s.fill(s.y) }, "reused early"},
		"a stream that lags": {func(s *scene) {
			_ = s.x.(*monitor.Stream).Lag(time.Hour)
			s.fill(s.x)
			_, _ = s.mark(s.x).Done()
			s.fill(s.y)
		}, "reused early"},
		"a graph": {func(s *scene) {
			_ = s.x.(device.Capturer).BeginCapture()
			s.fill(s.x)
			g, _ := s.x.(device.Capturer).EndCapture()
			_ = g.Launch(s.y)
			s.fill(s.x)
		}, "after a write of 8 B at 0x10000000000 on stream 2"},
		"a record in a capture": {func(s *scene) { _ = s.x.(device.Capturer).BeginCapture(); s.mark(s.x) }, "being captured"},
		"the CPU": {func(s *scene) {
			p, _ := s.MapHost(size)
			_ = s.x.Copy(s.p, p, 8)
			_, _ = s.HostBytes(p, 8)
		}, "by the CPU is not ordered"},
		"an unmap under work":  {func(s *scene) { s.fill(s.x); _ = s.Unmap(s.p); assert.True(s, s.inner.Mapped(s.p, 1)) }, "is unmapped before"},
		"an unmap after work":  {func(s *scene) { s.fill(s.x); _ = s.x.Synchronize(s.Context()); _ = s.Unmap(s.p) }, ""},
		"two unmaps":           {func(s *scene) { _ = s.Unmap(s.p); _ = s.Unmap(s.p) }, "no mapping starts there"},
		"work while evicted":   {func(s *scene) { _ = s.Outer().(device.Pager).Evict(s.p); s.fill(s.x) }, "not inside one segment"},
		"over the limit":       {func(s *scene) { _, _ = s.Map(2 * size) }, "the limit is 4 MiB"},
		"registered twice":     {func(s *scene) { s.register(); s.register() }, "twice"},
		"another device's":     {func(s *scene) { s.seg.Addr += 1 << 30; s.register() }, "not one mapping"},
		"not registered":       {func(s *scene) { _ = s.launch(s.engine) }, "rule 1"},
		"evicted, registered":  {func(s *scene) { s.register(); _ = s.Outer().(device.Pager).Evict(s.p) }, "rule 2"},
		"ended, registered":    {func(s *scene) { s.register(); _ = s.engine.Abort() }, "has ended with"},
		"called after its end": {func(s *scene) { _ = s.engine.Abort(); s.register() }, "after it has ended"},
		"deregistered twice":   {func(s *scene) { h := s.register(); _ = s.engine.Deregister(h); _ = s.engine.Deregister(h) }, "does not hold"},
		"two calls at once":    {func(s *scene) { s.fake.inCall = func() { _ = s.engine.Deregister(1) }; s.register() }, "in progress"},
		"used after a failure": {func(s *scene) { s.fake.registerErr = assert.AnError; s.register(); _ = s.launch(s.engine) }, "rule 5"},
		"no revoke":            {func(s *scene) { h := s.register(); _ = s.launch(s.engine); _ = s.engine.Deregister(h) }, "nor been revoked"},
		"a whole abort": {func(s *scene) {
			h := s.register()
			assert.NoError(s, errors.Join(s.launch(s.engine), s.engine.Revoke(), s.engine.Deregister(h), s.engine.Abort()))
		}, ""},
	})
}

func TestRulesOfPages(t *testing.T) {
	paged := func(runRound func(s *scene, page, alias device.Ptr)) func(*scene) {
		return func(s *scene) {
			page, alias := s.pages()
			runRound(s, page, alias)
		}
	}
	const twoMappings = "a page is in use through two mappings"
	checkRules(t, map[string]rule{
		"one stream":   {paged(func(s *scene, _, alias device.Ptr) { s.fill(s.x); _ = s.x.Fill(alias, 1, 8) }), ""},
		"two streams":  {paged(func(s *scene, _, alias device.Ptr) { s.fill(s.x); _ = s.y.Fill(alias+64, 1, 8) }), twoMappings},
		"a span's end": {paged(func(s *scene, page, _ device.Ptr) { s.fill(s.x); _ = s.y.Fill(page, 1, size+1) }), twoMappings},
		"after a wait": {paged(func(s *scene, _, alias device.Ptr) {
			s.fill(s.x)
			_ = s.y.Wait(s.mark(s.x))
			_ = s.y.Fill(alias, 1, 8)
		}), ""},
		"a span reused early": {paged(func(s *scene, page, alias device.Ptr) {
			_ = s.x.Fill(page, 1, 2*size)
			_ = s.y.Fill(alias, 1, 8)
		}), "reused early"},
		"work past the pages":          {paged(func(s *scene, page, _ device.Ptr) { _ = s.x.Fill(page, 1, 2*size+1) }), "not inside one segment"},
		"an unmap under a span":        {paged(func(s *scene, page, alias device.Ptr) { _ = s.x.Fill(page, 1, 2*size); _ = s.Unmap(alias) }), "is unmapped before"},
		"an unmap of the idle mapping": {paged(func(s *scene, _, alias device.Ptr) { s.fill(s.x); _ = s.Unmap(alias) }), ""},
		"an unmap under a registration": {paged(func(s *scene, _, alias device.Ptr) {
			s.seg.Addr = alias
			s.register()
			_ = s.Unmap(alias)
		}), "rule 2"},
		"a collective on a span": {paged(func(s *scene, page, alias device.Ptr) {
			for _, s.seg.Addr = range []device.Ptr{page, alias} {
				s.register()
			}
			s.p = alias - 4
			_ = s.launch(s.engine)
		}), "spans several registrations"},
		"memory that an alias keeps":  {paged(func(s *scene, _, _ device.Ptr) { _ = s.Unmap(s.p); _, _ = s.Map(size) }), "the limit is 4 MiB"},
		"memory with no mapping left": {paged(func(s *scene, _, alias device.Ptr) { _ = s.Unmap(s.p); _ = s.Unmap(alias); _, _ = s.Map(size) }), ""},
		"a restore of shared memory": {paged(func(s *scene, _, alias device.Ptr) {
			_ = s.Outer().(device.Pager).Evict(alias)
			_ = s.Outer().(device.Pager).Restore(alias)
		}), "had another mapping"},
		"a page over a page":      {paged(func(s *scene, page, _ device.Ptr) { _ = s.aliaser().MapAt(page, size) }), "not vacant"},
		"an alias past the end":   {paged(func(s *scene, page, _ device.Ptr) { _ = s.aliaser().Alias(page.Add(3*size), page) }), "not vacant"},
		"an alias of nothing":     {paged(func(s *scene, page, _ device.Ptr) { _ = s.aliaser().Alias(page.Add(2*size), 8) }), "no mapping with memory"},
		"unreserved under a page": {paged(func(s *scene, page, _ device.Ptr) { _ = s.aliaser().Unreserve(page) }), "not an empty reservation"},
		"a reservation left":      {paged(func(s *scene, _, _ device.Ptr) { s.ReportReserved("now") }), "still reserved now"},
		"all given back": {paged(func(s *scene, page, alias device.Ptr) {
			assert.NoError(s, errors.Join(s.Unmap(page), s.Unmap(alias), s.aliaser().Unreserve(page)))
			s.ReportReserved("now")
		}), ""},
	})
}

func TestAFailedCallDoesNothing(t *testing.T) {
	s := newScene(t)
	s.Faults.On.Store(true)
	var failures int
	for range 500 {
		p, err := s.Map(size)
		for held := err == nil; held; held = err != nil {
			err = s.Unmap(p)
		}
		if err != nil {
			assert.ErrorIs(t, err, monitor.ErrInjected)
			failures++
		}
	}
	assert.InDelta(t, 10, failures, 9)
	assert.Equal(t, size, s.Backed())
	assert.Equal(t, size, s.inner.Usage().Bytes)
	assert.Empty(t, s.findings)
}

func TestNothingComesBetweenLaunchesThatAreTogether(t *testing.T) {
	s := newScene(t)
	var launches atomic.Int64
	var wg sync.WaitGroup
	second := s.NewEngine("d", s.fake)
	s.register()
	_, err := second.Register(s.seg)
	require.NoError(t, err)
	s.fake.inCall = func() {
		wg.Go(func() {
			assert.NoError(t, s.y.Fill(s.p+64, 1, 8))
			assert.EqualValues(t, 2, launches.Load())
		})
		time.Sleep(10 * time.Millisecond)
		launches.Add(1)
	}
	s.Together(2, func() {
		wg.Go(func() { assert.NoError(t, s.launch(s.engine)) })
		time.Sleep(20 * time.Millisecond)
		assert.Zero(t, launches.Load())
		assert.NoError(t, s.launch(second))
		wg.Wait()
	})
	s.Together(2, func() { // the other never comes
		wg.Go(func() { assert.ErrorIs(t, s.launch(s.engine), comm.ErrAborted) })
		assert.NoError(t, s.engine.Revoke())
		wg.Wait()
	})
	assert.Empty(t, s.findings)
}
