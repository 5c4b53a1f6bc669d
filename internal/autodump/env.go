package autodump

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/segalloc/segalloc/alloc"
)

// FromEnv starts the dumps that an environment variable lists: oom, SIGUSR1 and SIGUSR2, joined by commas.
func FromEnv(src Source, variable string) (stop func(), err error) {
	var stops []func()
	stop = func() {
		for _, f := range stops {
			f()
		}
	}
	causes := strings.Fields(strings.ReplaceAll(strings.ToUpper(os.Getenv(variable)), ",", " "))
	slices.Sort(causes)
	for _, cause := range slices.Compact(causes) {
		var one func()
		switch cause {
		case "OOM":
			one, err = OnOOM(src, Config{})
		case "SIGUSR1":
			one, err = OnSignal(src, syscall.SIGUSR1, Config{})
		case "SIGUSR2":
			one, err = OnSignal(src, syscall.SIGUSR2, Config{})
		default:
			err = fmt.Errorf("%w: %.80q: list oom, SIGUSR1 or SIGUSR2, joined by commas", alloc.ErrInvalid, os.Getenv(variable))
		}
		if err != nil {
			stop()
			return func() {}, fmt.Errorf("%s: %w", variable, err)
		}
		stops = append(stops, one)
	}
	return stop, nil
}
