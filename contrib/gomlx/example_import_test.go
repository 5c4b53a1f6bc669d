package gomlx_test

import (
	"fmt"
	"log"

	"github.com/gomlx/compute"
)

import _ "github.com/segalloc/segalloc/contrib/gomlx"

// The import is all that a program needs.
func Example() {
	backend, err := compute.NewWithConfig("cuda")
	if err != nil {
		log.Fatal(err)
	}
	defer backend.Finalize()
	fmt.Println(backend.Description())
}
