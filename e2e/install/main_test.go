// Package install_test tests the project as users get it: from a git URL, and from the archives.
// A repository in a temporary directory stands in for github.com.
package install_test

import (
	"testing"

	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
