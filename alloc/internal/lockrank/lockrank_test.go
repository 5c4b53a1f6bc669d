package lockrank

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAMutexExcludesInEveryBuild(t *testing.T) {
	var m Mutex
	m.Lock(Heap)
	assert.False(t, m.mu.TryLock())
	m.Unlock()
	assert.True(t, m.mu.TryLock())
}
