package manual_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot/dump"
)

func Example_snapshots() {
	dir, err := os.MkdirTemp("", "snapshots")
	check(err)
	mux := http.NewServeMux()

	mem, err := segalloc.Open(segalloc.Auto, 0, alloc.WithHistory(100_000), alloc.WithStacks())
	check(err)
	check(mem.Dump(filepath.Join(dir, "now.pickle")))
	stopOnOOM, err := dump.OnOOM(mem, dump.WithDir(dir))
	check(err)
	stopOnSignal, err := dump.OnSignal(mem, syscall.SIGUSR1, dump.WithDir(dir))
	check(err)
	mux.Handle("/debug/segalloc", dump.Handler(mem))

	stopOnOOM()
	stopOnSignal()
	files, err := os.ReadDir(dir)
	check(err)
	fmt.Println(files[0].Name())
	check(mem.Close())
	check(os.RemoveAll(dir))
	// Output: now.pickle
}
