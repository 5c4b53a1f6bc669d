package group

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/segalloc/segalloc/comm/job"
)

// configure sets NCCL's variables, which it reads once, for a machine with so many GPUs.
// NCCL refuses two ranks on one GPU unless it takes them for separate hosts.
func configure(env job.Env, gpus int) (posing bool, err error) {
	master, _ := netip.ParseAddrPort(env.Master)
	if env.LocalSize == env.Size || master.Addr().IsLoopback() { // all ranks are on this machine
		err = keepOnLoopback()
	}
	if posing = max(env.LocalSize, env.LocalRank+1) > gpus; posing {
		err = errors.Join(err, os.Setenv("NCCL_HOSTID", fmt.Sprint("rank", env.Rank)))
	}
	return posing, err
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
