package session

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
)

func (r *rig) pool(name string) *alloc.Pool {
	id, err := r.NewPool(name)
	require.NoError(r.t, err)
	p, err := r.Pool(id)
	require.NoError(r.t, err)
	require.Equal(r.t, id, r.PoolNamed(p.Name()))
	return p
}

func TestANameThatIsTakenGetsANumber(t *testing.T) {
	r := newRig(t, segalloc.Sim, "")
	closed := r.pool("closed")
	_, err := r.AllocIn(closed, 1, 0)
	require.NoError(t, err)
	require.NoError(t, r.ClosePool(r.PoolNamed("closed")))
	assert.Equal(t, "open", r.pool("open").Name())
	for _, name := range []string{"open", "closed", alloc.DefaultPoolName, alloc.HostPoolName} {
		assert.Regexp(t, "^"+name+` #\d+$`, r.pool(name).Name())
	}
	assert.Zero(t, r.PoolNamed("closed"))
}
