package main

import (
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOnTheHost(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), hostPlan(), log.New(&out, "", 0)))
	for text, times := range map[string]int{
		"SEGMENT_ALLOC": 6, "SEGMENT_FREE": 6, " register segment": 6, " deregister segment": 6, "all 32 MiB are right": 2,
	} {
		assert.Equal(t, times, strings.Count(out.String(), text), text)
	}
}
