package peer

import (
	"context"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func TestADeskServesOnlyThoseWhoKnowItsPassword(t *testing.T) {
	read, write, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, parcel{{File: read}, {File: write}}.close()) }()
	d, err := openDesk(parcel{{File: write}})
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(d.listener.Addr().String(), "@"), "it is in no file system")
	sizes := []device.Size{8}

	silent, err := net.DialUnix(network, nil, d.listener.Addr().(*net.UnixAddr))
	require.NoError(t, err)
	assert.NoError(t, checkUser(silent, os.Geteuid()))
	assert.ErrorContains(t, checkUser(silent, os.Geteuid()+1), "belongs to user")

	for _, ask := range []string{"x", d.Ask[1:], d.Ask + "x", d.Answer} {
		_, _, err := collect(t.Context(), address{d.Name, ask, d.Answer}, sizes)
		assert.ErrorContains(t, err, "EOF")
	}
	_, _, err = collect(t.Context(), address{d.Name, d.Ask, d.Ask}, sizes)
	assert.ErrorContains(t, err, "wrong password")
	_, _, err = collect(t.Context(), d.address, []device.Size{8, 8})
	assert.ErrorContains(t, err, "1 of 2 descriptors")

	line, got, err := collect(t.Context(), d.address, sizes)
	require.NoError(t, err)
	_, err = got[0].File.WriteString("ok")
	require.NoError(t, err)
	word := make([]byte, 2)
	_, err = read.Read(word)
	require.NoError(t, err)
	assert.Equal(t, "ok", string(word))

	callers := d.close()
	assert.Len(t, callers, 3)
	_, _, err = collect(t.Context(), d.address, sizes)
	assert.ErrorContains(t, err, "connection refused")
	for _, conn := range append(callers, line, silent) {
		assert.NoError(t, conn.Close())
	}
	assert.NoError(t, got.close())
}

func TestCollectingFromASilentDeskEndsWithItsContext(t *testing.T) {
	silent, err := net.ListenUnix(network, &net.UnixAddr{Name: "@segalloc-test-" + thisProcess(), Net: network})
	require.NoError(t, err)
	defer func() { assert.NoError(t, silent.Close()) }()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, _, err = collect(ctx, address{silent.Addr().String(), "ask", "answer"}, []device.Size{8})
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}
