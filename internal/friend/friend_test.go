package friend_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/friend"
)

type hidden = friend.Methods[string]

func TestOfReturnsWhatAnEmbeddingTypeOffers(t *testing.T) {
	offering := struct{ hidden }{friend.Offer("a value")}
	assert.Equal(t, "a value", friend.Of(&offering))
}
