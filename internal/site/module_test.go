package site_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/trace"
)

func TestModule(t *testing.T) {
	const (
		call     = "site-packages/torch/nn/modules/module.py:_call_impl"
		linear   = "site-packages/torch/nn/modules/linear.py:forward"
		sequence = "site-packages/torch/nn/modules/container.py:forward"
	)
	for want, frames := range map[string][]string{
		"": {"train.py:main"},
		"torch/nn/modules/linear.py, called at model.py:3": {linear, call, "model.py:forward", call, "train.py:main"},
		"torch/nn/modules/linear.py, called at model.py:5": {linear, call, sequence, call, "model.py:mlp"},
		"model.py, called at train.py:5":                   {"model.py:attend", "model.py:forward", "util.py:wrapper", call, "train.py:main"},
		"layer.py":                                         {"kernel.py:forward", "site-packages/torch/autograd/function.py:apply", "layer.py:forward"},
	} {
		var stack []trace.Frame
		for i, frame := range frames {
			file, function, _ := strings.Cut(frame, ":")
			stack = append(stack, trace.Frame{File: file, Function: function, Line: i + 1})
		}
		assert.Equal(t, want, site.Module(trace.NewStack(stack...)))
	}
	profiled := trace.NewStack(trace.Frame{Function: "aten::conv2d"}, trace.Frame{Function: "nn.Module: Conv2d_12"}, trace.Frame{Function: "nn.Module: Net_0"})
	assert.Equal(t, "Conv2d", site.Module(profiled))
}

func TestInTorch(t *testing.T) {
	for file, want := range map[string]string{
		"/envs/torch/lib/python3.12/site-packages/torch/optim/adam.py":    "optim/adam.py",
		`C:\env\Lib\site-packages\torch\nn\functional.py`:                 "nn/functional.py",
		"torch/autograd/graph.py":                                         "autograd/graph.py",
		"/envs/torch/lib/python3.12/site-packages/keras/torch/optim/x.py": "",
		"/home/me/torch/train.py":                                         "",
	} {
		assert.Equal(t, want, site.InTorch(trace.Frame{File: file, Function: "f", Line: 1}), file)
	}
}
