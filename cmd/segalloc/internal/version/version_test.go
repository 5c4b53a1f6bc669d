package version

import (
	"errors"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/topology"
)

func TestEachWayOfBuilding(t *testing.T) {
	const commit, pseudo = "0123456789ab", "v0.0.0-20260102030405-0123456789ab"
	const git = "vcs.revision=" + commit + "cdef0123456789abcdef01234567"
	for name, c := range map[string]struct {
		version, settings string
		want              Build
	}{
		"go install of a commit":      {pseudo, "", Build{Version: pseudo, Commit: commit}},
		"go install after a tag":      {"v1.2.4-0.20260102030405-" + commit, "", Build{Version: "v1.2.4-0.20260102030405-" + commit, Commit: commit}},
		"go install of a tag":         {"v1.2.3", "", Build{Version: "v1.2.3"}},
		"a checkout of a tag":         {"v1.2.3", git + " vcs.modified=false", Build{Version: "v1.2.3", Commit: commit}},
		"a checkout with changes":     {pseudo + "+dirty", git + " vcs.modified=true", Build{Version: pseudo + "+dirty", Commit: commit, Modified: true}},
		"go run":                      {"(devel)", "", Build{Version: "devel"}},
		"Linux with cgo has NVML":     {"", "GOOS=linux GOARCH=arm64 CGO_ENABLED=1", Build{Version: "devel", OS: "linux", Arch: "arm64", NVML: true}},
		"Linux without cgo has none":  {"", "GOOS=linux CGO_ENABLED=0", Build{Version: "devel", OS: "linux"}},
		"macOS has none with cgo too": {"", "GOOS=darwin CGO_ENABLED=1", Build{Version: "devel", OS: "darwin"}},
	} {
		info := debug.BuildInfo{Main: debug.Module{Version: c.version}}
		for setting := range strings.FieldsSeq(c.settings) {
			key, value, _ := strings.Cut(setting, "=")
			info.Settings = append(info.Settings, debug.BuildSetting{Key: key, Value: value})
		}
		assert.Equal(t, c.want, describe(&info), name)
	}
}

func TestCurrentAgreesWithTheBinary(t *testing.T) {
	b := Current()
	assert.Equal(t, []string{runtime.Version(), runtime.GOOS, runtime.GOARCH}, []string{b.Go, b.OS, b.Arch})
	// A build with NVML sees that this is no GPU before it looks for the library.
	_, err := topology.Processes(device.Info{})
	assert.Equal(t, !errors.Is(err, topology.ErrNoNVML), b.NVML)
}
