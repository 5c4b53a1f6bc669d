package category

import (
	"path"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

// role is what a function is known to do with memory.
type role uint8

const (
	noRole       role = iota
	computing         // It is part of a model or of its loss.
	constructing      // It is the constructor of some class, which may be a module.
	loading           // It makes, moves or loads the weights of a module.
	gathering         // It makes FSDP's shards, or the whole parameters that FSDP gathers from them.
	exchanging        // It makes the buffers of FSDP's all-gather.
	reducing          // It makes the buffers of FSDP's reduce-scatter, of which the result is the gradient.
	bucketing         // It makes DDP's buckets.
	optimizing        // It is part of an optimizer.
	updating          // It is the arithmetic of an optimizer whose state is made elsewhere.
	clearing          // It is zero_grad.
	caching           // It fills a cache of keys and values.
	preparing         // It makes a workspace for cuBLAS.
)

// clues is what a stack says about the block that it allocated or freed.
type clues struct {
	role        role // This is the role of the innermost frame that has one.
	backward    bool // Some frame is part of a backward pass.
	caller      bool // The stack has the call that starts a backward pass, so it is not that of autograd's thread.
	recomputing bool // Activation checkpointing is repeating a forward pass inside the backward pass.
	main        bool // The stack is that of Python's main thread.
}

// kind returns the kind of pass that the stack is part of.
func (c clues) kind() Kind {
	switch {
	case c.backward:
		return Backward
	case c.role == optimizing, c.role == updating:
		return Optimizer
	case c.role == computing, c.role == caching, c.role == preparing:
		return Forward
	}
	return NoPass
}

// clueReader reads each stack of a timeline once.
type clueReader struct {
	known map[*trace.Stack]clues
	// python says for each action whether any of its events has frames of Python.
	python map[trace.Action]bool
	// anyPython says whether any block or event has.
	anyPython bool
}

func newClueReader(t *timeline.Timeline) *clueReader {
	r := &clueReader{known: map[*trace.Stack]clues{}, python: map[trace.Action]bool{}}
	hasPython := func(s *trace.Stack) bool { return slices.ContainsFunc(s.Frames(), site.IsPython) }
	for _, action := range []trace.Action{trace.Alloc, trace.FreeRequested} {
		r.python[action] = slices.ContainsFunc(t.Events, func(e trace.Event) bool { return e.Action == action && hasPython(e.Stack) })
	}
	r.anyPython = r.python[trace.Alloc] || slices.ContainsFunc(t.Blocks, func(b timeline.Block) bool { return hasPython(b.Stack) })
	return r
}

func (r *clueReader) of(s *trace.Stack) clues {
	if s == nil {
		return clues{}
	}
	c, ok := r.known[s]
	if !ok {
		c = read(s)
		r.known[s] = c
	}
	return c
}

// ofEvent also takes the lack of a stack for a clue. Autograd runs the backward pass
// of a GPU on a thread of its own, which is not Python's and so has no Python frames.
func (r *clueReader) ofEvent(e *trace.Event) clues {
	if e.Stack == nil {
		return clues{backward: r.python[e.Action]}
	}
	return r.of(e.Stack)
}

func read(s *trace.Stack) clues {
	var c clues
	for _, f := range s.Frames() {
		var found role
		if site.IsPython(f) {
			file := site.InTorch(f)
			found = pythonRole(f, file)
			c.backward = c.backward || inBackward(f.Function, file)
			c.recomputing = c.recomputing || c.role == computing && file == "utils/checkpoint.py" && inBackward(f.Function, file)
			c.caller = c.caller || file == "autograd/__init__.py"
			c.main = f.Function == "<module>" || f.Function == "_run_module_as_main"
		} else {
			found = nativeRole(f.Function)
			c.backward = c.backward || containsAny(f.Function, "torch::autograd::Engine::", "autograd::engine::evaluate_function")
		}
		// Any object may be constructed inside a pass or a loader, so the frames further out say more.
		if found != noRole && (c.role == noRole || c.role == constructing) {
			c.role = found
		}
	}
	return c
}

func nativeRole(function string) role {
	switch {
	case strings.Contains(function, "at::cuda::") && strings.Contains(function, "Workspace"):
		return preparing
	case strings.HasPrefix(function, "nn.Module: "): // The profiler has a frame for each call of a module.
		return computing
	case strings.Contains(function, "Reducer::initialize_buckets"):
		return bucketing
	}
	return noRole
}

// inBackward reports whether a Python function is part of a backward pass. torchFile is its file inside PyTorch, if it is PyTorch's.
func inBackward(function, torchFile string) bool {
	name := strings.TrimLeft(function, "_")
	switch torchFile {
	case "":
		return function == "backward"
	case "autograd/__init__.py":
		return name == "backward" || name == "grad"
	case "utils/checkpoint.py":
		return name == "backward" || name == "unpack_hook"
	}
	return hasAnyPrefix(name, "backward", "pre_backward", "post_backward", "root_post_backward", "engine_run_backward")
}

// pythonRole returns the role of a Python function. torchFile is its file inside PyTorch, if it is PyTorch's.
func pythonRole(f trace.Frame, torchFile string) role {
	if f.Function == "zero_grad" {
		return clearing
	}
	if torchFile != "" {
		return torchRole(f.Function, torchFile)
	}
	name := strings.ToLower(f.Function)
	file := strings.ReplaceAll(f.File, `\`, "/")
	base := path.Base(file)
	switch {
	case base == "cache_utils.py", containsAny(name, "kv_cache", "kvcache"):
		return caching
	case name == "forward", name == "closure", name == "training_step", name == "compute_loss":
		return computing
	case base == "core_model_loading.py", slices.Contains(loaders, name):
		return loading
	case name == "step" && strings.Contains(base, "optim"),
		(name == "step" || name == "__init__") && containsAny(file, "/deepspeed/runtime/zero/stage", "/megatron/core/optimizer/"):
		return optimizing
	case name == "__init__":
		return constructing
	}
	return noRole
}

// loaders are the functions with which the common libraries put weights on a device.
var loaders = []string{"from_pretrained", "load_model", "load_weights", "load_checkpoint_in_model", "set_module_tensor_to_device"}

func torchRole(function, file string) role {
	switch dir, base := path.Split(file); {
	case dir == "optim/" && base != "lr_scheduler.py" && base != "swa_utils.py":
		// SGD alone makes its state, the momentum, in the midst of its arithmetic.
		if hasAnyPrefix(function, "_multi_tensor_", "_single_tensor_") && base != "sgd.py" {
			return updating
		}
		return optimizing
	case strings.HasPrefix(dir, "distributed/") && strings.Contains(dir, "fsdp/"):
		return shardingRole(function)
	case file == "nn/parallel/distributed.py" && (function == "_ddp_init_helper" || function == "_pre_forward"):
		return bucketing
	case file == "nn/functional.py", function == "_call_impl", function == "forward":
		return computing
	case dir == "nn/modules/" && (function == "__init__" || function == "_apply" || function == "load_state_dict"),
		file == "nn/parameter.py", function == "flatten_parameters":
		return loading
	}
	return noRole
}

func shardingRole(function string) role {
	switch function {
	case "_get_shard", "_init_sharded_param", "flatten_tensors", "_alloc_padded_unsharded_flat_param", "_use_low_precision_shard",
		"init_all_gather_outputs", "alloc_all_gather_outputs":
		return gathering
	case "foreach_all_gather":
		return exchanging
	case "foreach_reduce", "_reduce_grad":
		return reducing
	}
	return noRole
}

func containsAny(text string, parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}
