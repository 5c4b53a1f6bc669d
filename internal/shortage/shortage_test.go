package shortage

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

// Each request is for 50 bytes, and nothing more can be reserved.
func TestReason(t *testing.T) {
	for _, c := range []struct {
		name     string
		segments []Segment
		outside  device.Size
		want     Reason
	}{
		{"the unused bytes are too few", []Segment{{Size: 100, Allocated: 51}}, 0, Full},
		{"they are just enough", []Segment{{Size: 100, Allocated: 50}}, 0, Fragmented},
		{"they would leave under 2% to spare", []Segment{{Size: 1000, Allocated: 931}}, 0, Full},
		{"they would leave 2%", []Segment{{Size: 1000, Allocated: 930}}, 0, Fragmented},
		{"causes add up, and the largest is named", []Segment{{Size: 100, Allocated: 45, Pending: 30}}, 0, PendingFrees},
		{"only a pending free keeps a segment", []Segment{{Size: 100, Pending: 1}}, 0, PendingFrees},
		{"an idle segment is held up", []Segment{{Size: 60, HeldUp: true}, {Size: 100, Allocated: 50}}, 0, PendingFrees},
		{"another pool keeps a cache", []Segment{{Size: 100, Allocated: 10, Pending: 30, OtherPool: true}}, 0, OtherPools},
		{"another pool waits for frees", []Segment{{Size: 100, Allocated: 10, Pending: 60, OtherPool: true}}, 0, PendingFrees},
		{"only another pool's live blocks explain it", []Segment{{Size: 40, Allocated: 40, OtherPool: true}, {Size: 20, Allocated: 10}}, 0, OtherPools},
		{"such blocks count last", []Segment{{Size: 900, Allocated: 900, OtherPool: true}, {Size: 100, Allocated: 20}}, 0, Fragmented},
		{"such blocks are a small part", []Segment{{Size: 60, Allocated: 60, OtherPool: true}, {Size: 900, Allocated: 900}}, 0, Full},
		{"others have taken a fifth as much", []Segment{{Size: 1000, Allocated: 1000}}, 200, OtherProcesses},
		{"others have taken less", []Segment{{Size: 1000, Allocated: 1000}}, 199, Full},
		{"what others have taken would not do", []Segment{{Size: 100, Allocated: 100}}, 49, Full},
	} {
		var b Blame
		r := Request{Size: 50, Short: 50}
		for _, s := range c.segments {
			b.Add(s)
			r.Limit += s.Size
		}
		b.AddOutside(c.outside)
		assert.Equal(t, c.want, b.Reason(r), c.name)
	}
}

func TestBlameSumsTheBlocksOfAllPools(t *testing.T) {
	var b Blame
	b.Add(Segment{Size: 100, Allocated: 10, Pending: 1})
	b.Add(Segment{Size: 100, Allocated: 20, Pending: 2, OtherPool: true})
	assert.EqualValues(t, 30, b.Allocated)
	assert.EqualValues(t, 3, b.Pending)
}

// Of a capacity of 800 bytes, 300 are taken outside the allocator. A context is assumed to need 100.
func TestHowMuchIsBlamedOnOtherProcesses(t *testing.T) {
	for _, c := range []struct {
		name      string
		processes []device.Process
		known     bool
		want      device.Size
	}{
		{"the processes are unknown", nil, false, 200},
		{"there are none", nil, true, 0},
		{"they say what they use", []device.Process{{Used: 30}, {Used: 40}}, true, 70},
		{"they do not say", []device.Process{{PID: 1}}, true, 200},
		{"they claim more than is taken", []device.Process{{Used: 999}}, true, 300},
	} {
		assert.Equal(t, c.want, TakenByOthers(300, 800, c.processes, c.known), c.name)
	}
}
