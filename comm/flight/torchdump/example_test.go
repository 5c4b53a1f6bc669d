package torchdump_test

import (
	"bytes"
	"fmt"
	"log"
	"os"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/flight/torchdump"
)

// One of four ranks skipped a collective, and PyTorch's watchdog wrote a dump on each.
func ExampleConvert() {
	var files []*torchdump.File
	for rank := range 4 {
		path := fmt.Sprintf("testdata/skipped/nccl_trace_rank_%d.gz", rank)
		data, err := os.ReadFile(path)
		if err != nil {
			log.Fatal(err)
		}
		file, err := torchdump.Read(bytes.NewReader(data), path)
		if err != nil {
			log.Fatal(err)
		}
		files = append(files, file)
	}
	dumps, _, err := torchdump.Convert(files...)
	if err != nil {
		log.Fatal(err)
	}
	cause := flight.Analyze(dumps...).Findings[0]
	fmt.Println(cause.Kind, cause.Suspects)
	// Output: mismatch [1]
}
