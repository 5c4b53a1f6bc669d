package alloc

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/trace"
)

func TestTimesFallOnlyWhenTheClockIsSetBack(t *testing.T) {
	at := func(times ...int64) (events []trace.Event) {
		for _, unixMicro := range times {
			events = append(events, trace.Event{UnixMicro: unixMicro})
		}
		return events
	}
	events := at(9_000_005, 9_000_004, 9_000_003, 9_000_007, 100, 101)
	alignTimes(events)
	assert.Equal(t, at(9_000_005, 9_000_005, 9_000_005, 9_000_007, 100, 101), events)
}
