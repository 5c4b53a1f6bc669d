package main

import (
	"fmt"
	"maps"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
)

// sample is one line of Go's benchmark format.
type sample struct {
	ops     int
	metrics []metric
}

type metric struct {
	value float64
	unit  string
}

func timing(r reading, more ...metric) sample {
	return sample{r.Ops, append([]metric{{float64(r.Elapsed) / float64(r.Ops), "ns/op"}}, more...)}
}

func (s *session) print(name string, got sample) {
	line := fmt.Appendf(nil, "Benchmark%s\t%d", name, got.ops)
	for _, m := range got.metrics {
		line = fmt.Appendf(line, "\t%s %s", strconv.FormatFloat(math.Round(m.value*100)/100, 'f', -1, 64), m.unit)
	}
	_, err := s.out.Write(append(line, '\n'))
	s.note(name, err)
	s.samples++
}

// printConfig prints the hardware and the versions, which benchstat shows above its tables.
func (s *session) printConfig(peerVersions map[string]string) {
	config := func(key, value string) {
		if value != "" {
			_, _ = fmt.Fprintf(s.out, "%s: %s\n", key, value) // If the output fails, printing the first sample reports that.
		}
	}
	config("goos", runtime.GOOS)
	config("goarch", runtime.GOARCH)
	config("cpu", findIn("/proc/cpuinfo", `model name\s*: (.*)`))
	config("cpus", strconv.Itoa(runtime.GOMAXPROCS(0)))
	config("backend", string(s.backend))
	config("device", s.dev.Info().Name)
	config("driver", findIn("/proc/driver/nvidia/version", `NVRM.*? (\d+\.\d+[.\d]*) `))
	for _, key := range slices.Sorted(maps.Keys(peerVersions)) {
		config(key, peerVersions[key])
	}
	config("go", runtime.Version())
}

// findIn returns what the pattern's group first matches in a file, if anything.
func findIn(path, pattern string) string {
	text, _ := os.ReadFile(path) // not every system has it
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return ""
}
