package alloc_test

import (
	"os"
	"testing"

	"github.com/segalloc/segalloc/alloc"
)

func TestMain(m *testing.M) {
	_ = os.Unsetenv(alloc.ConfVariable) // The tests expect the defaults, whatever the user has set.
	m.Run()
}
