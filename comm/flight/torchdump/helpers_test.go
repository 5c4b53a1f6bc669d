package torchdump_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/flight/torchdump"
)

const (
	scheduled = "scheduled"
	completed = "completed"
)

// dump builds the JSON of one rank, as PyTorch would write it.
type dump struct {
	Version string                  `json:"version"`
	Config  map[string]groupConfig  `json:"pg_config"`
	Status  map[string]*groupStatus `json:"pg_status"`
	Entries []entry                 `json:"entries"`

	counts map[string]*entry // the numbers of each group's next entry
}

type groupConfig struct {
	Description string `json:"desc"`
	Ranks       string `json:"ranks"`
}

type groupStatus struct {
	Enqueued  int `json:"last_enqueued_collective,string"`
	Completed int `json:"last_completed_collective,string"`
}

type entry struct {
	ID          int       `json:"record_id"`
	GroupID     int       `json:"pg_id"`
	Group       [2]string `json:"process_group"`
	Collectives int       `json:"collective_seq_id"`
	Transfers   int       `json:"p2p_seq_id"`
	Title       string    `json:"profiling_name"`
	Created     int64     `json:"time_created_ns"`
	Ended       int64     `json:"time_discovered_completed_ns"`
	Timeout     int       `json:"timeout_ms"`
	InputSizes  [][]int   `json:"input_sizes"`
	InputTypes  []string  `json:"input_dtypes"`
	OutputSizes [][]int   `json:"output_sizes"`
	OutputTypes []string  `json:"output_dtypes"`
	State       string    `json:"state"`
	Retired     bool      `json:"retired"`
}

func (d *dump) addGroup(name, description string, members ...int) *dump {
	if d.Config == nil {
		*d = dump{Version: "2.10", Config: map[string]groupConfig{}, Status: map[string]*groupStatus{}, counts: map[string]*entry{}}
	}
	d.counts[name] = &entry{GroupID: len(d.Config), Group: [2]string{name, description}}
	d.Config[name] = groupConfig{description, strings.ReplaceAll(fmt.Sprint(members), " ", ", ")}
	return d
}

func (d *dump) record(group, state string, size int, title string) {
	e := *d.counts[group]
	e.ID = len(d.Entries)
	e.Title = "nccl:" + title
	e.Created = int64(1000*time.Hour) + int64(e.ID)*int64(time.Millisecond)
	e.Timeout = 60_000
	e.State = state
	if state == completed {
		e.Ended = e.Created + 1
		e.Retired = true
	}
	if title != "coalesced" {
		e.InputSizes, e.OutputSizes = [][]int{{size}}, [][]int{{size}}
		e.InputTypes, e.OutputTypes = []string{"Float"}, []string{"Float"}
	}
	d.Entries = append(d.Entries, e)
}

func (d *dump) count(group, state string, counter *int) {
	*counter++
	id := strconv.Itoa(d.counts[group].GroupID)
	if d.Status[id] == nil {
		d.Status[id] = &groupStatus{Completed: -1}
	}
	d.Status[id].Enqueued = *counter
	if state == completed {
		d.Status[id].Completed = *counter
	}
}

func (d *dump) call(group, state string, size int, title string) *dump {
	if strings.HasPrefix(title, "send") || strings.HasPrefix(title, "recv") {
		d.count(group, state, &d.counts[group].Transfers)
	} else {
		d.count(group, state, &d.counts[group].Collectives)
	}
	d.record(group, state, size, title)
	return d
}

func (d *dump) batch(group, state string, size int, titles ...string) *dump {
	d.count(group, state, &d.counts[group].Transfers)
	for _, title := range titles {
		d.record(group, scheduled, size, title)
	}
	d.record(group, state, 0, "coalesced")
	return d
}

func (d *dump) keepLast(n int) { d.Entries = d.Entries[max(len(d.Entries)-n, 0):] }

func (d *dump) keepActive() {
	d.Entries = slices.DeleteFunc(d.Entries, func(e entry) bool { return e.State == completed })
}

func (d *dump) json(t testing.TB) []byte {
	data, err := json.Marshal(d)
	require.NoError(t, err)
	return data
}

func read(t testing.TB, data []byte, path string) *torchdump.File {
	f, err := torchdump.Read(bytes.NewReader(data), path)
	require.NoError(t, err, path)
	return f
}

// analyze takes a dump for each rank, or nil.
func analyze(t testing.TB, dumps ...*dump) flight.Report {
	var files []*torchdump.File
	for rank, d := range dumps {
		if d != nil {
			files = append(files, read(t, d.json(t), fmt.Sprint("nccl_trace_rank_", rank)))
		}
	}
	return report(t, files...)
}

func report(t testing.TB, files ...*torchdump.File) flight.Report {
	dumps, notes, err := torchdump.Convert(files...)
	require.NoError(t, err)
	r := flight.Analyze(dumps...)
	require.Equal(t, len(dumps), r.Dumps, "a converted dump is not valid: %v", r.Notes)
	r.Notes = append(notes, r.Notes...)
	return r
}

// suspects returns the ranks that any cause names.
func suspects(r flight.Report) []int {
	ranks := []int{}
	for _, f := range r.Findings {
		if !f.Consequence {
			ranks = append(ranks, f.Suspects...)
		}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// causes gives the findings that are not consequences, as in "absent [2]; stalled []".
func causes(r flight.Report) string {
	var parts []string
	for _, f := range r.Findings {
		if !f.Consequence {
			parts = append(parts, fmt.Sprint(f.Kind, " ", f.Suspects))
		}
	}
	return strings.Join(parts, "; ")
}
