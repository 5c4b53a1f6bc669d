package comm

import (
	"github.com/segalloc/segalloc/comm/internal/ncclenv"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
)

// MayUseNVLS reports whether NCCL may use NVLink SHARP on a device: it has
// multicast, and NCCL_NVLS_ENABLE is not 0.
//
// NVLS binds the ranks' registered segments to each other, and ranks that pair them
// differently from one call to the next can hang. So there, a communicator registers
// lockstep pools only, unless it is made from [hooks.Hooks.WithAllPools].
// Collectives on other memory work, through NCCL's own buffers.
func MayUseNVLS(info device.Info) bool {
	return info.Multicast && !ncclenv.IsOff("NCCL_NVLS_ENABLE")
}

// heedNVLS returns the hooks that a communicator is to attach through.
func heedNVLS(h *hooks.Hooks, name string) *hooks.Hooks {
	a := h.Allocator()
	if !MayUseNVLS(a.Device().Info()) {
		return h
	}
	h, restricted := friend.Of(h).InLockstep()
	if restricted {
		a.Logger().Warn("NVLS may be used, so only lockstep pools are registered", "communicator", name,
			"to_register_all", "set NCCL_NVLS_ENABLE=0, or use Hooks.WithAllPools")
	} else {
		a.Logger().Warn("NVLS may be used and all pools are registered, so ranks that place blocks differently can hang", "communicator", name)
	}
	return h
}
