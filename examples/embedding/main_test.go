package main

import (
	"testing"

	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func Example() {
	main()
	// Output: [[7 18.5] [7 18.5]]
}
