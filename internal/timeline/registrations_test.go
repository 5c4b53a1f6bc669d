package timeline_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func TestAMomentHasTheHoldersOfItsEventWhereThoseAreKnown(t *testing.T) {
	for completeFrom, want := range map[uint64][][]string{
		0:  {{"final"}, {"final"}, {"final"}, {"final"}, {"final"}},
		10: {{"a"}, {"a"}, {"a", "b"}, nil, {"final"}},
		12: {{"final"}, {"final"}, {"a", "b"}, nil, {"final"}},
	} {
		line := timeline.New(&snapshot.Snapshot{
			Segments: []snapshot.Segment{{Addr: 4096, Size: 512, Registered: []string{"final"}}},
			Traces: []snapshot.Trace{{
				Events:            []trace.Event{{Seq: 10}, {Seq: 12}, {Seq: 13}},
				RegistrationsFrom: completeFrom,
				Registrations: []snapshot.Registration{
					{Holder: "a", Addr: 4096, Size: 512, From: 3, Until: 13},
					{Holder: "neighbour", Addr: 4608, Size: 512, From: 3},
					{Holder: "b", Addr: 4096, Size: 512, From: 11, Until: 13},
					{Holder: "between events", Addr: 4096, Size: 512, From: 13, Until: 13},
					{Holder: "final", Addr: 4096, Size: 512, From: 14},
				},
			}},
		}, 0)
		for m, holders := range want {
			assert.Equal(t, holders, line.At(timeline.Moment(m))[0].Registered, "moment %d, complete from %d", m, completeFrom)
		}
	}
}
