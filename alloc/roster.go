package alloc

// roster is a set of segments, in no particular order, that adds and removes one in
// constant time. A segment is on one roster at most.
type roster []*segment

func (r *roster) add(seg *segment) {
	*r = append(*r, seg)
	seg.slot = len(*r)
}

// remove does nothing if seg is on no roster.
func (r *roster) remove(seg *segment) {
	if seg.slot == 0 {
		return
	}
	list, last := *r, len(*r)-1
	moved := list[last]
	list[seg.slot-1], moved.slot = moved, seg.slot
	list[last], seg.slot = nil, 0
	*r = list[:last]
}
