package hooks_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/friend"
)

// The simulator hands a vacant address out again at once.
func TestAddressesThatACaptureHasSeenAreKept(t *testing.T) {
	for name, capture := range map[string]func(*world, *fake, *alloc.Stream) alloc.Block{
		"registered during a capture": func(w *world, _ *fake, s *alloc.Stream) alloc.Block {
			g, err := w.alloc.AnnounceCapture(s, nil)
			require.NoError(w.t, err)
			b := w.block(20 * MiB)
			require.NoError(w.t, errors.Join(g.EndCapture(), g.Close()))
			return b
		},
		"used by a captured collective": func(w *world, f *fake, _ *alloc.Stream) alloc.Block {
			b := w.block(20 * MiB)
			require.NoError(w.t, friend.Of(f.Attachment).Captured(b))
			return b
		},
	} {
		for _, adopted := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				w := newWorld(t)
				f := w.attach("f", func(f *fake) { f.adopted = adopted })
				s, err := w.alloc.NewStream()
				require.NoError(t, err)
				b := capture(w, f, s)
				w.free(b)
				require.NoError(t, w.alloc.EmptyCache())
				assert.Zero(t, w.dev.Usage().Bytes+w.reserved(), "the memory goes back")
				assert.NotEqual(t, b.Ptr(), w.block(20*MiB).Ptr())
				assert.ErrorIs(t, friend.Of(f.Attachment).MarkDestroyed(), alloc.ErrInvalid)
				require.NoError(t, f.Close(t.Context()))
				assert.Equal(t, adopted, b.Ptr() != w.block(20*MiB).Ptr(), "an adopted communicator lives on")
				require.NoError(t, friend.Of(f.Attachment).MarkDestroyed())
				assert.Equal(t, 2, w.dev.Usage().Mappings)
			})
		}
	}
}

func TestPauseRefusesWhatACapturedCollectiveUses(t *testing.T) {
	w := newWorld(t)
	f, p := w.attach("f"), w.alloc.DefaultPool()
	b := w.block(MiB)
	require.NoError(t, friend.Of(f.Attachment).Captured(b))
	err := p.Pause(t.Context(), alloc.KeepContents)
	assert.ErrorIs(t, err, alloc.ErrBusy)
	assert.ErrorContains(t, err, `"f"`)
	assert.False(t, p.Paused())
	require.NoError(t, errors.Join(f.Abort(t.Context()), p.Pause(t.Context(), alloc.KeepContents)))
	assert.ErrorIs(t, friend.Of(w.attach("g").Attachment).Captured(b), alloc.ErrPaused)
}
