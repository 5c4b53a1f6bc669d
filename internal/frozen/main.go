// Command frozen lists what users may rely on: the module's exported declarations,
// and the command's flags and JSON fields, one a line.
// Its test holds the code to the list in api.txt.
//
//	go run ./internal/frozen > internal/frozen/api.txt
package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
)

func main() {
	lines, err := list(context.Background())
	if err == nil {
		_, err = fmt.Println(strings.Join(lines, "\n"))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "frozen:", err)
		os.Exit(1)
	}
}

func list(ctx context.Context) ([]string, error) {
	lines, err := commands(ctx)
	if err != nil {
		return nil, err
	}
	packages, err := load(ctx)
	if err != nil {
		return nil, err
	}
	for _, p := range packages {
		lines = append(lines, declarations(p)...)
	}
	slices.Sort(lines)
	return lines, nil
}
