package group

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/job"
)

func TestConfigure(t *testing.T) {
	here := job.Env{Rank: 1, Size: 4, LocalRank: 1, LocalSize: 4}
	for name, c := range map[string]struct {
		env                      job.Env
		gpus                     int
		chosen                   string
		wantInterface, wantPosed string
	}{
		"a GPU each":           {here, 4, "", "lo", ""},
		"one GPU":              {here, 1, "", "lo", "rank1"},
		"the user's interface": {here, 1, "eth1", "eth1", "rank1"},
		"two machines":         {job.Env{Rank: 3, Size: 4, LocalRank: 1, LocalSize: 2, Master: "node0:1"}, 1, "", "", "rank3"},
		"no local size":        {job.Env{Rank: 1, Size: 2, LocalRank: 1, Master: "127.0.0.1:1"}, 1, "", "lo", "rank1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("NCCL_SOCKET_IFNAME", c.chosen)
			t.Setenv("NCCL_IB_DISABLE", "")
			t.Setenv("NCCL_HOSTID", "")
			posing, err := configure(c.env, c.gpus)
			require.NoError(t, err)
			assert.Equal(t, c.wantPosed != "", posing)
			assert.Equal(t, c.wantPosed, os.Getenv("NCCL_HOSTID"))
			assert.Equal(t, c.wantInterface, os.Getenv("NCCL_SOCKET_IFNAME"))
			assert.Equal(t, c.wantInterface != "", os.Getenv("NCCL_IB_DISABLE") == "1")
		})
	}
}
