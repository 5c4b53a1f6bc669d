package alloc

// Mark is a point in a stream's work. It needs no closing.
type Mark struct {
	timeline *timeline
	epoch    epoch
}

// Mark returns the point behind all work enqueued on s so far. One that is
// taken during a capture is not done before the capture ends.
func (s *Stream) Mark() Mark {
	if s == nil || s.raw == nil {
		return Mark{}
	}
	t := &s.timeline
	m := Mark{t, t.now()}
	// Always an event of its own: one that it shared would also wait for later work.
	t.recording.Lock()
	_ = t.poll(t.recordAndUnlock(m.epoch)) // Done tries again, and reports it
	return m
}

// Done reports, without waiting, whether the work before m is over. If the
// stream has crashed, it is, and the error matches [github.com/segalloc/segalloc/device.ErrFault].
func (m Mark) Done() (bool, error) {
	if m.timeline == nil {
		return false, errNoStream
	}
	if err := m.timeline.advance(m.epoch); err != nil || !m.timeline.passed(m.epoch) {
		return false, unlessMuted(err)
	}
	if fault := m.timeline.fault.Load(); fault != nil {
		return true, *fault
	}
	return true, nil
}
