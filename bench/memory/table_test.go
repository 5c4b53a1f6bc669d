package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheSummaryKnowsWhichEndIsWorst(t *testing.T) {
	var out strings.Builder
	table := table{out: &out}
	for _, v := range []float64{90, 10, 40, 20} {
		table.add("w", []cell{{"efficiency", share, v}, {"maps", count, v}})
	}
	table.summarize()
	assert.Equal(t, `| workload | efficiency | maps |
|---|--:|--:|
| w | 90.0% | 90 |
| w | 10.0% | 10 |
| w | 40.0% | 40 |
| w | 20.0% | 20 |
| mean | 40.0% | 40 |
| median | 30.0% | 30 |
| worst | 10.0% | 90 |
`, out.String())
}
