package nccl

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

// cluster is four ranks on GPUs with multicast, and a model of what NCCL does with their buffers in an NVLS all-reduce.
type cluster struct {
	version       Version
	noMulticast   bool
	sharedProcess bool // Ranks 0 and 1 are in one.
	machines      int  // The ranks are spread evenly over so many, or are on one.
	fabric        bool
	env           map[string]string
	hooks         func(rank int, h *hooks.Hooks, lockstep *alloc.Pool) *hooks.Hooks

	ranks    []*process
	pools    []*alloc.Pool
	partners map[record][]record // This has the records that each was last bound together with.
	hung     bool
	zeroCopy bool
}

const clusterSize = 4

// record is NCCL's registration of one rank's buffer. Its address is 0 if the buffer has none.
type record struct {
	rank int
	addr device.Ptr
}

func (c *cluster) start(t *testing.T) {
	for name, value := range c.env {
		t.Setenv(name, value)
	}
	c.partners = map[record][]record{}
	offered, arrived := make([][]byte, clusterSize), new(sync.WaitGroup)
	arrived.Add(clusterSize)
	for range clusterSize {
		f, h := newFake(t, c.version), newHooksOn(t, sim.Config{Multicast: !c.noMulticast})
		f.gather = func(_ context.Context, e *engine, mine []byte) ([][]byte, error) {
			offered[e.rank] = c.place(t, e.rank, mine)
			arrived.Done()
			arrived.Wait()
			return offered, nil
		}
		pool, err := h.Allocator().NewPool("lockstep", alloc.Lockstep())
		require.NoError(t, err)
		c.ranks, c.pools = append(c.ranks, &process{fakeNCCL: f, hooks: h}), append(c.pools, pool)
	}
	id, err := c.ranks[0].NewUniqueID()
	require.NoError(t, err)
	each(t, c.ranks, func(rank int, p *process) (err error) {
		h := p.hooks
		if c.hooks != nil {
			h = c.hooks(rank, h, c.pools[rank])
		}
		p.comm, err = p.Create(t.Context(), h, id, rank, clusterSize)
		return err
	})
}

// place changes a rank's offer to that of its process and its machine.
func (c *cluster) place(t *testing.T, rank int, encoded []byte) []byte {
	var o offer
	_, err := binary.Decode(encoded, binary.LittleEndian, &o)
	assert.NoError(t, err)
	o.Machine = identityOf(fmt.Sprint(rank * max(c.machines, 1) / clusterSize))
	if !c.sharedProcess || rank > 1 {
		o.Process = identityOf(fmt.Sprint(rank))
	}
	if c.fabric {
		o.Fabric = device.Fabric{Cluster: [16]byte{1}}
	}
	encoded, err = binary.Append(nil, binary.LittleEndian, o)
	assert.NoError(t, err)
	return encoded
}

// binds reports whether NCCL binds user buffers to multicast in the way that can hang.
func (c *cluster) binds() bool {
	inProcess := c.version >= 22800 && c.env["NCCL_SINGLE_PROC_MEM_REG_ENABLE"] == "1"
	return c.version < 23203 && !c.noMulticast && c.env["NCCL_NVLS_ENABLE"] != "0" &&
		!c.fabric && c.machines < clusterSize && (!c.sharedProcess || inProcess)
}

// allReduce runs an all-reduce on a block of each rank's. NCCL hangs if only some ranks have a record. Where it binds, each rank
// also judges from its own record whether to bind again, and NCCL hangs if only some do.
func (c *cluster) allReduce(t *testing.T, blocks []alloc.Block) {
	records := make([]record, clusterSize)
	for rank, p := range c.ranks {
		b := blocks[rank]
		require.NoError(t, finish(p.comm.AllReduce(t.Context(), b, b, comm.Float32, comm.Sum, nil)))
		records[rank] = record{rank, p.recordOf(b.Ptr())}
	}
	registered, rebinding := 0, 0
	for _, r := range records {
		if r.addr != 0 {
			registered++
		}
		if !slices.Equal(c.partners[r], records) {
			rebinding++
		}
		c.partners[r] = records
	}
	c.zeroCopy = registered == clusterSize
	c.hung = c.hung || registered%clusterSize != 0 || c.zeroCopy && c.binds() && rebinding%clusterSize != 0
}

func finish(w *comm.Work, err error) error {
	if err != nil {
		return err
	}
	return w.Wait(context.Background())
}

// segments returns a block of each rank's, each in a segment of its own.
func (c *cluster) segments(t *testing.T, pool func(rank int) *alloc.Pool) (blocks []alloc.Block) {
	for rank := range c.ranks {
		b, err := pool(rank).Alloc(32*device.MiB, nil)
		require.NoError(t, err)
		blocks = append(blocks, b)
	}
	return blocks
}

// pairDifferently has rank 0 pass one segment each time, while the last rank goes from one to another and back.
func (c *cluster) pairDifferently(t *testing.T) {
	standard := func(rank int) *alloc.Pool { return c.ranks[rank].hooks.Allocator().DefaultPool() }
	first, second := c.segments(t, standard), c.segments(t, standard)
	for _, blocks := range [][]alloc.Block{first, slices.Concat(first[:1], second[1:]), first} {
		c.allReduce(t, blocks)
	}
}

func TestRanksRegisterAllPoolsWhereverNVLSCannotHang(t *testing.T) {
	const old = SharedGPUVersion
	allPools := func(_ int, h *hooks.Hooks, _ *alloc.Pool) *hooks.Hooks { return h.WithAllPools() }
	oneAsks := func(rank int, h *hooks.Hooks, _ *alloc.Pool) *hooks.Hooks {
		return []*hooks.Hooks{h.WithAllPools(), h}[min(rank, 1)]
	}
	inProcess := map[string]string{"NCCL_SINGLE_PROC_MEM_REG_ENABLE": "1"}
	for name, c := range map[string]struct {
		cluster
		zeroCopy, spans, hangs bool
	}{
		"a process for each GPU":            {cluster: cluster{version: old}},
		"two machines":                      {cluster: cluster{version: old, machines: 2}},
		"one rank asks for all pools":       {cluster: cluster{version: old, hooks: oneAsks}},
		"binding within a process":          {cluster: cluster{version: old, sharedProcess: true, env: inProcess}},
		"which an older version ignores":    {cluster: cluster{version: MinVersion, sharedProcess: true, env: inProcess}, zeroCopy: true},
		"two ranks in a process":            {cluster: cluster{version: old, sharedProcess: true}, zeroCopy: true},
		"no multicast":                      {cluster: cluster{version: old, noMulticast: true}, zeroCopy: true},
		"NVLS is off":                       {cluster: cluster{version: old, env: map[string]string{"NCCL_NVLS_ENABLE": "0"}}, zeroCopy: true},
		"one GPU on each machine":           {cluster: cluster{version: old, machines: clusterSize}, zeroCopy: true},
		"multi-node NVLink":                 {cluster: cluster{version: old, machines: 2, fabric: true}, zeroCopy: true},
		"every rank asks for all pools":     {cluster: cluster{version: old, hooks: allPools}, zeroCopy: true, hangs: true},
		"a new version":                     {cluster: cluster{version: SpanVersion}, zeroCopy: true, spans: true},
		"a new version, two in a process":   {cluster: cluster{version: SpanVersion, sharedProcess: true}, zeroCopy: true},
		"a new version, spans switched off": {cluster: cluster{version: SpanVersion, env: map[string]string{"NCCL_MULTI_SEGMENT_REGISTER": "0"}}, zeroCopy: true},
		"registration switched off":         {cluster: cluster{version: SpanVersion, env: map[string]string{"NCCL_LOCAL_REGISTER": "0"}}},
	} {
		t.Run(name, func(t *testing.T) {
			c.start(t)
			c.pairDifferently(t)
			assert.Equal(t, c.hangs, c.hung)
			assert.Equal(t, c.zeroCopy, c.cluster.zeroCopy)
			for _, p := range c.ranks {
				assert.Equal(t, c.spans, p.comm.TakesSpans())
			}
		})
	}
}

func TestWhereNVLSCanHangALockstepPoolIsRegisteredOnlyIfEveryRankAsks(t *testing.T) {
	for name, c := range map[string]struct {
		naming          int // This many ranks name the pool.
		added, zeroCopy bool
	}{
		"nobody asks": {}, "one rank names it": {naming: 1}, "all name it": {naming: clusterSize, zeroCopy: true}, "all add it": {added: true, zeroCopy: true},
	} {
		t.Run(name, func(t *testing.T) {
			all := &cluster{version: SharedGPUVersion, hooks: func(rank int, h *hooks.Hooks, p *alloc.Pool) *hooks.Hooks {
				if rank < c.naming {
					return h.WithPools(p)
				}
				return h
			}}
			all.start(t)
			for rank, p := range all.ranks {
				assert.ErrorIs(t, p.comm.AddPool(t.Context(), p.hooks.Allocator().DefaultPool()), alloc.ErrInvalid)
				if c.added {
					require.NoError(t, p.comm.AddPool(t.Context(), all.pools[rank]))
				}
			}
			all.pairDifferently(t)
			all.allReduce(t, all.segments(t, func(rank int) *alloc.Pool { return all.pools[rank] }))
			assert.False(t, all.hung)
			assert.Equal(t, c.zeroCopy, all.zeroCopy)
		})
	}
}

func TestLoadSwitchesOffWhatWouldGoRoundTheAgreementUnlessTheUserHasSetIt(t *testing.T) {
	const bindSize = "NCCL_NVLS_UB_SIZE"
	conf := t.TempDir() + "/nccl.conf"
	require.NoError(t, os.WriteFile(conf, []byte("# comment\r\n"+graphRegister+"=1\r\n"), 0o600))
	for name, c := range map[string]struct {
		env             map[string]string
		graphs, binding string
		registersGraphs bool
	}{
		"by default":           {graphs: "0", binding: "0"},
		"in the environment":   {map[string]string{graphRegister: "1", bindSize: "4096"}, "1", "4096", true},
		"in the user's file":   {map[string]string{"NCCL_CONF_FILE": conf}, "", "0", true},
		"the environment wins": {map[string]string{"NCCL_CONF_FILE": conf, graphRegister: "0"}, "0", "0", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("HOME", t.TempDir())
			for _, variable := range []string{graphRegister, bindSize} {
				t.Setenv(variable, "")
				require.NoError(t, os.Unsetenv(variable))
			}
			for variable, value := range c.env {
				t.Setenv(variable, value)
			}
			_, err := Load(conf + ".so")
			require.ErrorIs(t, err, ErrNotFound)
			assert.Equal(t, []string{c.graphs, c.binding}, []string{os.Getenv(graphRegister), os.Getenv(bindSize)})
			assert.Equal(t, c.registersGraphs, mayRegisterGraphs())
		})
	}
}

func TestASettingThatComesAfterTheLibraryIsNotTrusted(t *testing.T) {
	t.Setenv(graphRegister, "")
	t.Cleanup(func() { graphRegisterSetLate.Store(false) })
	require.NoError(t, setDefaults(true))
	assert.True(t, mayRegisterGraphs())

	capture := func(options ...comm.Option) error {
		h := newHooks(t)
		ranks, err := newFake(t, RevokeVersion).CreateAll(t.Context(), []*hooks.Hooks{h}, options...)
		require.NoError(t, err)
		stream, err := h.Allocator().NewStream()
		require.NoError(t, err)
		b := block(t, h)
		g, err := h.Allocator().Capture(stream, nil, func(*alloc.Graph) error {
			_, err := ranks[0].AllGather(t.Context(), b, b, stream)
			return err
		})
		if err == nil {
			require.NoError(t, g.Close())
		}
		assert.NoError(t, ranks[0].Err())
		return err
	}
	assert.NoError(t, capture(), "NCCL finds the buffers registered")
	assert.ErrorContains(t, capture(comm.NoRegistration()), "NCCL_GRAPH_REGISTER=0")
}

func TestAnAdoptedCommunicatorAssumesAProcessForEachGPU(t *testing.T) {
	for name, c := range map[string]struct {
		version Version
		size    int32
		askAll  bool
		want    comm.Registration
	}{
		"an old version": {SharedGPUVersion, 2, false, comm.RegisterAddedPools},
		"when asked":     {SharedGPUVersion, 2, true, comm.RegisterAll},
		"one rank":       {SharedGPUVersion, 1, false, comm.RegisterAll},
		"a new version":  {SpanVersion, 2, false, comm.RegisterAll},
	} {
		f, h := newFake(t, c.version), newHooksOn(t, sim.Config{Multicast: true})
		if f.comms[1] = (&fakeComm{size: c.size}); c.askAll {
			h = h.WithAllPools()
		}
		adopted, err := f.Adopt(t.Context(), h, 1)
		require.NoError(t, err)
		assert.Equal(t, c.want, adopted.Registration(), name)
		assert.False(t, adopted.TakesSpans(), name)
	}
}

// describedGPU is a GPU of which only the description is asked.
type describedGPU struct {
	gpu
	info device.Info
}

func (g describedGPU) Info() device.Info { return g.info }

func TestARankOffersItsFabricOnlyWhereNCCLCanUseIt(t *testing.T) {
	fabric := device.Fabric{Cluster: [16]byte{1}}
	for name, c := range map[string]struct {
		shares  bool
		enabled string
		err     error
		want    device.Fabric
	}{
		"in a fabric":              {shares: true, enabled: "1", want: fabric},
		"memory cannot be shared":  {enabled: "1"},
		"multi-node NVLink is off": {shares: true, enabled: "0"},
		"the query fails":          {shares: true, enabled: "1", err: assert.AnError},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("NCCL_MNNVL_ENABLE", c.enabled)
			e := &engine{lib: newFake(t, SharedGPUVersion).Library, gpu: describedGPU{info: device.Info{SharesAcrossMachines: c.shares}}}
			option := comm.WithFabric(func(device.Info) (device.Fabric, error) { return fabric, c.err })
			assert.Equal(t, c.want, e.offerFor(newHooks(t), comm.ReadOptions(option)).Fabric)
		})
	}
}
