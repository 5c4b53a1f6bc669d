package alloc_test

import (
	"context"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/trace"
)

// callWithZeros calls the named methods, or all, with zero arguments but for a context.
func callWithZeros(t *testing.T, receiver any, names ...string) {
	for method, f := range reflect.ValueOf(receiver).Methods() {
		if names != nil && !slices.Contains(names, method.Name) {
			continue
		}
		var args []reflect.Value
		for in := range f.Type().Ins() {
			if args = append(args, reflect.Zero(in)); in == reflect.TypeFor[context.Context]() {
				args[len(args)-1] = reflect.ValueOf(t.Context())
			}
		}
		if f.Type().IsVariadic() {
			args = args[:len(args)-1]
		}
		assert.NotPanics(t, func() { f.Call(args) }, "%T.%s", receiver, method.Name)
	}
}

func TestNilZeroAndClosedReceiversDoNotPanic(t *testing.T) {
	closed := newRig(t, alloc.WithDebug())
	p := closed.namedPool("p")
	require.NoError(t, closed.Close())
	stats := closed.Stats()
	for _, receiver := range []any{
		(*alloc.Pool)(nil), new(alloc.Pool), (*alloc.Scope)(nil), new(alloc.Scope), (*trace.Ring)(nil), new(trace.Ring),
		(*alloc.Pool)(nil).NewScope("x").NewScope("y"), (*alloc.Allocator)(nil).Var(),
		new(alloc.OOMError), new(alloc.CorruptionError), new(alloc.LeakError), new(alloc.BusyError), alloc.Reason(9), alloc.Corruption(9),
		closed.Allocator, p, closed.HostPool(), p.NewScope("x"), closed.Var(),
	} {
		callWithZeros(t, receiver)
	}
	assert.Equal(t, stats, closed.Stats())
	for _, a := range []*alloc.Allocator{nil, {}} {
		callWithZeros(t, a, "Check", "Configure", "DefaultPool", "EmptyCache", "Ineffective", "Labels", "Pools",
			"ResetAccumulatedStats", "ResetPeakStats", "SetLabel", "Snapshot", "Stats")
		assert.ErrorIs(t, errOf(a.NewPool("p")), alloc.ErrInvalid)
		assert.ErrorIs(t, errOf(a.NewScope("x").Alloc(1, nil)), alloc.ErrInvalid)
	}
}

func TestNoMethodOfANilOrZeroAllocatorPanics(t *testing.T) {
	for method := range reflect.TypeFor[*alloc.Allocator]().Methods() {
		if method.Name != "Inspect" && method.Name != "StreamCount" {
			callWithZeros(t, (*alloc.Allocator)(nil), method.Name)
			callWithZeros(t, new(alloc.Allocator), method.Name)
		}
	}
}
