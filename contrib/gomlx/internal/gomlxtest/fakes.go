//go:build !gpu

package gomlxtest

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// OnGPU says whether the driver is real, so that kernels compute.
const OnGPU = false

var (
	//go:embed testdata/driver.c
	driverSource []byte
	//go:embed testdata/plugin.c
	pluginSource []byte
)

// Main builds the fakes, and runs a package's tests with variables that have their child processes load them.
// The fakes go in the temporary directory, which the caller removes.
func Main(m *testing.M) {
	if !IsChild() {
		if err := buildFakes(os.TempDir()); err != nil {
			panic(fmt.Errorf("building the fakes: %w", err))
		}
	}
	m.Run()
}

func buildFakes(dir string) error {
	headers, err := exec.Command("go", "list", "-f", "{{.Dir}}", "github.com/gomlx/go-xla/pjrt").Output()
	if err != nil {
		return err
	}
	driver, plugin := filepath.Join(dir, "libcuda.so.1"), filepath.Join(dir, "fake_cuda_plugin.so")
	return errors.Join(
		compile(driverSource, driver),
		compile(pluginSource, plugin, "-I", strings.TrimSpace(string(headers)), "-Wl,-z,relro,-z,now"),
		os.Symlink(driver, filepath.Join(dir, "libcublas.so.13")),
		os.Setenv("LD_LIBRARY_PATH", dir),
		os.Setenv(PluginVariable, plugin),
	)
}

func compile(source []byte, path string, flags ...string) error {
	cc := exec.Command("cc", append(flags, "-std=gnu11", "-shared", "-fPIC", "-Wall", "-Werror", "-o", path, "-x", "c", "-")...)
	cc.Stdin = bytes.NewReader(source)
	if output, err := cc.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return nil
}
