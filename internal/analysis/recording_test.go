package analysis_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func TestARecordingFindsTheGrowthThatExplainDoes(t *testing.T) {
	for name, grows := range map[string]bool{"leak": true, "healthy": false, "one-pass": false} {
		snap, err := snapfile.ReadFile("testdata/" + name + ".pickle.gz")
		require.NoError(t, err)
		growth, err := analysis.NewRecording(snap).Growth(0)
		require.NoError(t, err)
		require.Equal(t, grows, growth.Bytes > 0, name)
		if grows {
			e, err := analysis.Explain(t.Context(), snap, analysis.ExplainOptions{})
			require.NoError(t, err)
			assert.Contains(t, e.Findings, growth)
		}
	}
}

func TestOwnersMatchAcrossProcesses(t *testing.T) {
	key := func(file string, line int) string {
		return analysis.OwnerKey(analysis.Owner{Name: file, Site: &analysis.Call{Function: "f", File: file, Line: line}})
	}
	assert.Equal(t, key("/tmp/ipykernel_11/7.py", 1), key("/tmp/ipykernel_22/7.py", 1))
	assert.NotEqual(t, key("a.py", 1), key("a.py", 2))
	assert.NotEqual(t, key("a.py", 1), key("b.py", 1))
}
