// Package viewer_test tests the viewer's page in Chromium: as package viewer writes it, and as the command serves it.
package viewer_test

import (
	"testing"

	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
