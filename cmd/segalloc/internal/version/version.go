// Package version says what a build of the command is, from what Go recorded in it.
package version

import (
	"cmp"
	"regexp"
	"runtime/debug"
	"strings"
)

// Unknown is the version of a build that has none: by go run, without git, or with -buildvcs=false.
const Unknown = "devel"

// Build describes one binary.
type Build struct {
	Version string `json:"version"`
	// Commit is the first 12 digits of the commit's hash. Go records none for a tag that go install fetched.
	Commit string `json:"commit,omitempty"`
	// Modified says that the checkout had changes on top of Commit.
	Modified bool   `json:"modified"`
	Go       string `json:"go"`
	OS       string `json:"os"`
	Arch     string `json:"arch"`
	// NVML says that the binary can load NVML, whether or not the machine has it. Only a build for Linux with cgo can.
	// Without NVML, an out-of-memory error does not name the other processes on the GPU, and doctor skips the
	// check for NVLink between machines.
	NVML bool `json:"nvml"`
}

// pseudoVersion matches the time and the commit with which Go names a version that has no tag.
var pseudoVersion = regexp.MustCompile(`[-.]\d{14}-([0-9a-f]{12})$`)

// Current describes the running binary.
func Current() Build {
	info, _ := debug.ReadBuildInfo()
	return describe(cmp.Or(info, &debug.BuildInfo{}))
}

func describe(info *debug.BuildInfo) Build {
	settings := map[string]string{}
	for _, s := range info.Settings {
		settings[s.Key] = s.Value
	}
	b := Build{
		Version:  info.Main.Version,
		Commit:   settings["vcs.revision"],
		Modified: settings["vcs.modified"] == "true",
		Go:       info.GoVersion,
		OS:       settings["GOOS"],
		Arch:     settings["GOARCH"],
		NVML:     settings["GOOS"] == "linux" && settings["CGO_ENABLED"] == "1",
	}
	if !strings.HasPrefix(b.Version, "v") {
		b.Version = Unknown
	}
	if named := pseudoVersion.FindStringSubmatch(b.Version); named != nil {
		b.Commit = named[1]
	}
	b.Commit = b.Commit[:min(len(b.Commit), 12)]
	return b
}
