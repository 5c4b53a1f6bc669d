package launch

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// orphans are the descendants of the ranks whose parents have exited. The kernel makes them children of
// the launcher, which can so find and end even those that have left their rank's process group.
type orphans struct {
	// mu is held while a rank starts, so that a rank is never taken for an orphan.
	mu sync.Mutex
	// others holds the children that someone else waits for: the ranks, and those that the launcher had before.
	others map[int]bool
}

// adoptOrphans makes this process the parent of all orphans among its descendants, and collects those that exit, until stop is called.
func adoptOrphans() (o *orphans, stop func()) {
	o = &orphans{others: map[int]bool{}}
	for _, p := range processes() {
		if p.parent == os.Getpid() {
			o.others[p.pid] = true
		}
	}
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) // A sandbox may refuse. The job still runs, and its process groups are ended.
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	var collector sync.WaitGroup
	collector.Go(func() {
		for range exits {
			o.signal(func(int) syscall.Signal { return 0 })
		}
	})
	return o, func() {
		signal.Stop(exits)
		close(exits)
		collector.Wait()
		_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
	}
}

// except calls start, which starts a child that is no orphan and returns its process ID.
func (o *orphans) except(start func() (pid int)) {
	if o == nil {
		start()
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.others[start()] = true
}

// signal collects the orphans that have exited, and sends each of the others the signal that choose gives for it.
// It reports whether it found any orphan that had exited or that it may signal.
func (o *orphans) signal(choose func(pid int) syscall.Signal) (found bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, p := range processes() {
		// The launcher's own process group has only the descendants of its earlier children.
		if p.parent != os.Getpid() || o.others[p.pid] || p.group == syscall.Getpgrp() {
			continue
		}
		if collected, _ := syscall.Wait4(p.pid, nil, syscall.WNOHANG, nil); collected == p.pid || syscall.Kill(p.pid, choose(p.pid)) == nil {
			found = true
		}
	}
	return found
}

// end sends each orphan SIGTERM, and SIGKILL once grace has ended. It returns when none is left.
// The children of an orphan become orphans as it exits, so this reaches every descendant.
func (o *orphans) end(grace context.Context) {
	if o == nil {
		return
	}
	asked := map[int]bool{}
	next := func(pid int) syscall.Signal {
		switch {
		case grace.Err() != nil:
			return syscall.SIGKILL
		case asked[pid]:
			return syscall.SIGCONT // A stopped process would not act on SIGTERM.
		}
		asked[pid] = true
		return syscall.SIGTERM
	}
	for pause := time.Millisecond; o.signal(next); pause = min(2*pause, longestPause) {
		time.Sleep(pause)
	}
}
