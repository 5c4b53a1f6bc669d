//go:build linux

package peer_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
)

const rounds = 1000

// soak is one of two ranks' part in a loop of permutes: from rank 0 to rank 1 at first, then
// both ways. Its host waits for nothing until the end. Before its stream saves what
// a round has brought, linger may hold it up.
//
// It returns how many rounds saved a wrong byte, and the most that were ever unfinished.
func (r *rank) soak(linger func(round int)) (corrupt, ahead int) {
	t, n := r.t, r.recv.Size()
	slice := func(b alloc.Block, offset, n device.Size) alloc.Block {
		part, err := b.Slice(offset, n)
		require.NoError(t, err)
		return part
	}
	halves := func(round, from int) (byte, byte) { return byte(round), byte(1 + round>>8 + from<<4) }
	saved := r.alloc(rounds * n)
	var unfinished []*peer.Work
	for round := range rounds {
		pairs := swap
		if round < rounds/2 {
			pairs = []comm.Pair{pair(0, 1)}
		}
		low, high := halves(round, r.index)
		require.NoError(t, errors.Join(r.stream.Fill(slice(r.send, 0, n/2), low), r.stream.Fill(slice(r.send, n/2, n/2), high)))
		work, err := r.permute(pairs...)
		require.NoError(t, err)
		require.NoError(t, work.Before(r.stream))
		linger(round)
		require.NoError(t, r.stream.Copy(slice(saved, device.Size(round)*n, n), r.recv))

		for unfinished = append(unfinished, work); len(unfinished) > 0; unfinished = unfinished[1:] {
			done, err := unfinished[0].Done()
			if require.NoError(t, err); !done {
				break
			}
		}
		ahead = max(ahead, len(unfinished))
	}
	got := make([]byte, saved.Size())
	require.NoError(t, errors.Join(r.stream.Download(t.Context(), got, saved), r.buffer.Err(), r.Free(saved)))
	for round := range rounds {
		low, high := halves(round, 1-r.index)
		if round < rounds/2 && r.index == 0 {
			low, high = 0, 0
		}
		part, half := got[round*int(n):][:n], int(n/2)
		if bytes.Count(part[:half], []byte{low}) != half || bytes.Count(part[half:], []byte{high}) != half {
			corrupt++
		}
	}
	return corrupt, ahead
}

// lag is how many rounds the stream of a slow host device stays behind.
const lag = 8

// soakOnHost makes rank 1 slow.
func (r *rank) soakOnHost() (corrupt, ahead int) {
	var releases []func()
	return r.soak(func(round int) {
		if r.index == 0 {
			return
		}
		if releases = append(releases, hold(r.t, r.stream.Raw())); round >= lag {
			releases[round-lag]()
		}
		for i := 0; round == rounds-1 && i < rounds; i++ {
			releases[i]()
		}
	})
}

func TestASlowReceiverGetsEveryRound(t *testing.T) {
	for name, places := range map[string]string{"direct": "a1 a1", "by descriptor": "a1 a2"} {
		t.Run(name, func(t *testing.T) {
			newWorld(t, places).mapped().each(func(r *rank) {
				assert.True(t, r.buffer.Copies(1-r.index))
				corrupt, ahead := r.soakOnHost()
				assert.Zero(t, corrupt)
				assert.GreaterOrEqual(t, ahead, lag-2, "the host runs ahead")
			})
		})
	}
}

func TestWithoutTheReadyStepASlowReceiverLosesRounds(t *testing.T) {
	newWorld(t, "a1 a1").mapped().each(func(r *rank) {
		r.buffer.SkipReady()
		if corrupt, _ := r.soakOnHost(); r.index == 1 {
			assert.Positive(t, corrupt)
			t.Logf("%d of %d rounds were corrupt", corrupt, rounds)
		}
	})
}
