package commtest

import (
	"errors"
	"math"
	"math/bits"
	"slices"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/element"
)

// problem is a reduction whose partial results are exact in every type, in any order.
// Two ranks have a say in each element, and the others hold what changes nothing.
type problem struct {
	dataType  comm.DataType
	reduction comm.Reduction
	ranks     int
}

func (p problem) period() int { return 6 * p.ranks }

func (p problem) scale(rank int) float64 { return float64(1 + rank%2) }

func (p problem) value(rank, i int) float64 {
	t, r, round := p.dataType, p.reduction, i%p.period()/p.ranks
	unsigned := t == comm.Uint8 || t == comm.Uint32 || t == comm.Uint64
	var x float64
	switch first, second := rank == i%p.ranks, rank == (i+1)%p.ranks; {
	case t == comm.Bool && (first || second):
		return float64(round >> (rank % 2) & 1)
	case t == comm.Bool && (r == comm.Min || r == comm.Product), !first && !second && r == comm.Product:
		return 1
	case first:
		x = float64(1 + round%2)
	case second && unsigned && round < 3 && (r == comm.Max || r == comm.Min):
		x = math.Ldexp(0.75, 8*int(t.Size())) // negative, if taken as signed
	case second && !unsigned && round < 3:
		x = -2
	case second:
		x = 2
	}
	if r == comm.Average && !t.IsFloat() {
		return 19 * x // so that there is something to divide
	}
	return x
}

func (p problem) result(i int) float64 {
	values := make([]float64, p.ranks)
	sum, scaled, product := 0.0, 0.0, 1.0
	for rank := range values {
		x := p.value(rank, i)
		values[rank], sum, scaled, product = x, sum+x, scaled+x*p.scale(rank), product*x
	}
	if p.dataType == comm.Bool {
		sum = min(sum, 1)
	}
	average := sum / float64(p.ranks)
	if !p.dataType.IsFloat() {
		average = math.Trunc(average)
	}
	return [...]float64{
		comm.Sum: sum, comm.Product: product, comm.Max: slices.Max(values), comm.Min: slices.Min(values),
		comm.Average: average, comm.ScaledSum: scaled,
	}[p.reduction]
}

func (p problem) input(rank, count int) []byte {
	var data []byte
	for i := range p.period() {
		data = element.Append(data, p.dataType, p.value(rank, i))
	}
	return slices.Repeat(data, count/p.period()+1)[:count*int(p.dataType.Size())]
}

// tolerance is for an average whose divisor is not a power of two.
func (p problem) tolerance() float64 {
	if p.reduction != comm.Average || !p.dataType.IsFloat() || bits.OnesCount(uint(p.ranks)) == 1 {
		return 0
	}
	return [...]float64{1: 0.3, 2: 0.02, 4: 1e-6, 8: 1e-14}[p.dataType.Size()]
}

// check compares a block with the results from the first-th on.
func (p problem) check(f fixture, kind comm.Kind, b alloc.Block, first int) {
	want := make([]float64, p.period())
	for i := range want {
		want[i] = p.result(first + i)
	}
	data, tolerance := f.read(b), p.tolerance()
	for i := range len(data) / int(p.dataType.Size()) {
		if got := element.At(data, p.dataType, i); !(math.Abs(got-want[i%len(want)]) <= tolerance) {
			assert.Failf(f, "wrong result", "%v, %v of %v: element %d is %v, not %v", kind, p.reduction, p.dataType, i, got, want[i%len(want)])
			return
		}
	}
}

// solve runs the three collectives that reduce, on count elements a rank.
func (p problem) solve(f fixture, count, root int, inPlace bool) {
	share := count * int(p.dataType.Size())
	for _, kind := range []comm.Kind{comm.AllReduce, comm.ReduceScatter, comm.Reduce} {
		op := comm.Op{Kind: kind, Type: p.dataType, Reduction: p.reduction, Scale: p.scale(f.rank), Peer: root}
		op.Send = f.holding(p.input(f.rank, count*f.size))
		first := 0
		switch {
		case kind == comm.ReduceScatter:
			op.Recv, first = f.part(op.Send, share, inPlace), f.rank*count
		case inPlace:
			op.Recv = op.Send
		default:
			op.Recv = f.block(share * f.size)
		}
		w, err := f.reduce(op)
		if errors.Is(err, errors.ErrUnsupported) {
			f.Log(err)
			return
		}
		if f.finish(w, err); kind != comm.Reduce || f.rank == root {
			p.check(f, kind, op.Recv, first)
		}
		if !inPlace {
			f.expect(op.Send, p.input(f.rank, count*f.size), "what was sent is unchanged")
		}
	}
}

// reduce uses the method for op, if there is one.
func (f fixture) reduce(op comm.Op) (*comm.Work, error) {
	switch {
	case op.Reduction == comm.ScaledSum:
		return f.c.Batch(f.ctx, f.s, op)
	case op.Kind == comm.AllReduce:
		return f.c.AllReduce(f.ctx, op.Send, op.Recv, op.Type, op.Reduction, f.s)
	case op.Kind == comm.ReduceScatter:
		return f.c.ReduceScatter(f.ctx, op.Send, op.Recv, op.Type, op.Reduction, f.s)
	}
	return f.c.Reduce(f.ctx, op.Send, op.Recv, op.Type, op.Reduction, op.Peer, f.s)
}

func everyReduction(f fixture) {
	for i, t := range []comm.DataType{
		comm.Int8, comm.Uint8, comm.Int32, comm.Uint32, comm.Int64, comm.Uint64, comm.Float16,
		comm.Float32, comm.Float64, comm.BFloat16, comm.Float8E4M3, comm.Float8E5M2, comm.Bool,
	} {
		for r := range comm.ScaledSum + 1 {
			if p := (problem{t, r, f.size}); t != comm.Bool || r < comm.Average {
				p.solve(f, p.period()+1, (i+int(r))%f.size, i%2 == int(r)%2)
			}
		}
	}
}

func largeReductions(f fixture) {
	for i, inPlace := range []bool{false, true} {
		problem{comm.Float32, comm.Sum, f.size}.solve(f, 0, 0, inPlace)
		problem{comm.Int64, comm.Max, f.size}.solve(f, f.large()/8+1, i%f.size, inPlace)
	}
}
