package viewer_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/snapshot/viewer"
)

func ExampleWrite() {
	file, err := os.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		log.Fatal(err)
	}
	snap, err := snapfile.Read(bytes.NewReader(file))
	if err != nil {
		log.Fatal(err)
	}
	var page bytes.Buffer // or a file, or an http.ResponseWriter
	if err := viewer.Write(context.Background(), &page, snap, viewer.Options{Title: "oom.pickle"}); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.15s\n", page.Bytes())
	// Output: <!doctype html>
}
