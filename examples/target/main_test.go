package main

import (
	"testing"

	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func Example() {
	main()
	// Output:
	// segment_alloc 64 MiB
	// register segment 1
	// segment_free 64 MiB
	// deregister segment 1
}
