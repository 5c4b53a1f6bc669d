package launch

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// startTethered starts cmd so that the kernel kills its process group when this process ends.
//
// The parent-death signal reaches only the child, which may be a wrapper. So the group also
// inherits a pipe that nobody writes to, set to raise SIGKILL when our end closes.
func startTethered(cmd *exec.Cmd) (release func(), err error) {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close() //nolint:errcheck // nothing was written
	// ExtraFiles would make it descriptor 3, which the user may be passing on, and which scripts reuse.
	if inherited, err := unix.FcntlInt(theirs.Fd(), unix.F_DUPFD, 100); err == nil {
		defer unix.Close(inherited) //nolint:errcheck // nothing was written
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	for _, setting := range [][2]int{{unix.F_SETOWN, -cmd.Process.Pid}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
		if _, err := unix.FcntlInt(theirs.Fd(), setting[0], setting[1]); err != nil {
			break // a sandbox may refuse, which leaves the parent-death signal
		}
	}
	return func() { _ = ours.Close() }, nil
}

// onlyZombies reports whether all of a process group have exited. A container's
// first process may never collect orphans, and they stay in the group until it does.
func onlyZombies(group int) bool {
	all := processes()
	return len(all) > 0 && !slices.ContainsFunc(all, func(p process) bool { return p.group == group && !p.exited })
}

// process is what /proc says of one.
type process struct {
	pid, parent, group int
	exited             bool
}

func processes() (all []process) {
	files, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, file := range files {
		stat, _ := os.ReadFile(file) // The process may be gone by now.
		var p process
		var state string
		// The command's name comes second, in parentheses, and may hold any character.
		_, errHead := fmt.Sscan(string(stat), &p.pid)
		_, errTail := fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &p.parent, &p.group)
		if errHead == nil && errTail == nil {
			p.exited = state == "Z"
			all = append(all, p)
		}
	}
	return all
}
