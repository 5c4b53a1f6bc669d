package autodump

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot"
)

const lastSignal = 64

// mostSignalFiles bounds the files of a program that is sent a signal again and again.
const mostSignalFiles = 16

// unusable are the signals that cannot be caught, and those that the runtime keeps for itself.
// It preempts goroutines with SIGURG, so dumps on that would fill the disk.
var unusable = []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGPROF, syscall.SIGURG}

// OnSignal writes a snapshot when the process gets sig, until stop is called.
func OnSignal(src Source, sig os.Signal, c Config) (stop func(), err error) {
	if n, ok := sig.(syscall.Signal); !ok || n <= 0 || n > lastSignal || slices.Contains(unusable, n) {
		return func() {}, fmt.Errorf("dump: %w: cannot dump on the signal %v; choose one such as SIGUSR1", alloc.ErrInvalid, sig)
	}
	d, err := newDumper(src, c, "signal", mostSignalFiles)
	if err != nil {
		return func() {}, err
	}
	signals := make(chan os.Signal, 1) // those that come during a dump make one more
	signal.Notify(signals, sig)
	go d.dumpOnEach(signals, src.Snapshot)
	return sync.OnceFunc(func() {
		d.stop()
		signal.Stop(signals)
		close(signals)
	}), nil
}

// dumpOnEach writes a snapshot for each signal. It takes the next signal only when the last file
// is written, because the dumper refuses to begin a dump behind a write that is overdue.
func (d *dumper) dumpOnEach(signals <-chan os.Signal, take func() *snapshot.Snapshot) {
	for range signals {
		d.dump(take)
		d.awaitWrite()
	}
}
