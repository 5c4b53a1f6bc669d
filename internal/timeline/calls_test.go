package timeline_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/trace"
)

func TestCallsKeepPythonWhateverItsFileIsCalled(t *testing.T) {
	native := trace.Frame{Function: "_PyEval_EvalFrameDefault", File: "ceval.c", Line: 7}
	var calls timeline.Calls
	for _, file := range []string{"train.py", "/usr/local/bin/train", "<stdin>"} {
		python := trace.Frame{Function: "main", File: file, Line: 3}
		assert.Equal(t, []trace.Frame{python}, calls.Of(trace.NewStack(native, python)).Frames(), file)
	}
	assert.Nil(t, calls.Of(trace.NewStack(native)))
}
