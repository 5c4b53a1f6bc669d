package main

import (
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/contrib/gomlx/xla/internal/xlatest"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func checkRun(t *testing.T, backend segalloc.Backend, plugin string) {
	var out strings.Builder
	require.NoError(t, run(backend, plugin, log.New(&out, "", 0)))
	for _, want := range []string{
		"at the same address, 1024 bytes into",
		"as written: all 30000 products are right, from [2 6 12]",
		"after a change to one block: all 30000 products are right, from [1000 1503 2008]",
		"after both were freed: all 30000 products are right",
		"with the views closed, 0 B is reserved",
	} {
		assert.Contains(t, out.String(), want)
	}
}

func TestOnAFakePlugin(t *testing.T) { checkRun(t, segalloc.Host, xlatest.Fake(t)) }
