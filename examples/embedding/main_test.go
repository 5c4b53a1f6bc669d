package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func Example() {
	main()
	// Output: [[7 18.5] [7 18.5]]
}

func read(t *testing.T, name string) string {
	text, err := os.ReadFile(name)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\t", "")
}

func TestTheGuideQuotesThisProgram(t *testing.T) {
	program := read(t, "tensor.go") + read(t, "ops.go") + read(t, "main.go") + read(t, "address_test.go") + read(t, "share_linux_test.go")
	listings := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, "../../docs/embedding.md"), -1)
	require.NotEmpty(t, listings)
	for _, listing := range listings {
		assert.Contains(t, program, listing[1])
	}
}
