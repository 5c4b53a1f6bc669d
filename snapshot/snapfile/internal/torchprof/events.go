package torchprof

import (
	"bytes"
	"fmt"
	"math"
	"strconv"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/trace"
)

// The names of the events about memory.
const (
	memoryName  = "[memory]"
	failureName = "[OutOfMemory]"
)

// call is an allocation, a free or a failure.
type call struct {
	nanos     int64
	addr      device.Ptr
	bytes     device.Size // negative for a free
	allocated device.Size // the allocator's totals after the call
	reserved  device.Size
	stack     *trace.Stack
	thread    *thread
	failed    bool
	hasTotals bool
}

func (c *call) size() device.Size { return max(c.bytes, -c.bytes) }

func (c *call) allocatedBefore() device.Size {
	if c.failed {
		return c.allocated
	}
	return c.allocated - c.bytes
}

func (c *call) event() trace.Event {
	return trace.Event{Addr: c.addr, Size: c.size(), UnixMicro: c.nanos / 1000, Stack: c.stack}
}

// event is the fields of one entry of traceEvents that matter here, as the file spells them.
// One that the entry lacks is empty. Their memory is reused for the next entry.
type event struct {
	name, category, pid, tid, start, duration []byte

	// These are among its args.
	callFrom, deviceType, deviceID, addr, bytes, allocated, reserved []byte
}

func (e *event) read(c *pyjson.Cursor) {
	for _, field := range [...]*[]byte{
		&e.name, &e.category, &e.pid, &e.tid, &e.start, &e.duration,
		&e.callFrom, &e.deviceType, &e.deviceID, &e.addr, &e.bytes, &e.allocated, &e.reserved,
	} {
		*field = (*field)[:0]
	}
	for name := range c.Members() {
		if string(name) != "args" || !e.mayNeedArgs() {
			readField(c, e.field(name))
			continue
		}
		for name := range c.Members() {
			readField(c, e.arg(name))
		}
	}
}

func readField(c *pyjson.Cursor, field *[]byte) {
	if field == nil {
		c.Skip()
		return
	}
	*field = append((*field)[:0], c.Scalar()...)
}

// mayNeedArgs is false once the fields so far show that the args can be skipped whole, which is quicker.
func (e *event) mayNeedArgs() bool {
	switch string(e.category) {
	case "", "cpu_instant_event", "python_function":
		return true
	default:
		return len(e.name) == 0 || e.isCall()
	}
}

func (e *event) field(name []byte) *[]byte {
	switch string(name) {
	case "name":
		return &e.name
	case "cat":
		return &e.category
	case "pid":
		return &e.pid
	case "tid":
		return &e.tid
	case "ts":
		return &e.start
	case "dur":
		return &e.duration
	default:
		return nil
	}
}

func (e *event) arg(name []byte) *[]byte {
	switch string(name) {
	case "CallFrom":
		return &e.callFrom
	case "Device Type":
		return &e.deviceType
	case "Device Id":
		return &e.deviceID
	case "Addr":
		return &e.addr
	case "Bytes":
		return &e.bytes
	case "Total Allocated":
		return &e.allocated
	case "Total Reserved":
		return &e.reserved
	default:
		return nil
	}
}

func (e *event) isCall() bool { return string(e.name) == memoryName || string(e.name) == failureName }

// isAnnotation knows the steps by their name too, since PyTorch 1 filed them among the operators.
func (e *event) isAnnotation() bool {
	return string(e.category) == "user_annotation" || e.isFrame() && bytes.HasPrefix(e.name, []byte("ProfilerStep#"))
}

func (e *event) isFrame() bool {
	switch string(e.category) {
	case "python_function", "cpu_op", "Operator":
		return true
	default:
		return false
	}
}

// deviceID is a device as PyTorch numbers it.
type deviceID struct{ kind, ordinal int64 }

// The kinds of device that have a name here.
const (
	kindCPU  = 0
	kindCUDA = 1
)

// call returns what an event about memory says.
func (e *event) call() (c call, on deviceID, err error) {
	number := func(name string, text []byte) int64 {
		n, ok := parseInteger(text)
		if !ok && err == nil {
			err = badField(name, text)
		}
		return n
	}
	on.kind = number("Device Type", e.deviceType)
	on.ordinal = max(number("Device Id", e.deviceID), 0) // A device of which there is only one may have -1.
	c.bytes = device.Size(number("Bytes", e.bytes))
	c.failed = string(e.name) == failureName
	if len(e.addr) > 0 {
		c.addr = device.Ptr(number("Addr", e.addr))
	}
	if len(e.allocated) > 0 {
		c.hasTotals = true
		c.allocated = device.Size(number("Total Allocated", e.allocated))
	}
	if len(e.reserved) > 0 {
		c.reserved = device.Size(number("Total Reserved", e.reserved))
	}
	nanos, ok := parseNanos(e.start)
	if !ok {
		return call{}, on, badField("ts", e.start)
	}
	c.nanos = nanos
	return c, on, err
}

func badField(name string, text []byte) error {
	if len(text) == 0 {
		return fmt.Errorf("it has no %q", name)
	}
	return fmt.Errorf("its %q is %+.40q, which is not a number that it can be", name, text)
}

// parseInteger also takes 64 bits unsigned, as an address may be, and a whole float, as pandas writes one.
func parseInteger(text []byte) (int64, bool) {
	text = bytes.TrimSuffix(text, []byte(".0"))
	if n, err := strconv.ParseInt(string(text), 10, 64); err == nil {
		return n, true
	}
	n, err := strconv.ParseUint(string(text), 10, 64)
	return int64(n), err == nil
}

// maxMicros keeps a base time, a start and a duration from overflowing when they are added up as nanoseconds.
const maxMicros = math.MaxInt64 / 3000

// parseNanos reads microseconds. It avoids floats where it can, since they would round a time since 1970 to a quarter of one.
func parseNanos(text []byte) (int64, bool) {
	whole, fraction, _ := bytes.Cut(text, []byte("."))
	thousandths := [3]byte{'0', '0', '0'}
	copy(thousandths[:], fraction)
	micros, badMicros := strconv.ParseUint(string(whole), 10, 64)
	nanos, badNanos := strconv.ParseUint(string(thousandths[:]), 10, 64)
	if badMicros == nil && badNanos == nil && len(fraction) <= len(thousandths) {
		return int64(1000*micros + nanos), micros <= maxMicros
	}
	f, err := strconv.ParseFloat(string(text), 64)
	wholeMicros, part := math.Modf(f)
	return 1000*int64(wholeMicros) + int64(math.Round(1000*part)), err == nil && math.Abs(f) <= maxMicros
}
