package trace_test

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

func ExampleEvent() {
	fmt.Println(trace.Event{Action: trace.ActionNamed("segment_alloc"), Addr: 0x7f0000000000, Size: 2 * device.MiB})
	// Output: SEGMENT_ALLOC 0x7f0000000000 2 MiB stream 0x0
}
