package analysis_test

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc/snapshot/analysis"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func ExampleExplain() {
	snap, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		panic(err)
	}
	e, err := analysis.Explain(context.Background(), snap, analysis.ExplainOptions{})
	if err != nil {
		panic(err)
	}
	fmt.Println(e.Summary)
	fmt.Println(e.Advice[0].Setting)
	// Output:
	// A request for 900 MiB failed: 1.45 GiB was lost to pinned segments. Other settings would have fitted.
	// PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
}

func ExampleStats() {
	snap, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		panic(err)
	}
	s, err := analysis.Stats(snap, analysis.StatsOptions{})
	if err != nil {
		panic(err)
	}
	fmt.Println(s.Cached, "is cached, but the largest free block is", s.LargestFree)
	// Output: 1.45 GiB is cached, but the largest free block is 370 MiB
}

func ExampleTop() {
	snap, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		panic(err)
	}
	r, err := analysis.Top(snap, analysis.TopOptions{At: analysis.AtFailure, By: analysis.ByStack})
	if err != nil {
		panic(err)
	}
	fmt.Print(r)
	// Output:
	// Device 0, at the failure (after 32 events): 120 MiB allocated in 4 blocks, 1.56 GiB reserved
	//
	//   bytes   share  blocks  stack
	// 120 MiB  100.0%       4  <lambda> (train.py:5)
	//                            from keep_small_in_large (train.py:9)
	//                            from <module> (train.py:12)
}

func ExampleDiff() {
	before, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		panic(err)
	}
	after, err := snapfile.ReadFile("../snapfile/testdata/expandable.pickle")
	if err != nil {
		panic(err)
	}
	d, err := analysis.Diff(before, after, analysis.DiffOptions{By: analysis.BySite})
	if err != nil {
		panic(err)
	}
	for _, c := range d.Grew {
		fmt.Println(c.Name, "has", c.Blocks, "more blocks")
	}
	// Output: <lambda> (train.py:5) has 2 more blocks
}

func ExampleSteps() {
	snap, err := snapfile.ReadFile("../../internal/analysis/category/testdata/mlp.pickle.gz")
	if err != nil {
		panic(err)
	}
	table, err := analysis.Steps(snap, analysis.StepsOptions{})
	if err != nil {
		panic(err)
	}
	for _, step := range table.Steps[:2] {
		fmt.Println("step", step.Number, "peaks at", step.Peak)
	}
	// Output:
	// step 1 peaks at 500.24 MiB
	// step 2 peaks at 634.89 MiB
}
