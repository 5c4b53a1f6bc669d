package gorgonia_test

import (
	"errors"
	"math"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gorgonia"
	"github.com/segalloc/segalloc/device"
)

func second[T any](_ T, err error) error { return err }

func TestNewRefuses(t *testing.T) {
	mem, other := open(t, segalloc.Host), open(t, segalloc.Host)
	assert.ErrorIs(t, second(gorgonia.New(open(t, segalloc.Sim).Allocator)), errors.ErrUnsupported)
	assert.ErrorIs(t, second(gorgonia.New(nil)), alloc.ErrInvalid)
	assert.ErrorIs(t, second(gorgonia.New(mem.Allocator, gorgonia.WithPool(nil))), alloc.ErrInvalid)
	assert.ErrorIs(t, second(gorgonia.New(mem.Allocator, gorgonia.WithPool(other.DefaultPool()))), alloc.ErrForeign)
	assert.ErrorIs(t, second(gorgonia.New(mem.Allocator, gorgonia.WithPool(other.HostPool()))), alloc.ErrForeign)
	require.NoError(t, mem.Close())
	assert.ErrorIs(t, second(gorgonia.New(mem.Allocator)), alloc.ErrClosed)
}

func TestAClosedEngineRefusesEveryCall(t *testing.T) {
	e := newEngine(t, open(t, segalloc.Host))
	require.NoError(t, e.Close())
	m, v := classifier(t, 2, 2), vector(tensor.StdEng{}, 2)
	for i, err := range []error{
		second(e.Alloc(8)), second(e.NewTensor(tensor.Int, 1)), second(e.Block(v)), second(e.NewMachine(m.graph)), second(e.NewSolver(adam())),
		e.Free(v, 0), e.Keep(v), e.Adopt(m.weights...), e.Step(func() error { return nil }), e.AverageGradients(t.Context(), nil, nil),
	} {
		assert.ErrorIs(t, err, alloc.ErrClosed, "call %d", i)
	}
}

func TestBadArguments(t *testing.T) {
	mem := open(t, segalloc.Host)
	e, m := newEngine(t, mem), classifier(t, 2, 2)
	tr, weights := newTrainer(t, e, m, adam()), G.NodesToValueGrads(m.weights)
	view, err := m.weights[0].Value().(*tensor.Dense).Slice(G.S(1))
	require.NoError(t, err)
	inStep := func(model []G.ValueGrad) error { return e.Step(func() error { return tr.solver.Step(model) }) }
	was := live(mem)
	for i, err := range []error{
		second(e.Alloc(-1)), second(e.NewTensor(tensor.Dtype{}, 1)), second(e.NewTensor(tensor.Int, -1)), second(e.NewTensor(tensor.Int, math.MaxInt, 4)),
		second(e.Block(nil)), second(e.Block((*tensor.Dense)(nil))), second(e.Block(vector(tensor.StdEng{}, 2))), e.Free(view, 0), e.Memcpy(nil, view),
		e.Adopt(nil), e.Adopt(G.NewVector(G.NewGraph(), tensor.Int, G.WithShape(2))), e.Adopt(G.NodeFromAny(G.NewGraph(), view)),
		second(e.NewMachine(nil)), second(e.NewMachine(G.NewGraph())), second(e.NewSolver(nil)), e.Step(nil),
		tr.vm.RunAll(), tr.solver.Step(weights), inStep(weights), inStep([]G.ValueGrad{nil}),
		e.Step(func() error { return e.AverageGradients(t.Context(), nil, weights) }),
	} {
		assert.ErrorIs(t, err, alloc.ErrInvalid, "call %d", i)
	}
	assert.Equal(t, was, live(mem))
	assert.NoError(t, tr.step(0))
}

func TestPointersStayOutOfBlocks(t *testing.T) {
	mem := open(t, segalloc.Host)
	e, g := newEngine(t, mem), G.NewGraph()
	words := tensor.New(tensor.WithBacking([]string{"a", "b"}), tensor.WithEngine(e))
	node := G.NodeFromAny(g, words)
	for i, err := range []error{
		second(e.NewTensor(tensor.String, 2)), second(e.NewTensor(tensor.UnsafePointer, 2)), e.Adopt(node), second(e.NewMachine(g)),
		e.Step(func() error { return second(G.CloneValue(words)) }),
	} {
		assert.ErrorIs(t, err, errors.ErrUnsupported, "call %d", i)
	}
	assert.Zero(t, live(mem))
	assert.Equal(t, []string{"a", "b"}, words.Data())
}

func TestFreeAndBlock(t *testing.T) {
	mem := open(t, segalloc.Host)
	e := newEngine(t, mem)
	matrix, err := e.NewTensor(tensor.Float32, 3, 4)
	require.NoError(t, err)
	row, err := matrix.Slice(G.S(1))
	require.NoError(t, err)
	block, err := e.Block(row)
	require.NoError(t, err)
	assert.Equal(t, device.Ptr(matrix.Uintptr()+16), block.Ptr())
	assert.Equal(t, device.Size(16), block.Size())
	require.NoError(t, e.Free(matrix, 0))

	stale, err := e.Alloc(16)
	require.NoError(t, err)
	require.NoError(t, e.Free(stale, 16))
	raw, err := e.Alloc(16)
	require.NoError(t, err)
	require.Equal(t, stale.Uintptr(), raw.Uintptr())
	assert.ErrorIs(t, e.Free(stale, 16), alloc.ErrInvalid)
	assert.ErrorIs(t, e.Free(matrix, 0), alloc.ErrInvalid)
	assert.Equal(t, device.Size(16), live(mem))

	out := vector(tensor.StdEng{}, 2)
	require.NoError(t, errors.Join(e.Memcpy(raw, tensor.Ones(tensor.Float64, 2)), e.Memcpy(out, raw)))
	assert.Equal(t, []float64{1, 1}, out.Data())
	e.Memclr(raw)
	require.NoError(t, e.Memcpy(out, raw))
	assert.Equal(t, []float64{0, 0}, out.Data())
}

func TestClosingTheAllocatorFirstIsAnError(t *testing.T) {
	mem := open(t, segalloc.Host)
	e := newEngine(t, mem)
	require.NoError(t, second(e.NewTensor(tensor.Int, 4)))
	require.NoError(t, mem.Close())
	assert.ErrorContains(t, e.Close(), "lost")
}

func TestComparisonsEqualTheStandardEngines(t *testing.T) {
	mem := open(t, segalloc.Host)
	e := newEngine(t, mem)
	on := func(e tensor.Engine, data ...float64) *tensor.Dense {
		return tensor.New(tensor.WithShape(2, 2), tensor.WithBacking(data), tensor.WithEngine(e))
	}
	for i, compare := range []func(a, b any, options ...tensor.FuncOpt) (tensor.Tensor, error){tensor.Lt, tensor.Lte, tensor.Gt, tensor.Gte, tensor.ElEq, tensor.ElNe} {
		for _, options := range [][]tensor.FuncOpt{nil, {tensor.AsSameType()}} {
			results := func(e tensor.Engine) (list []tensor.Tensor) {
				a := on(e, 1, 2, 3, 4)
				for _, pair := range [][2]any{{a, on(e, 2, 2, 2, 5)}, {a, 2.0}, {2.0, a}} {
					result, err := compare(pair[0], pair[1], options...)
					require.NoError(t, err)
					list = append(list, result)
				}
				return list
			}
			want := results(tensor.StdEng{})
			for j, got := range results(e) {
				assert.Equal(t, want[j].Data(), got.Data(), "comparison %d, operands %d", i, j)
				assert.True(t, inBlock(mem, got), "comparison %d, operands %d", i, j)
			}
		}
	}
}

func TestTensorsFromManyGoroutines(t *testing.T) {
	mem := open(t, segalloc.Host)
	e := newEngine(t, mem)
	require.NoError(t, e.Step(func() error {
		var group sync.WaitGroup
		for range 4 {
			group.Go(func() {
				for range 50 {
					vector(e, 8).Clone()
				}
			})
		}
		group.Wait()
		assert.Equal(t, device.Size(4*50*2*64), live(mem))
		return nil
	}))
	assert.Zero(t, live(mem))
}
