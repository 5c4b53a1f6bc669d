package gorgonia_test

import (
	"errors"
	"fmt"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gorgonia"
	"github.com/segalloc/segalloc/device"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func Example() {
	g := G.NewGraph()
	w := G.NewVector(g, tensor.Float64, G.WithShape(2), G.WithInit(G.Zeroes()))
	target := G.NewConstant(tensor.New(tensor.WithBacking([]float64{3, -1})))
	_, err := G.Grad(G.Must(G.Sum(G.Must(G.Square(G.Must(G.Sub(w, target)))))), w)
	check(err)

	mem, err := segalloc.Open(segalloc.Host, 0)
	check(err)
	engine, err := gorgonia.New(mem.Allocator)
	check(err)
	check(engine.Adopt(w)) // This moves the weight into a block.

	machine, err := engine.NewMachine(g) // It takes the place of G.NewTapeMachine.
	check(err)
	solver, err := engine.NewSolver(G.NewMomentum(G.WithLearnRate(0.1), G.WithMomentum(0.5)))
	check(err)
	for range 50 {
		check(engine.Step(func() error {
			if err := machine.RunAll(); err != nil {
				return err
			}
			return solver.Step([]G.ValueGrad{w})
		}))
	}
	check(engine.Close()) // This copies the weight back to Go's heap.

	fmt.Println(mem.Stats().Segment.All.Allocated, "segment")
	check(mem.Close())
	fmt.Printf("%.2f\n", w.Value().Data())
	// Output:
	// 1 segment
	// [3.00 -1.00]
}

func ExampleEngine_Step() {
	mem, err := segalloc.Open(segalloc.Host, 0, alloc.WithLimit(64*device.MiB))
	check(err)
	engine, err := gorgonia.New(mem.Allocator)
	check(err)
	err = engine.Step(func() error {
		t := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(1024, 1024), tensor.WithEngine(engine))
		for {
			t.Clone()
		}
	})
	fmt.Println(errors.Is(err, alloc.ErrOutOfMemory), mem.Stats().Allocation.All.Current)
	check(engine.Close())
	check(mem.Close())
	// Output: true 0
}
