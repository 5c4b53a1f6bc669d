package whatif

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

// capacity is that of the simulated device: more than any real one, so that only the limit counts.
const capacity = 1 << 46

// simulated is segalloc's allocator on a simulated device.
type simulated struct {
	*alloc.Allocator
	streams []*alloc.Stream
	pools   []*alloc.Pool
	blocks  []alloc.Block
}

func newSimulated(s *Script, setup Setup, limit Limit) (*simulated, error) {
	config := sim.Config{Capacity: capacity}
	if setup.Recorded && setup.Policy != alloc.Torch && s.capacity > limit.Bytes { // The sizes of its pages depended on the device's.
		config.Capacity = s.capacity
	}
	dev, err := sim.Open(config)
	if err != nil {
		return nil, err
	}
	if s.whole {
		setup.Tuning = setup.Tuning.With(KeyPages, "False")
	}
	a, err := alloc.New(dev, alloc.WithDefaults(),
		alloc.WithConf(setup.Tuning.placement(limit)), alloc.WithPolicy(setup.Policy), alloc.WithLimit(limit.Bytes))
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	m := &simulated{a, []*alloc.Stream{a.DefaultStream()}, []*alloc.Pool{a.DefaultPool()}, make([]alloc.Block, s.slots)}
	err = a.DefaultPool().SetLimit(max(s.pools[0].Limit, 0))
	for len(m.streams) < len(s.streams) && err == nil {
		var stream *alloc.Stream
		stream, err = a.NewStream()
		m.streams = append(m.streams, stream)
	}
	for i := 1; i < len(s.pools) && err == nil; i++ {
		options := []alloc.PoolOption{alloc.PoolLimit(max(s.pools[i].Limit, 0))}
		if own, err := alloc.ParsePolicy(s.pools[i].Policy); err == nil {
			options = append(options, alloc.PoolPolicy(own))
		}
		var pool *alloc.Pool
		pool, err = a.NewPool(fmt.Sprint("pool ", i), options...)
		m.pools = append(m.pools, pool)
	}
	if err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (m *simulated) alloc(o op) (fits bool, err error) {
	m.blocks[o.slot], err = m.pools[o.pool].Alloc(o.size, m.streams[o.stream])
	if errors.Is(err, alloc.ErrOutOfMemory) {
		return false, nil
	}
	return err == nil, err
}

func (m *simulated) free(slot int32) error            { return m.Free(m.blocks[slot]) }
func (m *simulated) empty() error                     { return m.EmptyCache() }
func (m *simulated) setLimit(limit device.Size) error { return m.SetLimit(limit) }
func (m *simulated) reserved() device.Size            { return m.Stats().ReservedBytes.All.Current }
func (m *simulated) close() error                     { return errors.Join(m.Close(), m.Device().Close()) }

func (m *simulated) takePeak() device.Size {
	defer m.ResetPeakStats()
	return m.Stats().ReservedBytes.All.Peak
}
