package poll

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestOnlyAContextWithoutADeadlineGetsTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outer, cancel := Bounded(t.Context(), time.Hour)
		defer cancel()
		inner, cancel := Bounded(outer, time.Second)
		defer cancel()
		deadline, _ := inner.Deadline()
		assert.Equal(t, time.Hour, time.Until(deadline))
	})
}
