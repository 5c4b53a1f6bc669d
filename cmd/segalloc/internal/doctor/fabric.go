package doctor

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/topology"
)

func (machine) Fabric(info device.Info) (device.Fabric, error) { return topology.Fabric(info) }

// checkFabric gives a line to each GPU that is in a fabric or should be, or else one to all.
func (r *Report) checkFabric(m Machine, gpus []device.Info) {
	const name = "fabric"
	before := len(r.Checks)
	for _, info := range gpus {
		f, err := m.Fabric(info)
		switch {
		case errors.Is(err, topology.ErrNoNVML):
			r.add(name, Skipped, err.Error(), "")
			return
		case err != nil:
			r.add(name, Warning, err.Error(), "Check that the fabric manager is running, and read the Fabric section of nvidia-smi -q.")
		case f != device.Fabric{}:
			r.add(name, OK, fmt.Sprintf("GPU %d is in %v", info.Ordinal, f), "")
		}
	}
	if len(gpus) > 0 && len(r.Checks) == before {
		r.add(name, OK, "no NVLink to other machines", "")
	}
}
