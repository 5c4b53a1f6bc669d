package alloc

import "fmt"

// checkIdle returns an error if a listing could miss an idle segment of h's, or tell what is no longer so.
func (h *heap) checkIdle() error {
	x := &h.idle
	var stirred, filed int
	for _, seg := range h.segments {
		var item spare
		var isFiled bool
		if x.spares != nil {
			if item, isFiled = x.spares.byAge.Get(spare{seg: seg}); isFiled && x.spares.byUse.Has(item) {
				filed++
			}
		}
		switch {
		case seg.slot != 0 && x.stirred[seg.slot-1] == seg:
			stirred++
		case seg.slot != 0 || seg.spoilage > 0 || isFiled != seg.idle():
			return fmt.Errorf("%v has changed unnoticed", seg.Segment)
		case isFiled && item != spare{seg, seg.idleSince, seg.shared}:
			return fmt.Errorf("%v is not as it was filed", seg.Segment)
		}
	}
	if stirred != len(x.stirred) || x.spares != nil && (filed != x.spares.byAge.Len() || filed != x.spares.byUse.Len()) {
		return fmt.Errorf("the idle index of stream %#x has segments of another", h.stream.id)
	}
	return nil
}
