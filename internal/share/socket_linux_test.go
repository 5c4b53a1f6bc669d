package share

import (
	"crypto/rand"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheUserAtTheOtherEndIsChecked(t *testing.T) {
	name := "segalloc-test-" + rand.Text()
	listener, err := Listen(name)
	require.NoError(t, err)
	defer func() { assert.NoError(t, listener.Close()) }()
	conn, err := Dial(t.Context(), name)
	require.NoError(t, err)
	defer func() { assert.NoError(t, conn.Close()) }()

	assert.NoError(t, checkUser(conn, os.Geteuid()))
	assert.ErrorContains(t, checkUser(conn, os.Geteuid()+1), "belongs to user")
}
