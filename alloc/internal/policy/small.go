package policy

// SmallSegments chooses the one idle small segment that a heap may keep whatever the budget says.
//
// Streams that take turns with small blocks would otherwise pass one segment around, with a wait for the device each
// time. A heap keeps a segment only once it has lost its last and has come back for another, so a stream that
// is used once keeps none. The zero SmallSegments is for a heap that has never had one.
type SmallSegments struct {
	count   int
	lostAll bool
	kept    uint64 // This is the segment's ID, or 0.
}

// Add records that the heap has got a small segment.
func (s *SmallSegments) Add(id uint64) {
	if s.count == 0 && s.lostAll {
		s.kept = id
	}
	s.count++
}

// Remove records that the heap has lost a small segment.
func (s *SmallSegments) Remove(id uint64) {
	s.count--
	s.lostAll = s.count == 0
	if s.kept == id {
		s.kept = 0
	}
}

// Kept returns the ID of the segment to keep, or 0.
func (s *SmallSegments) Kept() uint64 { return s.kept }

// Forget is for a heap whose stream has closed. The next stream starts afresh.
func (s *SmallSegments) Forget() { *s = SmallSegments{count: s.count} }
