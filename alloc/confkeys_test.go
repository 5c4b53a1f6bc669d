package alloc

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/conf"
)

func TestEveryKeyIsDocumentedAndOfferedIfItHasAnEffect(t *testing.T) {
	manual, err := os.ReadFile("../docs/settings.md")
	require.NoError(t, err)
	var c config
	offered := conf.Effective()
	for key, set := range c.keys() {
		c.moot = nil
		_ = set(conf.Pair{Key: key}) // a key without effect is noted whatever its value
		_, listed := offered[key]
		assert.Equal(t, c.moot == nil, listed, key)
		assert.Contains(t, string(manual), "`"+key, "in docs/settings.md")
		delete(offered, key)
	}
	assert.Empty(t, offered, "keys that do not exist")
}
