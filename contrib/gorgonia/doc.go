// Package gorgonia keeps Gorgonia's tensors in an allocator, with a scope a step.
//
// An [Engine] is a [tensor.Engine] whose arithmetic is Gorgonia's own, on the CPU.
// A [Machine] and a [Solver] are Gorgonia's tape machine and solvers, set up to run inside [Engine.Step].
// The examples import gorgonia.org/gorgonia as G.
//
// # Lifetimes
//
// Package tensor never frees, so each block has one of three lifetimes:
//
//	step     made inside a step, and freed when it ends
//	held     made inside a step, and still referred to by an open Machine's graph or an
//	         open Solver when it ends; freed after the first step at which it is not
//	lasting  made outside a step, adopted or kept; freed by Free or Close
//
// Adam replaces its moments at every step, momentum keeps its first velocities, and the tape
// machine keeps what G.BindDualValues clones. None of them says so, which is why
// the engine finds held blocks by following the pointers of open machines and solvers.
//
// # Which tensors have the engine
//
// A result takes its operand's engine. Weights, gradients, inputs and the values of nodes have this engine only
// during [Machine.RunAll] and the [Solver.Step] of one of Gorgonia's solvers. So what any other code computes
// or clones from them is in Go's heap, as is what G.Read copies.
//
// When a block is freed, the values of nodes and the tensors from [Engine.NewTensor] that are in it lose their data.
// The engine does not know your views, your slices of data, or what you make with [tensor.WithEngine]
// and compute from that. Those point at freed memory after the step, unless [Engine.Keep] has kept their block.
//
// # Out of memory
//
// Package tensor panics when an engine has no memory, and Step turns that into an error. But the
// tape machine runs on a goroutine of its own, where nothing can recover, and a solver that
// stops half way leaves the weights half updated. So those two finish on Go's heap, and
// the step fails afterwards.
//
// # What stays in Go's heap
//
// The headers and shapes of tensors stay there, and so does this data:
//
//   - scalars, constants, the copies of G.Read, and inputs that are made without the engine
//   - the first copy of a sum along an axis, which is then moved to a block
//   - results that Gorgonia makes without asking the engine: dropout, random nodes, concatenation, Max, type
//     conversion, group norm, the gradient of a slice, pooling masks, AdamW's moments, and a transpose's scratch
//
// The tape machine would also put every matrix product, broadcast, softmax and im2col there. So a Machine fills the
// registers first, through unexported fields, and [Engine.NewMachine] refuses a version of Gorgonia that lacks those.
package gorgonia

import (
	// The version that package tensor asks for panics at start-up on Go 1.26. This keeps a newer one in go.mod.
	_ "go4.org/unsafe/assume-no-moving-gc"
)
