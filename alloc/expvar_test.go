package alloc_test

import (
	"encoding/json"
	"expvar"
	"fmt"
	"maps"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

func TestVarIsPublishedThroughExpvar(t *testing.T) {
	r := newRig(t)
	name := fmt.Sprintf("gpu %p", r.Allocator) // a name can be published only once in a process
	expvar.Publish(name, r.Var())
	kv := r.namedPool(`"kv"`)
	r.scoped(kv.NewScope("layer\n0"), 1000)
	r.allocFrom(r.HostPool(), 7)

	var got struct {
		Stats  map[string]int64
		Pools  map[string]map[string]int64
		Labels map[string]map[string]int64
	}
	require.NoError(t, json.Unmarshal([]byte(expvar.Get(name).String()), &got))
	assert.Equal(t, maps.Collect(r.Stats().All()), got.Stats)
	assert.Len(t, got.Pools, 3)
	for pool, want := range map[string]int64{`"kv"`: 1000, alloc.DefaultPoolName: 0, alloc.HostPoolName: 7} {
		assert.Equal(t, want, got.Pools[pool]["requested_bytes.all.current"], pool)
	}
	assert.Equal(t, map[string]map[string]int64{"layer\n0": {"blocks": 1, "bytes": 1000, "peak_bytes": 1000}}, got.Labels)
}
