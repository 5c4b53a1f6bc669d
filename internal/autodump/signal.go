package autodump

import (
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/segalloc/segalloc/alloc"
)

// OnSignal writes a snapshot when the process gets sig, until stop is called.
func OnSignal(src Source, sig os.Signal, c Config) (stop func(), err error) {
	if n, ok := sig.(syscall.Signal); !ok || n <= 0 || n == syscall.SIGKILL || n == syscall.SIGSTOP {
		return func() {}, fmt.Errorf("dump: %w: the signal %v cannot be caught", alloc.ErrInvalid, sig)
	}
	d, err := newDumper(src, c, "signal")
	if err != nil {
		return func() {}, err
	}
	signals := make(chan os.Signal, 1) // those that come during a dump make one more
	signal.Notify(signals, sig)
	go func() {
		for range signals {
			if d.begin() {
				d.write(src.Snapshot())
			}
		}
	}()
	return sync.OnceFunc(func() {
		d.stop()
		signal.Stop(signals)
		close(signals)
	}), nil
}
