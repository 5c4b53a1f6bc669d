package group

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/job"
)

// chooseNetwork keeps NCCL on loopback if all ranks are on this machine.
func chooseNetwork(env job.Env) error {
	master, _ := netip.ParseAddrPort(env.Master)
	if env.LocalSize == env.Size || master.Addr().IsLoopback() {
		return keepOnLoopback()
	}
	return nil
}

// poseIfSharing has this rank pose as a host of its own if another rank has the same GPU, which
// NCCL refuses within a host. Every rank calls it, before NCCL makes a communicator.
//
// The ranks compare their GPUs' UUIDs. Counting would not do: a launcher may show each rank
// only its own GPU, and ranks that pose as separate hosts lose NVLink.
func poseIfSharing(ctx context.Context, link comm.Link, gpu [16]byte) (posing bool, err error) {
	members := make([]int, link.Size())
	for i := range members {
		members[i] = i
	}
	gpus, err := link.Meet(ctx, "gpus", members, 0, gpu[:])
	if err != nil {
		return false, err
	}
	for rank, other := range gpus {
		if rank != link.Rank() && bytes.Equal(other, gpu[:]) {
			return true, os.Setenv("NCCL_HOSTID", fmt.Sprint("rank", link.Rank()))
		}
	}
	return false, nil
}

// keepOnLoopback keeps NCCL off the network, unless the user has said otherwise.
func keepOnLoopback() error {
	return errors.Join(setDefault("NCCL_SOCKET_IFNAME", "lo"), setDefault("NCCL_IB_DISABLE", "1"))
}

func setDefault(name, value string) error {
	if os.Getenv(name) != "" {
		return nil
	}
	return os.Setenv(name, value)
}
