package budget

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/headroom"
)

func TestMoreThanTheProcessCanTake(t *testing.T) {
	var b Budget
	room := int(headroom.Bytes())
	b.Earn(room)
	assert.True(t, b.Spend(room/2))
	assert.False(t, b.Spend(room/2+small))
	assert.ErrorIs(t, b.Err(), ErrLimit)
	assert.ErrorContains(t, b.Err(), "that this process can spare")
}
