package comm_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

// noting is an engine that notes whether its last operation's memory was registered.
type noting struct {
	*engine
	registered bool
}

func (e *noting) Launch(_ context.Context, l comm.Launch) error {
	e.registered = l.Tasks[0].Send.Registered
	return nil
}

func TestNVLS(t *testing.T) {
	const only, hang = "only lockstep pools are registered", "can hang"
	for name, c := range map[string]struct {
		multicast, askAll bool
		setting, log      string
	}{
		"no multicast":       {setting: "1"},
		"multicast":          {multicast: true, log: only},
		"switched on":        {multicast: true, setting: "2", log: only},
		"unreadable setting": {multicast: true, setting: "off", log: only},
		"switched off":       {multicast: true, setting: "0"},
		"all pools":          {multicast: true, askAll: true, log: hang},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("NCCL_NVLS_ENABLE", c.setting)
			ctx, restricted := t.Context(), c.log == only
			var log strings.Builder
			dev, err := sim.Open(sim.Config{Multicast: c.multicast})
			require.NoError(t, err)
			a, err := alloc.New(dev, alloc.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
			require.NoError(t, err)
			h := hooks.New(a)
			defer func() { assert.NoError(t, errors.Join(h.Close(ctx), a.Close())) }()
			if c.askAll {
				h = h.WithAllPools()
			}
			e := &noting{engine: quietEngine()}
			communicator, err := comm.Attach(ctx, h, "rank 1", e)
			require.NoError(t, err)
			assert.Contains(t, log.String(), c.log)
			assert.Equal(t, c.log != "", strings.Contains(log.String(), `communicator="rank 1"`))

			lockstep, err := a.NewPool("lockstep", alloc.Lockstep())
			require.NoError(t, err)
			for _, p := range []*alloc.Pool{a.DefaultPool(), lockstep} {
				before := len(communicator.Segments())
				b, err := p.Alloc(size, nil)
				require.NoError(t, err)
				_, err = communicator.AllReduce(ctx, b, b, comm.Int8, comm.Sum, nil)
				require.NoError(t, err)
				want := p == lockstep || !restricted
				assert.Equal(t, want, e.registered)
				assert.Equal(t, want, len(communicator.Segments()) > before)
			}
			assert.Equal(t, restricted, communicator.AddPool(ctx, a.DefaultPool()) != nil)
			if !c.askAll {
				_, err = comm.Attach(ctx, h.WithPools(a.DefaultPool()), "naming is not enough", quietEngine())
				assert.Equal(t, restricted, errors.Is(err, alloc.ErrInvalid))
			}
		})
	}
}
