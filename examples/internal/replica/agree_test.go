package replica

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/examples/internal/group"
	"github.com/segalloc/segalloc/examples/internal/model"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestAgreeFollowsTheRankThatGotFurthest(t *testing.T) {
	require.NoError(t, group.OnHost(3).Run(t.Context(), func(ctx context.Context, c *comm.Comm) error {
		r, err := New(c)
		if err != nil {
			return err
		}
		r.Steps = []int{7, 8, 7}[c.Rank()]
		_, err = r.Verify(ctx, c)
		assert.ErrorContains(t, err, "differ")

		assert.NoError(t, r.Agree(ctx, c))
		assert.Equal(t, 8, r.Steps)
		assert.Equal(t, model.New(1), r.Net)
		_, err = r.Verify(ctx, c)
		return group.End(ctx, c, err)
	}))
}
