// Package report reads the output of bench/speed, and makes tables and a chart of it.
package report

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// The configuration lines that a report shows.
var (
	deviceKeys = []string{"device", "backend", "driver", "cuda"}
	hostKeys   = []string{"cpu", "cpus", "pytorch", "go"}
	configKeys = slices.Concat(deviceKeys, hostKeys)
)

// Results is the samples of a run, or of several on one machine.
type Results struct {
	config  map[string]string
	names   []string // without "Benchmark", in the order in which they first appear
	samples map[series][]float64
}

type series struct{ name, unit string }

// ReadFile reads Go's benchmark format. Its errors name the file.
func ReadFile(path string) (*Results, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	r, err := parse(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

// parse skips the lines that are neither results nor configuration, as benchstat does.
func parse(text string) (*Results, error) {
	r := &Results{config: map[string]string{}, samples: map[series][]float64{}}
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		var err error
		line = strings.TrimSpace(line)
		if result, ok := strings.CutPrefix(line, "Benchmark"); ok && strings.Contains(line, allocatorKey) {
			err = r.add(strings.Fields(result))
		} else if key, value, ok := strings.Cut(line, ":"); ok && slices.Contains(configKeys, key) {
			err = r.configure(key, strings.Join(strings.Fields(value), " "))
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
	}
	if len(r.names) == 0 {
		return nil, errors.New("it has no results of bench/speed, as UTF-8 text")
	}
	return r, nil
}

func (r *Results) configure(key, value string) error {
	if old, ok := r.config[key]; ok && old != textfmt.Printable(value) {
		return fmt.Errorf("%s is %q here and %q above; compare such runs with benchstat", key, value, old)
	}
	r.config[key] = textfmt.Printable(value)
	return nil
}

// add takes a name, a count, and pairs of a value and a unit.
func (r *Results) add(fields []string) error {
	if len(fields) < 4 || len(fields)%2 != 0 {
		return errors.New("a result must have a name, a count, and a unit after each value")
	}
	name := textfmt.Printable(fields[0])
	if !slices.Contains(r.names, name) {
		r.names = append(r.names, name)
	}
	for pair := range slices.Chunk(fields[2:], 2) {
		value, err := strconv.ParseFloat(pair[0], 64)
		if err != nil || math.IsNaN(value) || math.IsInf(value, 0) {
			return fmt.Errorf("%q is not a number", pair[0])
		}
		key := series{name, pair[1]}
		r.samples[key] = append(r.samples[key], value)
	}
	return nil
}

const (
	allocatorKey = "/allocator="
	ours         = "segalloc"
	pytorch      = "pytorch"
	nsPerOp      = "ns/op"
)

// median returns NaN if there is no sample, and so does whatever is computed from it.
func (r *Results) median(benchmark, allocator, unit string) float64 {
	values := slices.Sorted(slices.Values(r.samples[series{benchmark + allocatorKey + allocator, unit}]))
	if len(values) == 0 {
		return math.NaN()
	}
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}

// timeOf is an allocator's median time. While it settles, the samples are
// passes that differ in kind, and a median would drop the costly ones: there it is the mean.
func (r *Results) timeOf(benchmark, allocator string) float64 {
	if !strings.HasPrefix(benchmark, settling) {
		return r.median(benchmark, allocator, nsPerOp)
	}
	return mean(r.samples[series{benchmark + allocatorKey + allocator, nsPerOp}])
}

// mean returns NaN if there are no values.
func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

func geometricMean(values []float64) float64 {
	var logs []float64
	for _, v := range values {
		logs = append(logs, math.Log(v))
	}
	return math.Exp(mean(logs))
}

// time is segalloc's.
func (r *Results) time(benchmark string) float64 { return r.timeOf(benchmark, ours) }

// speedUp is how many times as fast as PyTorch segalloc is.
func (r *Results) speedUp(benchmark string) float64 {
	return r.timeOf(benchmark, pytorch) / r.time(benchmark)
}

// speedUps returns those of the benchmarks that have one.
func (r *Results) speedUps(benchmarks []string) (all []float64) {
	for _, b := range benchmarks {
		if x := r.speedUp(b); !math.IsNaN(x) {
			all = append(all, x)
		}
	}
	return all
}

// benchmarks returns the names, less their allocator, that begin with each prefix.
func (r *Results) benchmarks(prefixes ...string) (found []string) {
	for _, prefix := range prefixes {
		for _, name := range r.names {
			if b, _, _ := strings.Cut(name, allocatorKey); strings.HasPrefix(b, prefix) && !slices.Contains(found, b) {
				found = append(found, b)
			}
		}
	}
	return found
}

// allocators returns those with a result in one of the benchmarks: segalloc, then PyTorch, then the rest.
func (r *Results) allocators(benchmarks []string) (found []string) {
	for _, a := range []string{ours, pytorch, "pytorch-expandable", "cuMemAllocAsync", "cuMemAlloc", "segalloc-torch"} {
		if slices.ContainsFunc(benchmarks, func(b string) bool { return slices.Contains(r.names, b+allocatorKey+a) }) {
			found = append(found, a)
		}
	}
	return found
}

// key returns the value of one "/key=value" in a benchmark's name, or "".
func key(benchmark, name string) string {
	_, rest, _ := strings.Cut(benchmark, "/"+name+"=")
	value, _, _ := strings.Cut(rest, "/")
	return value
}

// sibling returns a benchmark's name with another value for one key.
func sibling(benchmark, name, value string) string {
	return strings.Replace(benchmark, "/"+name+"="+key(benchmark, name), "/"+name+"="+value, 1)
}

// setting describes the hardware and the versions under some keys, in a line.
func (r *Results) setting(keys []string) string {
	formats := map[string]string{"backend": "back end %s", "driver": "driver %s", "cuda": "CUDA %s", "cpus": "%s CPUs", "pytorch": "PyTorch %s"}
	var parts []string
	for _, key := range keys {
		if value := r.config[key]; value != "" && formats[key] != "" {
			parts = append(parts, fmt.Sprintf(formats[key], value))
		} else if value != "" {
			parts = append(parts, value)
		}
	}
	return strings.Join(parts, ", ")
}
