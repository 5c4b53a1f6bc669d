package analysis

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// diffSide is one of the two snapshots of a [Diff], at its moment.
type diffSide struct {
	Totals
	name string
	snap *snapshot.Snapshot

	at         When
	devices    []deviceBlocks
	unrecorded device.Size
	chosen     bool // One device was chosen among several.
}

// deviceBlocks is the allocated blocks of one device.
type deviceBlocks struct {
	t      *timeline.Timeline
	blocks []*timeline.Block
}

// measure looks at all devices together, or else at the one that is asked for or chosen.
func (s *diffSide) measure(ordinal *int, together bool, at When) error {
	if err := checkDevice(s.snap, ordinal); err != nil {
		return fmt.Errorf("%s: %w", s.name, err)
	}
	s.at = at
	ordinals := timeline.Devices(s.snap)
	if !together {
		s.chosen = ordinal == nil && len(ordinals) > 1
		ordinals = []int{timeline.Choose(s.snap, ordinal)}
	}
	for _, d := range ordinals {
		t := timeline.New(s.snap, d)
		m, err := at.moment(s.snap, t)
		if err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		s.add(t, m)
	}
	return nil
}

func (s *diffSide) add(t *timeline.Timeline, m timeline.Moment) {
	blocks := blocksIn(t, m, snapshot.Allocated)
	s.devices = append(s.devices, deviceBlocks{t, blocks})
	s.unrecorded += unrecordedBytes(t, m, blocks)
	s.Blocks += len(blocks)
	s.Allocated += t.Allocated[m]
	s.Pending += t.Active[m] - t.Allocated[m]
	s.Reserved += t.Reserved[m]
	for _, segment := range t.At(m) {
		s.Segments += usageOf(&segment).Segments
	}
}

func (s *diffSide) blocks() (all []*timeline.Block) {
	for _, d := range s.devices {
		all = append(all, d.blocks...)
	}
	return all
}

// nameBlocks has g name the groups of the side's blocks, and returns the notes on those names.
func (s *diffSide) nameBlocks(g *grouper) (notes []string) {
	for _, d := range s.devices {
		notes = append(notes, g.nameGroups(NewRecording(s.snap), d.t, d.blocks)...)
	}
	return notes
}

func (s *diffSide) tally(g *grouper) map[groupKey]Amount {
	sums := g.tally(s.blocks())
	unknown := sums[groupKey{}]
	unknown.Bytes += s.unrecorded
	sums[groupKey{}] = unknown
	return sums
}

func (s *diffSide) notes(by Grouping) (notes []string) {
	if s.chosen {
		notes = append(notes, fmt.Sprintf("%s has several devices, and only device %d counts", s.name, s.devices[0].t.Device))
	}
	if s.Blocks == 0 {
		return notes
	}
	if s.at != AtNow {
		for _, note := range s.devices[0].t.Notes {
			notes = append(notes, "in "+s.name+", "+note)
		}
	} else if len(s.snap.Segments) == 0 {
		notes = append(notes, s.name+" has no segments, so its state is the end of its trace")
	}
	if s.Reserved == 0 && !s.snap.Source.HasSegments() {
		notes = append(notes, s.name+" does not say what was reserved, so that counts as 0")
	}
	if by.needsStacks() && !slices.ContainsFunc(s.blocks(), func(b *timeline.Block) bool { return b.Stack != nil }) {
		notes = append(notes, "no block of "+s.name+" has a stack, so none of them matches one that has; "+howToRecord(s.snap, lackStacks))
	}
	return notes
}
