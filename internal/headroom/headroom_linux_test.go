package headroom

import (
	"os"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACapOnTheProcess(t *testing.T) {
	if Bytes() < 2<<30 {
		t.Skip("there is a cap already")
	}
	for _, resource := range []int{syscall.RLIMIT_AS, syscall.RLIMIT_DATA} {
		var old syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(resource, &old))
		used, _ := usage()
		require.NoError(t, syscall.Setrlimit(resource, &syscall.Rlimit{Cur: uint64(used[resource] + 1<<30), Max: old.Max}))
		left := Bytes()
		require.NoError(t, syscall.Setrlimit(resource, &old))
		assert.InDelta(t, 1<<30, left, 2*arena)
	}
}

func TestControlGroups(t *testing.T) {
	for want, files := range map[int64]map[string]string{
		unbounded: {},
		100:       {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "max\n", "sys/fs/cgroup/a/memory.max": "100\n", "sys/fs/cgroup/memory.max": "900\n"},
		200:       {"proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "200\n"},
	} {
		root, all := t.TempDir(), fstest.MapFS{}
		for name, text := range files {
			all[name] = &fstest.MapFile{Data: []byte(text)}
		}
		require.NoError(t, os.CopyFS(root, all))
		assert.Equal(t, want, cgroupLimit(root))
	}
}
