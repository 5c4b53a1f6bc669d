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

func TestADeskServesOnlyThoseWhoKnowItsPassword(t *testing.T) {
	read, write, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, parcel{{File: read}, {File: write}}.close()) }()
	d, err := openDesk(parcel{{File: write}})
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(d.listener.Addr().String(), "@"), "it is in no file system")

	silent, err := share.Dial(t.Context(), d.Name)
	require.NoError(t, err)

	for _, ask := range []string{"x", d.Ask[1:], d.Ask + "x", d.Answer} {
		_, err := collect(t.Context(), address{d.Name, ask, d.Answer}, make(parcel, 1))
		assert.ErrorContains(t, err, "EOF")
	}
	_, err = collect(t.Context(), address{d.Name, d.Ask, d.Ask}, make(parcel, 1))
	assert.ErrorContains(t, err, "wrong password")
	_, err = collect(t.Context(), d.address, make(parcel, 2))
	assert.ErrorContains(t, err, "1 of 2 descriptors")

	got := make(parcel, 1)
	line, err := collect(t.Context(), d.address, got)
	require.NoError(t, err)
	_, err = got[0].File.WriteString("ok")
	require.NoError(t, err)
	word := make([]byte, 2)
	_, err = read.Read(word)
	require.NoError(t, err)
	assert.Equal(t, "ok", string(word))

	callers := d.close()
	assert.Len(t, callers, 3)
	_, err = collect(t.Context(), d.address, make(parcel, 1))
	assert.ErrorContains(t, err, "connection refused")
	for _, conn := range append(callers, line, silent) {
		assert.NoError(t, conn.Close())
	}
	assert.NoError(t, got.close())
}

func TestCollectingFromASilentDeskEndsWithItsContext(t *testing.T) {
	name := "segalloc-test-" + thisProcess()
	silent, err := share.Listen(name)
	require.NoError(t, err)
	defer func() { assert.NoError(t, silent.Close()) }()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = collect(ctx, address{name, "ask", "answer"}, make(parcel, 1))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestMoreDescriptorsThanAMessageTakesComeInOrder(t *testing.T) {
	read, write, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, parcel{{File: read}, {File: write}}.close()) }()
	sent := slices.Repeat(parcel{{File: read}}, share.MaxDescriptors+2)
	sent[share.MaxDescriptors].File = write
	d, err := openDesk(sent)
	require.NoError(t, err)

	got := make(parcel, len(sent))
	line, err := collect(t.Context(), d.address, got)
	require.NoError(t, err)
	for i, h := range got {
		_, err := h.File.WriteString("x")
		assert.Equal(t, i == share.MaxDescriptors, err == nil, "only the writing end takes bytes, and this is descriptor %d", i)
	}
	for _, conn := range append(d.close(), line) {
		assert.NoError(t, conn.Close())
	}
	assert.NoError(t, got.close())
}
