package main

import (
	"bytes"
	"context"
	"debug/buildinfo"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/version"
)

type platform struct{ os, arch string }

// command is the command, built for one platform. All that is said of it is read from the binary.
type command struct {
	version.Build
	binary []byte
	time   time.Time // the commit's
	glibc  string    // the oldest that it runs on, if it asks for any
}

func (p platform) build(ctx context.Context) (*command, error) {
	dir, err := os.MkdirTemp("", "segalloc-dist")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // the binary has been read
	// Only this machine has a C compiler for itself, and only Linux gains by one.
	cgo := "0"
	if p == (platform{"linux", runtime.GOARCH}) && version.Current().NVML {
		cgo = "1"
	}
	path := filepath.Join(dir, "segalloc")
	cmd := exec.CommandContext(ctx, "go", "build", "-trimpath", "-buildvcs=auto", "-ldflags=-s -w", "-o", path, "./cmd/segalloc")
	cmd.Env = append(os.Environ(), "GOOS="+p.os, "GOARCH="+p.arch, "GOAMD64=v1", "GOARM64=v8.0", "GOWORK=off", "CGO_ENABLED="+cgo)
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return nil, err
	}
	binary, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return examine(binary)
}

func examine(binary []byte) (*command, error) {
	info, err := buildinfo.Read(bytes.NewReader(binary))
	if err != nil {
		return nil, err
	}
	c := &command{Build: version.Of(info), binary: binary, time: time.Unix(0, 0)}
	for _, s := range info.Settings {
		if s.Key == "vcs.time" {
			if c.time, err = time.Parse(time.RFC3339, s.Value); err != nil {
				return nil, err
			}
		}
	}
	if c.OS != "linux" {
		return c, nil
	}
	f, err := elf.NewFile(bytes.NewReader(binary))
	if err != nil {
		return nil, err
	}
	symbols, err := f.ImportedSymbols()
	c.glibc = newestGlibc(symbols)
	return c, err
}

// newestGlibc returns the latest release that one of the symbols is from, or "".
func newestGlibc(symbols []elf.ImportedSymbol) string {
	var newest []int
	for _, s := range symbols {
		v := make([]int, 2)
		if _, err := fmt.Sscanf(s.Version, "GLIBC_%d.%d", &v[0], &v[1]); err == nil && slices.Compare(v, newest) > 0 {
			newest = v
		}
	}
	if newest == nil {
		return ""
	}
	return fmt.Sprintf("%d.%d", newest[0], newest[1])
}

// traits says what someone who chooses an archive must know.
func (c *command) traits() string {
	text := "no NVML"
	if c.NVML {
		text = "with NVML"
	}
	if c.glibc != "" {
		text += "; needs glibc " + c.glibc + " or later"
	} else if c.OS == "linux" {
		text += "; needs glibc" // for its loader, through which the driver and NCCL come
	}
	return text
}
