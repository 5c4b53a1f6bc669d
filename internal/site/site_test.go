package site_test

import (
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/trace"
)

const (
	module = "github.com/segalloc/segalloc"
	venv   = "/opt/venv/lib/python3.12/site-packages/"

	unwind   = "torch::unwind::unwind()|??|0"
	malloc   = "c10::cuda::CUDACachingAllocator::Native::DeviceCachingAllocator::malloc(int, unsigned long)|CUDACachingAllocator.cpp|0"
	empty    = "at::TensorBase at::detail::_empty_generic<long>(c10::ArrayRef<long>)||0"
	innerOp  = "at::_ops::mm::call(at::Tensor const&, at::Tensor const&)|??|0"
	outerOp  = "at::_ops::linear::call(at::Tensor const&)|??|0"
	node     = "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)|??|0"
	engine   = "torch::autograd::Engine::thread_main(std::shared_ptr<torch::autograd::GraphTask> const&)|??|0"
	thread   = "start_thread|./nptl/pthread_create.c|442"
	evaluate = "_PyEval_EvalFrameDefault|/usr/src/python-3.12.2/Python/bytecodes.c|3382"
	linear   = "forward|" + venv + "torch/nn/modules/linear.py|134"
	gpt      = "forward|" + venv + "transformers/models/gpt2/modeling_gpt2.py|300"
	script   = "train|/src/train.py|23"
)

// frame reads "function|file|line".
func frame(text string) trace.Frame {
	parts := strings.Split(text, "|")
	line, _ := strconv.Atoi(parts[2])
	return trace.Frame{Function: parts[0], File: parts[1], Line: line}
}

func stack(texts ...string) *trace.Stack {
	var frames []trace.Frame
	for _, text := range texts {
		frames = append(frames, frame(text))
	}
	return trace.NewStack(frames...)
}

func TestFramesThatAreTheUsers(t *testing.T) {
	for _, text := range []string{
		"<lambda>|train.py|5",
		`pull|C:\research\app\client.py|206`,
		"step|/home/torch/train.py|1",
		"step|/src/my-torch/nn/layers.py|1",
		"step|/src/pytorch-lessons/utils/data.py|1",
		"step|/src/torchtitan/models/llama.py|1",
		"step|/src/python-demo/lib/model.py|1",
		"step|/src/lib/python_helpers/model.py|1",
		"<module>|/tmp/ipykernel_4242/1790321.py|3",
		"<cell line: 1>|<ipython-input-7-9a1b>|1",
		"<module>|<stdin>|1",
		"<module>|/src/run|9",
		"step|train.py|0",
		"main.main|/src/app/main.go|12",
		"main.main|example.com/app@v1.2.0/main.go|12",
		"app/model.(*Net).Forward|app/model/net.go|40",
		"app.Map[go.shape.*uint8,net/http.Header]|app/map.go|4",
		module + "/examples/internal/model.New|/src/segalloc/examples/internal/model/model.go|20",
		module + "/alloc_test.TestX|/src/segalloc/alloc/x_test.go|20",
		module + "-tools/load.Run|/src/tools/load/run.go|20",
	} {
		assert.Equal(t, 1, site.Index(stack(gpt, text, script)), text)
	}
}

func TestFramesThatAreNot(t *testing.T) {
	for _, text := range []string{
		unwind, malloc, empty, innerOp, node, thread, evaluate, linear, gpt,
		"PyObject_Vectorcall|??|0", "||0", "execute_native_thread_routine|thread48.o|0",
		"PyObject_Call|/usr/lib/libpython3.10.so.1.0|8812",
		"std::function<void ()>::operator()() const|/usr/include/c++/11/functional|590",
		"to|site-packages/torch/nn/modules/module.py|1",
		`to|D:\app\.venv\Lib\site-packages\torch\_tensor.py|1`,
		"to|/usr/local/lib/python3.10/dist-packages/torch/_tensor.py|1",
		"forward|/home/me/pytorch/torch/nn/modules/linear.py|1",
		"backward|/home/me/pytorch/torch/_tensor.py|1",
		"_run_code|/home/me/.conda/envs/x/lib/python3.9/runpy.py|87",
		"inner|/usr/lib64/python3.11/contextlib.py|81",
		`deepcopy|C:\Users\me\uv\python\cpython-3.10.19-windows-x86_64-none\lib\copy.py|153`,
		`deepcopy|C:\Python312\Lib\copy.py|153`,
		`deepcopy|C:\Users\me\miniconda3\envs\x\Lib\copy.py|153`,
		"_call_with_frames_removed|<frozen importlib._bootstrap>|241",
		"forward|<eval_with_key>.12|7",
		"__init__|<string>|3",
		"call|/tmp/torchinductor_me/ab/cabx.py|88",
		"<module>|/opt/venv/bin/torchrun|8",
		"forward|/home/me/.cache/huggingface/modules/transformers_modules/x/modeling.py|8",
		"main|" + venv + "segalloc_torch/__main__.py|30",
		"main|/src/segalloc/contrib/pytorch/segalloc_torch/__main__.py|30",
		"runtime.goexit|/usr/local/go/src/runtime/asm_amd64.s|1700",
		"net/http.HandlerFunc.ServeHTTP|net/http/server.go|2294",
		"sync.(*Once).Do|/opt/go/src/sync/once.go|69",
		module + ".Open|/src/segalloc/segalloc.go|40",
		module + "/comm.(*Comm).AllReduce|" + module + "@v0.1.0/comm/comm.go|40",
		"example.com/tensor.New|/home/me/go/pkg/mod/example.com/tensor@v1.0.0/new.go|9",
		"example.com/tensor.New|/src/app/vendor/example.com/tensor/new.go|9",
	} {
		assert.Equal(t, 1, site.Index(stack(text, script)), text)
	}
}

func TestWhatSaysMostWhenNoneIsTheUsers(t *testing.T) {
	const own = "Net::forward(at::Tensor)|net.cpp|31"
	for want, frames := range map[string][]string{
		gpt:                         {unwind, innerOp, linear, gpt, "<module>|/opt/venv/bin/serve|8"},
		linear:                      {unwind, innerOp, linear, evaluate, "run|" + venv + "ipykernel/kernelapp.py|7", "<module>|<string>|1"},
		"forward|<eval_with_key>|7": {linear, "forward|<eval_with_key>|7", linear},
		node:                        {unwind, malloc, empty, innerOp, node, engine, thread},
		own:                         {unwind, malloc, innerOp, own, "main|main.cpp|9", "__libc_start_main|??|0"},
		outerOp:                     {unwind, malloc, empty, innerOp, outerOp, thread},
		empty:                       {unwind, malloc, empty, thread},
		thread:                      {unwind, malloc, thread, "||0"},
		module + "/comm.New|c.go|1": {module + "/comm.New|c.go|1", "runtime.goexit|asm_amd64.s|1"},
	} {
		s := stack(frames...)
		assert.Equal(t, frame(want), s.Frames()[site.Index(s)])
	}
	assert.Equal(t, -1, site.Index(nil))
}

func TestThePlugInIsNeverTheSite(t *testing.T) {
	for _, text := range []string{
		"segalloc_torch::(anonymous namespace)::Allocator::allocate(unsigned long)|shim.cpp|80",
		"segalloc_torch_gather(void*)|??|0",
		"segalloc_torch_install|??|0",
		"main|" + venv + "segalloc_torch/__main__.py|30",
	} {
		assert.Equal(t, 2, site.Index(stack(unwind, text, outerOp, thread)), text)
	}
}

func TestARealGoStack(t *testing.T) {
	pcs := make([]uintptr, 8)
	var frames []trace.Frame
	_ = strings.Map(func(r rune) rune {
		for list, more := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs)]), true; more; {
			var f runtime.Frame
			f, more = list.Next()
			frames = append(frames, trace.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
		return r
	}, "x")
	assert.Equal(t, "strings.Map", frames[0].Function)
	assert.Regexp(t, `^site_test\.TestARealGoStack \(.*site_test\.go:\d+\)$`, site.Name(trace.NewStack(frames...), ""))
}

func TestSkip(t *testing.T) {
	s := stack(linear, `alloc|C:\app\lib2\util.py|1`, "helper|/src/a.py|2", script)
	assert.Equal(t, 1, site.Skip{""}.Index(s))
	assert.Equal(t, 2, site.Skip{"app/lib2"}.Index(s))
	assert.Equal(t, 3, site.Skip{"util.py", "helper"}.Index(s))
	assert.Equal(t, 1, site.Skip{".py"}.Index(stack(unwind, script)), "with all skipped, the unwinder is still not the site")
	assert.Equal(t, []trace.Frame{frame(script)}, site.Skip{"helper"}.Callers(s, 1))
}

func TestAroundTheSite(t *testing.T) {
	s := stack(unwind, malloc, empty, innerOp, outerOp, evaluate, script, thread)
	assert.Equal(t, 4, site.Callee(s, 6))
	assert.Equal(t, 1, site.Callee(stack(innerOp, linear, gpt, script), 3))
	assert.Equal(t, stack(innerOp, outerOp, script).Frames(), site.Telling(s))
	at := frame(innerOp)
	assert.Equal(t, site.Key(at, nil), site.Key(at, []trace.Frame{frame(evaluate)}))
	assert.NotEqual(t, site.Key(at, nil), site.Key(at, []trace.Frame{at}))
}

func TestNames(t *testing.T) {
	for text, want := range map[string][2]string{
		linear: {"forward (torch/nn/modules/linear.py:134)", "linear.py:forward"},
		node:   {"torch::autograd::generated::MmBackward0::apply", "torch::autograd::generated::MmBackward0::apply"},
		empty:  {"at::detail::_empty_generic", "at::detail::_empty_generic"},
		"||0":  {"??", "??"},

		"<module>|a/__init__.py|1":                                     {"<module> (a/__init__.py:1)", "a/__init__.py:<module>"},
		"at::(anonymous namespace)::out(long)|Reg.cpp|0":               {"at::out (Reg.cpp)", "at::out"},
		"bool a::B<c::D<int> >::operator<(int) const|b.h|7":            {"a::B::operator< (b.h:7)", "a::B::operator<"},
		"a::Node::operator()(int)||0":                                  {"a::Node::operator()", "a::Node::operator()"},
		"example.com/a/b.(*T).F|/src/b/t.go|3":                         {"b.(*T).F (/src/b/t.go:3)", "example.com/a/b.(*T).F"},
		`f|C:\Users\someone\Documents\projects\vision\models\net.py|3`: {`f (...\Documents\projects\vision\models\net.py:3)`, "net.py:f"},
	} {
		assert.Equal(t, want, [2]string{site.Describe(frame(text)), site.Qualified(frame(text))})
	}
	long := strings.Repeat("é", 5000)
	assert.Less(t, len([]rune(site.Describe(trace.Frame{Function: long, File: long + "/" + long, Line: 1}))), 160)
	assert.Equal(t, "[kv] train (/src/train.py:23)", site.Name(stack(script), "kv"))
	assert.Empty(t, site.Name(nil, ""))
}

func FuzzSite(f *testing.F) {
	f.Add("a<b>::operator(", `x\site-packages/`, 0)
	f.Add("", ".go", -1)
	f.Fuzz(func(t *testing.T, function, file string, line int) {
		s := trace.NewStack(frame(unwind), trace.Frame{Function: function, File: file, Line: line})
		assert.NotEmpty(t, site.Name(s, ""))
		assert.NotEmpty(t, site.Qualified(s.Frames()[1]))
		assert.Contains(t, site.Telling(s), s.Frames()[site.Index(s)])
	})
}

func BenchmarkIndex(b *testing.B) {
	s := stack(unwind, malloc, empty, innerOp, outerOp, evaluate, linear, evaluate, linear, evaluate, gpt, evaluate, script, thread)
	for b.Loop() {
		site.Index(s)
	}
}
