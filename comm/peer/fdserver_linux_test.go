package peer

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/share"
)

func TestAnFDServerServesOnlyThoseWhoKnowItsPassword(t *testing.T) {
	read, write, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, handleSet{{File: read}, {File: write}}.close()) }()
	d, err := newFDServer(handleSet{{File: write}})
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(d.listener.Addr().String(), "@"), "it is in no file system")

	silent, err := share.Dial(t.Context(), d.Name)
	require.NoError(t, err)

	for _, ask := range []string{"x", d.RequestPassword[1:], d.RequestPassword + "x", d.ReplyPassword} {
		_, err := fetchDescriptors(t.Context(), address{d.Name, ask, d.ReplyPassword}, make(handleSet, 1))
		assert.ErrorContains(t, err, "EOF")
	}
	_, err = fetchDescriptors(t.Context(), address{d.Name, d.RequestPassword, d.RequestPassword}, make(handleSet, 1))
	assert.ErrorContains(t, err, "wrong password")
	_, err = fetchDescriptors(t.Context(), d.address, make(handleSet, 2))
	assert.ErrorContains(t, err, "1 of 2 descriptors")

	got := make(handleSet, 1)
	conn, err := fetchDescriptors(t.Context(), d.address, got)
	require.NoError(t, err)
	_, err = got[0].File.WriteString("ok")
	require.NoError(t, err)
	word := make([]byte, 2)
	_, err = read.Read(word)
	require.NoError(t, err)
	assert.Equal(t, "ok", string(word))

	served := d.close()
	assert.Len(t, served, 3)
	_, err = fetchDescriptors(t.Context(), d.address, make(handleSet, 1))
	assert.ErrorContains(t, err, "connection refused")
	for _, conn := range append(served, conn, silent) {
		assert.NoError(t, conn.Close())
	}
	assert.NoError(t, got.close())
}

func TestFetchingFromASilentServerEndsWithItsContext(t *testing.T) {
	name := "segalloc-test-" + thisProcess()
	silent, err := share.Listen(name)
	require.NoError(t, err)
	defer func() { assert.NoError(t, silent.Close()) }()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = fetchDescriptors(ctx, address{name, "ask", "answer"}, make(handleSet, 1))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestMoreDescriptorsThanAMessageTakesComeInOrder(t *testing.T) {
	read, write, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, handleSet{{File: read}, {File: write}}.close()) }()
	sent := slices.Repeat(handleSet{{File: read}}, share.MaxDescriptors+2)
	sent[share.MaxDescriptors].File = write
	d, err := newFDServer(sent)
	require.NoError(t, err)

	got := make(handleSet, len(sent))
	conn, err := fetchDescriptors(t.Context(), d.address, got)
	require.NoError(t, err)
	for i, h := range got {
		_, err := h.File.WriteString("x")
		assert.Equal(t, i == share.MaxDescriptors, err == nil, "only the writing end takes bytes, and this is descriptor %d", i)
	}
	for _, conn := range append(d.close(), conn) {
		assert.NoError(t, conn.Close())
	}
	assert.NoError(t, got.close())
}
