package main

// #include "entry.h"
import "C"

import (
	"encoding/binary"
	"runtime"
	"slices"
	"unsafe"

	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/trace"
)

//export goRecordStacks
func goRecordStacks(a C.segalloc_allocator, source *C.segalloc_stack_source) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		switch {
		case source == nil:
			s.Memory.RecordStacks(nil)
		case source.capture == nil || source.resolve == nil || source.release == nil:
			return errNull("a function of the source")
		default:
			functions := session.StackFunctions{uintptr(unsafe.Pointer(source.capture)), uintptr(unsafe.Pointer(source.resolve)), uintptr(unsafe.Pointer(source.release))}
			if err := s.SetStackFunctions(functions); err != nil {
				return err
			}
			s.Memory.RecordStacks(&stackSource{*source})
		}
		return nil
	})
}

// stackSource is the caller's functions, as an alloc.StackSource.
type stackSource struct{ calls C.segalloc_stack_source }

func (s *stackSource) Capture() *trace.Stack {
	handle := C.capture_stack(s.calls)
	if handle == 0 {
		return nil
	}
	stack := trace.NewForeignStack(uintptr(handle))
	runtime.AddCleanup(stack, func(handle C.uintptr_t) { C.release_stack(s.calls, handle) }, handle)
	return stack
}

// stacksPerCall bounds the caller's table. A history can have millions of stacks, of a hundred frames each.
const stacksPerCall = 8192

func (s *stackSource) Resolve(stacks []*trace.Stack) []*trace.Stack {
	runtime.LockOSThread() // The table belongs to the thread that has asked for it.
	defer runtime.UnlockOSThread()
	known := stackSet{numbers: map[trace.Frame]uint32{}, stacks: map[string]*trace.Stack{}}
	resolved := make([]*trace.Stack, 0, len(stacks))
	for some := range slices.Chunk(stacks, stacksPerCall) {
		handles := make([]C.uintptr_t, len(some))
		for i, stack := range some {
			handles[i] = C.uintptr_t(stack.Foreign())
		}
		table := C.resolve_stacks(s.calls, &handles[0], C.size_t(len(handles)))
		resolved = append(resolved, known.read(table, len(some))...)
	}
	runtime.KeepAlive(stacks)
	return resolved
}

// stackSet makes one stack for all that have the same frames.
type stackSet struct {
	frames  []trace.Frame
	numbers map[trace.Frame]uint32  // It has each frame's place in frames.
	stacks  map[string]*trace.Stack // The key is the numbers of a stack's frames.
}

// read returns the stacks of a table. They have no frames if the caller has left it empty.
func (set *stackSet) read(table C.segalloc_frame_table, count int) []*trace.Stack {
	stacks := make([]*trace.Stack, count)
	if table.frames == nil || table.indices == nil || table.ends == nil {
		return stacks
	}
	numbers := make([]uint32, table.frame_count)
	for i, f := range unsafe.Slice(table.frames, table.frame_count) {
		numbers[i] = set.number(trace.Frame{Function: C.GoString(f.function), File: C.GoString(f.file), Line: int(f.line)})
	}
	ends := unsafe.Slice(table.ends, count)
	indices := unsafe.Slice(table.indices, ends[count-1])
	var key []byte
	var start C.size_t
	for i, end := range ends {
		key = key[:0]
		for _, index := range indices[start:end] {
			key = binary.NativeEndian.AppendUint32(key, numbers[index])
		}
		stacks[i] = set.stack(key)
		start = end
	}
	return stacks
}

func (set *stackSet) number(f trace.Frame) uint32 {
	n, found := set.numbers[f]
	if !found {
		n = uint32(len(set.frames))
		set.numbers[f] = n
		set.frames = append(set.frames, f)
	}
	return n
}

func (set *stackSet) stack(key []byte) *trace.Stack {
	stack, found := set.stacks[string(key)]
	if !found {
		var frames []trace.Frame
		for number := range slices.Chunk(key, 4) {
			frames = append(frames, set.frames[binary.NativeEndian.Uint32(number)])
		}
		stack = trace.NewStack(frames...)
		set.stacks[string(key)] = stack
	}
	return stack
}
