package local

import (
	"testing"

	"github.com/segalloc/segalloc/internal/tidy"
)

func TestMain(m *testing.M) { tidy.Main(m) }
