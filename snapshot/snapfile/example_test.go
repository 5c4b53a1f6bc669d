package snapfile_test

import (
	"fmt"
	"os"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func ExampleReadFile() {
	snap, err := snapfile.ReadFile("testdata/oom.pickle")
	if err != nil {
		fmt.Println(err)
		return
	}
	seg := snap.Segments[0]
	fmt.Println(snap.Source, len(snap.Segments), "segments; the first has", seg.Bytes(snapshot.Allocated), "of", seg.Size, "in use")
	// Output: pytorch 4 segments; the first has 30 MiB of 400 MiB in use
}

func ExampleWrite() {
	snap := &snapshot.Snapshot{Source: snapshot.Segalloc}
	if err := snapfile.Write(os.Stdout, snap, snapfile.FormatOf("empty.json")); err != nil {
		fmt.Println(err)
	}
	// Output: {"segalloc":{"version":1,"source":"segalloc","devices":[],"dropped_events":[]},"segments":[],"device_traces":[[]]}
}
