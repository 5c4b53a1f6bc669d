//go:build !linux

package launch

import "os/exec"

// startTethered starts cmd. Only Linux can tie its life to this process's.
func startTethered(cmd *exec.Cmd) (release func(), err error) { return func() {}, cmd.Start() }

// onlyZombies is for systems that may leave orphans uncollected, which macOS does not.
func onlyZombies(int) bool { return false }
