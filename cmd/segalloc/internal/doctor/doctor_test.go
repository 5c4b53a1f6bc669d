package doctor_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/doctor"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/device/topology"
)

type machine struct {
	driverErr, probeErr error
	gpus                []error
	version             nccl.Version
	log                 string
	terms               nccl.Terms
	probed              []int
	fabric              device.Fabric
	fabricErr           error
}

func (m *machine) Fabric(device.Info) (device.Fabric, error) { return m.fabric, m.fabricErr }

func (m *machine) Driver() (cuda.Version, int, error) { return 13000, len(m.gpus), m.driverErr }

func (m *machine) GPU(_ context.Context, ordinal int) (device.Info, device.Size, error) {
	return device.Info{Ordinal: ordinal}, 0, m.gpus[ordinal]
}

func (m *machine) NCCL() (doctor.Library, error) {
	if m.version == 0 {
		return doctor.Library{}, nccl.ErrNotFound
	}
	return doctor.Library{Version: m.version, CanRevoke: m.version >= nccl.RevokeVersion, TermsOn: func(device.Info, int) nccl.Terms { return m.terms }}, nil
}

func (m *machine) Probe(_ context.Context, gpus []int) (string, error) {
	m.probed = gpus
	return m.log, m.probeErr
}

func TestFindings(t *testing.T) {
	const recorded, used = "register comm\n", "register comm\nrank 0 - IPC reuse buffer\n"
	one, recent := []error{nil}, nccl.SharedGPUVersion
	for name, c := range map[string]struct {
		machine machine
		ok      bool
		probed  []int
		want    string
	}{
		"one GPU":           {machine{gpus: one, version: recent, log: used}, true, []int{0, 0}, "ok    zero copy"},
		"across pages":      {machine{gpus: one, version: recent, log: used + "the probe's block spans pages"}, true, []int{0, 0}, "(two ranks on GPU 0, across pages)"},
		"two GPUs":          {machine{gpus: []error{nil, nil}, version: 22809, log: used}, true, []int{0, 1}, "(GPUs 0 and 1)"},
		"a full GPU":        {machine{gpus: []error{device.ErrOutOfMemory, nil}, version: recent, log: used}, false, []int{1, 1}, "memory is full"},
		"an unfit GPU":      {machine{gpus: []error{cuda.ErrUnavailable}, version: recent}, false, nil, "virtual memory management"},
		"hidden GPUs":       {machine{driverErr: &cuda.Error{Code: 100}, version: recent}, false, nil, "CUDA_VISIBLE_DEVICES"},
		"no NCCL":           {machine{gpus: one}, false, nil, "skip  zero copy"},
		"no revoke":         {machine{gpus: one, version: 22803, log: recorded}, true, []int{0}, "Upgrade to 2.28.7"},
		"only one rank":     {machine{gpus: one, version: 22809, log: recorded}, true, []int{0}, "warn  zero copy"},
		"switched off":      {machine{gpus: one, version: recent, log: "Skipping registration"}, false, []int{0, 0}, "NCCL_LOCAL_REGISTER"},
		"refused":           {machine{gpus: one, version: recent, log: used + "failed to IPC register"}, false, []int{0, 0}, "refused"},
		"recorded, unused":  {machine{gpus: one, version: recent, log: recorded}, false, []int{0, 0}, "copied through its own buffers"},
		"the probe crashes": {machine{gpus: one, version: recent, log: used, probeErr: errors.New("signal 11")}, false, []int{0, 0}, "signal 11"},
	} {
		r := doctor.Examine(t.Context(), &c.machine)
		assert.Equal(t, c.ok, r.OK, name)
		assert.Equal(t, c.probed, c.machine.probed, name)
		assert.Contains(t, r.String(), c.want, name)
		for _, check := range r.Checks {
			assert.Equal(t, check.Status == doctor.Failure || check.Status == doctor.Warning, check.Advice != "", "%s: advice on %s", name, check.Name)
		}
	}
}

func TestItSaysWhatIsRegisteredAndWhy(t *testing.T) {
	for want, terms := range map[string]nccl.Terms{
		"ok    registers  pages, where each rank has its own process":                  {Spans: true},
		"ok    registers  whole segments, which take more memory than pages: too old":  {Reason: "too old"},
		"warn  registers  nothing, where each rank has its own process: NVLS can hang": {Registration: comm.RegisterAddedPools, Reason: "NVLS can hang"},
		"warn  registers  nothing: switched off":                                       {Registration: comm.RegisterNothing, Reason: "switched off"},
	} {
		assert.Contains(t, doctor.Examine(t.Context(), &machine{gpus: []error{nil}, version: nccl.SpanVersion, terms: terms}).String(), want)
	}
}

func TestFabric(t *testing.T) {
	for want, m := range map[string]machine{
		"ok    fabric     no NVLink to other machines":    {},
		"ok    fabric     GPU 0 is in cluster 01000000-":  {fabric: device.Fabric{Cluster: [16]byte{1}}},
		"warn  fabric     the NVLink fabric is not ready": {fabricErr: topology.ErrFabricNotReady},
		"skip  fabric     no NVML":                        {fabricErr: topology.ErrNoNVML},
	} {
		assert.NotContains(t, doctor.Examine(t.Context(), &m).String(), "fabric", "with no GPU")
		m.gpus = []error{nil}
		assert.Contains(t, doctor.Examine(t.Context(), &m).String(), want)
	}
}
