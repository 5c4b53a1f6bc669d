//go:build !linux

package launch

import (
	"context"
	"os/exec"
)

// startTethered starts cmd. Only Linux can tie its life to this process's.
func startTethered(cmd *exec.Cmd) (release func(), err error) { return func() {}, cmd.Start() }

// onlyZombies is for systems that may leave orphans uncollected, which macOS does not.
func onlyZombies(int) bool { return false }

// orphans does nothing here. Only Linux lets a process adopt the descendants that have left their process group.
type orphans struct{}

func adoptOrphans() (o *orphans, stop func()) { return nil, func() {} }

func (*orphans) except(start func() (pid int)) { start() }

func (*orphans) end(context.Context) {}
