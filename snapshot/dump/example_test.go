package dump_test

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"syscall"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot/dump"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ExampleOnOOM() {
	dir := must(os.MkdirTemp("", "dumps"))
	mem := must(segalloc.Open(segalloc.Sim, 0, alloc.WithHistory(100_000), alloc.WithStacks(), alloc.WithLimit(device.GiB)))
	stop := must(dump.OnOOM(mem, dump.WithDir(dir), dump.WithNotify(func(path string, err error) {
		for _, e := range must(snapfile.ReadFile(must(path, err))).Traces[0].Events {
			fmt.Println(e.Action, e.Size)
		}
	})))

	must(mem.Alloc(600*device.MiB, nil))
	_, _ = mem.Alloc(600*device.MiB, nil) // the error names the file

	stop()
	fmt.Println(mem.Close(), os.RemoveAll(dir))
	// Output:
	// segment_alloc 600 MiB
	// alloc 600 MiB
	// oom 600 MiB
	// <nil> <nil>
}

func ExampleOnSignal() {
	mem := must(segalloc.Open(segalloc.Auto, 0, alloc.WithHistory(100_000)))
	stop := must(dump.OnSignal(mem, syscall.SIGUSR1, dump.WithDir("dumps")))
	defer stop()
	// Now `kill -USR1 PID` writes a file.
}

func ExampleHandler() {
	mem := must(segalloc.Open(segalloc.Auto, 0, alloc.WithHistory(100_000)))
	mux := http.NewServeMux()
	mux.Handle("/debug/segalloc", dump.Handler(mem))
	// segalloc dump localhost:6060/debug/segalloc
	log.Print(http.ListenAndServe("localhost:6060", mux))
}
