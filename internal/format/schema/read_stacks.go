package schema

import (
	"encoding/binary"
	"unsafe"

	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// stackSet makes each stack once. It knows a list or a frame that it has met by
// its contents in the document, which is quick, and otherwise by what it says.
type stackSet struct {
	byList   map[tree.Value]*trace.Stack // The stack is nil for a list of anything but frames.
	byFrames map[string]*trace.Stack     // The key is the numbers of the stack's frames.
	frameOf  map[tree.Value]uint32
	numberOf map[trace.Frame]uint32
	frames   []trace.Frame
	numbers  []byte
}

func newStackSet() stackSet {
	return stackSet{
		byList: map[tree.Value]*trace.Stack{}, byFrames: map[string]*trace.Stack{},
		frameOf: map[tree.Value]uint32{}, numberOf: map[trace.Frame]uint32{},
	}
}

const frameSize = int(unsafe.Sizeof(trace.Frame{}))

func (r *record) stack(p presence) *trace.Stack {
	v := r.peek(keyFrames)
	stack := r.walker.stack(v)
	r.take(keyFrames, p, stack != nil || v.Kind() == tree.List && r.doc.IsEmpty(v), stack == nil, "a list of frames")
	return stack
}

// stack returns nil for anything but a list of frames.
func (w *walker) stack(v tree.Value) *trace.Stack {
	if v = w.doc.Contents(v); v.Kind() != tree.List || w.doc.IsEmpty(v) {
		return nil
	}
	stack, met := w.stacks.byList[v]
	if !met && !w.frozen && w.spend(entryCost) {
		stack = w.newStack(v)
		w.stacks.byList[v] = stack
	}
	return stack
}

func (w *walker) newStack(list tree.Value) *trace.Stack {
	s := &w.stacks
	depth := w.doc.Len(list)
	if 4*depth > cap(s.numbers) && !w.spend(16*depth) {
		return nil
	}
	s.numbers = s.numbers[:0]
	for _, v := range w.doc.Items(list) {
		if v.Kind() != tree.Dict || w.err != nil {
			return nil
		}
		s.numbers = binary.LittleEndian.AppendUint32(s.numbers, w.frame(v))
	}
	if stack := s.byFrames[string(s.numbers)]; stack != nil || !w.spend(2*entryCost+depth*(frameSize+12)) {
		return stack
	}
	frames := make([]trace.Frame, depth)
	for i := range frames {
		frames[i] = s.frames[binary.LittleEndian.Uint32(s.numbers[4*i:])]
	}
	stack := trace.NewStack(frames...)
	s.byFrames[string(s.numbers)] = stack
	return stack
}

// frame returns the number of the frame that v describes.
func (w *walker) frame(v tree.Value) uint32 {
	s := &w.stacks
	v = w.doc.Contents(v)
	if n, met := s.frameOf[v]; met {
		return n
	}
	r := w.record("a frame", v)
	f := trace.Frame{Function: r.text(keyName, usual), File: r.text(keyFilename, usual), Line: int(r.int(keyLine, usual))}
	f.Extra = r.extra()
	w.spend(entryCost)
	w.work((len(f.Function) + len(f.File) + len(f.Extra)) / hashedPerWork)
	n, met := s.numberOf[f]
	if !met {
		w.spend(6 * frameSize)
		n = uint32(len(s.frames))
		s.frames, s.numberOf[f] = append(s.frames, f), n
	}
	s.frameOf[v] = n
	return n
}
