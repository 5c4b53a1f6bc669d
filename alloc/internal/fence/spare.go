package fence

// mostSpareUses bounds the lists that are kept for recycling. It is the number of blocks
// of 2 KiB in a small segment, which are about the most that one miss completes.
const mostSpareUses = 1024

// SpareUses recycles one heap's lists of uses, so that a free across streams makes no garbage. The heap's lock guards it.
type SpareUses struct{ lists []*Uses }

// Get returns an empty list.
func (s *SpareUses) Get() *Uses {
	last := len(s.lists) - 1
	if last < 0 {
		return new(Uses)
	}
	u := s.lists[last]
	s.lists = s.lists[:last]
	return u
}

// Put takes a list that its block no longer needs.
func (s *SpareUses) Put(u *Uses) {
	if len(s.lists) < mostSpareUses {
		u.Reset()
		s.lists = append(s.lists, u)
	}
}
