package local

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/commtest"
)

func TestConformance(t *testing.T) {
	for _, c := range []struct {
		size    int
		options []comm.Option
	}{
		{1, nil}, {2, []comm.Option{comm.Inline()}}, {4, nil},
		{3, []comm.Option{comm.WithLink(nil)}}, // so that children are made through the engine
	} {
		t.Run(fmt.Sprint(c.size, " ranks"), func(t *testing.T) {
			t.Parallel()
			devices, err := segalloc.OpenAll(segalloc.Host, c.size)
			require.NoError(t, err)
			comms, err := New(t.Context(), devices.Hooks(), append(c.options, comm.WithTimeout(time.Minute))...)
			require.NoError(t, err)
			var wg sync.WaitGroup
			for _, c := range comms {
				wg.Go(func() { t.Run(c.Name(), func(t *testing.T) { commtest.Run(t, c) }) })
			}
			wg.Wait()
			assert.NoError(t, devices.Close())
			for _, h := range devices.Hooks() {
				assert.Equal(t, h.Stats().Registrations, h.Stats().Deregistrations)
			}
		})
	}
}
