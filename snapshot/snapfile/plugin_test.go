package snapfile_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func withSettings(conf string) string {
	return fmt.Sprintf(`{"segments": [{"device": 1, "address": 4096, "total_size": 512, "blocks": [{"size": 512, "state": "inactive"}]}],
		"allocator_settings": {"max_split_size": -1, "PYTORCH_CUDA_ALLOC_CONF": %q}}`, conf)
}

func TestThePlugInsMark(t *testing.T) {
	for _, c := range []struct {
		conf, settings, policy string
		limit                  device.Size
	}{
		{"backend:segalloc", "", "lean", 0},
		{"backend:segalloc,", "", "lean", 0},
		{"backend:segalloc,policy:tight,limit:40GiB", "policy:tight,limit:40GiB", "tight", 40 * device.GiB},
		{"backend:segalloc,new_key:1,policy:torch,limit:lots", "new_key:1,policy:torch,limit:lots", "torch", 0},
		{"backend:segalloc,[[", "[[", "lean", 0},
	} {
		snap := mustRead(t, withSettings(c.conf))
		assert.Equal(t, snapshot.Segalloc, snap.Source, c.conf)
		assert.Equal(t, c.settings, snap.Settings)
		assert.Equal(t, []snapshot.Device{{Ordinal: 1, Limit: c.limit, Pools: []snapshot.Pool{{Name: "default", Policy: c.policy}}}}, snap.Devices)
		for ending, f := range formats {
			assert.Equal(t, snap, mustRead(t, written(t, snap, f)), ending)
		}
		var converted struct {
			Settings map[string]any `json:"allocator_settings"`
		}
		require.NoError(t, json.Unmarshal(written(t, snap, snapfile.Format{JSON: true}), &converted))
		assert.Equal(t, map[string]any{"max_split_size": -1.0, "PYTORCH_CUDA_ALLOC_CONF": c.conf}, converted.Settings)

		snap.Settings = "debug:True"
		assert.Equal(t, snap.Settings, mustRead(t, written(t, snap, snapfile.Format{})).Settings, "a change to the settings is written")
	}
}

func TestOtherBackEndsAreNotThePlugIn(t *testing.T) {
	for _, conf := range []string{"", "backend:native", "backend:segallocator,policy:tight"} {
		snap := mustRead(t, withSettings(conf))
		assert.Equal(t, snapshot.PyTorch, snap.Source, conf)
		assert.Equal(t, conf, snap.Settings)
		assert.Empty(t, snap.Devices)
	}
}
