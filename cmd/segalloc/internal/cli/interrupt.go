package cli

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
)

// errInterrupted means that a signal ended some work, which left nothing behind.
var errInterrupted = errors.New("interrupted")

// interruptible returns a context that ends at a signal that would have ended the process. A second one does end it.
func interruptible(parent context.Context) (context.Context, context.CancelFunc) {
	signals := []os.Signal{syscall.SIGTERM}
	for _, s := range []os.Signal{os.Interrupt, syscall.SIGHUP} {
		if !signal.Ignored(s) { // as they are in the background, and under nohup
			signals = append(signals, s)
		}
	}
	ctx, release := signal.NotifyContext(parent, signals...)
	context.AfterFunc(ctx, release)
	return ctx, release
}
