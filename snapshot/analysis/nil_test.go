package analysis_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/snapshot/analysis"
)

func TestTheReportOfAFailedCallIsEmpty(t *testing.T) {
	for _, report := range []fmt.Stringer{(*analysis.Summary)(nil), (*analysis.Ranking)(nil), (*analysis.Difference)(nil), (*analysis.Explanation)(nil)} {
		assert.Empty(t, report.String())
	}
}
