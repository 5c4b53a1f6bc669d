package viewpage

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/bits"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// header is the part of the page's data that is JSON. page/data.js reads it.
type header struct {
	Title    string        `json:"title"`
	Source   string        `json:"source"`
	Settings string        `json:"settings"`
	First    int           `json:"first"` // the index of the device to open at
	Devices  []*deviceData `json:"devices"`

	// The devices share these. Text 0 is empty, and stack 0 has no frames.
	Texts   []string `json:"texts"`
	Frames  table    `json:"frames"`
	Calls   table    `json:"calls"` // the frames of each stack in turn
	Stacks  table    `json:"stacks"`
	Origins table    `json:"origins"`
	Sites   table    `json:"sites"`
}

// origin is where blocks come from. Those of which nothing is known are told apart by size.
type origin struct {
	stack *trace.Stack
	label string
	class int
}

// packer gathers the page's data.
type packer struct {
	header
	columns
	snap    *snapshot.Snapshot
	texts   numbering[string]
	stacks  numbering[*trace.Stack]
	origins numbering[origin]
}

func newPacker(snap *snapshot.Snapshot) *packer {
	p := &packer{header: header{Source: snap.Source.String(), Settings: snap.Settings}, snap: snap}
	p.texts.of("")
	p.stacks.of(nil)
	return p
}

func (p *packer) origin(stack *trace.Stack, label string, size device.Size) int64 {
	o := origin{stack: stack, label: label}
	if stack == nil && label == "" && size > 0 {
		o.class = (bits.Len64(uint64(shown(size)/int64(device.MiB/4))) + 1) / 2
	}
	return p.origins.of(o)
}

// name returns the site that the page groups and colours blocks by.
func (o origin) name() string {
	if name := site.Name(o.stack, o.label); name != "" {
		return name
	}
	below := device.MiB / 4 << (2 * o.class)
	if o.class == 0 {
		return fmt.Sprintf("no stack, under %v", below)
	}
	return fmt.Sprintf("no stack, %v to %v", below/4, below)
}

// addShared writes the tables that the devices have filled.
func (p *packer) addShared() {
	var sites numbering[string]
	origins := p.origins.all
	p.Origins = table{
		"stack": p.values(len(origins), func(i int) int64 { return p.stacks.of(origins[i].stack) }),
		"label": p.values(len(origins), func(i int) int64 { return p.texts.of(origins[i].label) }),
		"site":  p.values(len(origins), func(i int) int64 { return sites.of(origins[i].name()) }),
	}
	p.Sites = table{"name": p.values(len(sites.all), func(i int) int64 { return p.texts.of(sites.all[i]) })}

	var frames numbering[trace.Frame]
	var calls []int64
	stacks := p.stacks.all
	p.Stacks = table{
		"user": p.values(len(stacks), func(i int) int64 { return int64(site.Index(stacks[i])) }),
		"end": p.steps(len(stacks), func(i int) int64 {
			for _, f := range stacks[i].Frames() {
				calls = append(calls, frames.of(f))
			}
			return int64(len(calls))
		}),
	}
	p.Calls = table{"frame": p.values(len(calls), func(i int) int64 { return calls[i] })}
	p.Frames = table{
		"name":  p.values(len(frames.all), func(i int) int64 { return p.texts.of(frames.all[i].Function) }),
		"brief": p.values(len(frames.all), func(i int) int64 { return p.texts.of(site.Describe(frames.all[i])) }),
		"mine":  p.values(len(frames.all), func(i int) int64 { return bit(site.Skip(nil).IsUsers(frames.all[i]), 1) }),
		"file":  p.values(len(frames.all), func(i int) int64 { return p.texts.of(frames.all[i].File) }),
		"line":  p.values(len(frames.all), func(i int) int64 { return int64(frames.all[i].Line) }),
	}
	p.Texts = p.texts.all
}

// bytes returns the gzip of the header's length, the header and the columns.
func (p *packer) bytes() ([]byte, error) {
	p.addShared()
	head, err := json.Marshal(p.header)
	if err != nil {
		return nil, err
	}
	var out bytes.Buffer
	z := gzip.NewWriter(&out)
	_, err = z.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(head))), head...))
	_, rest := z.Write(p.columns)
	err = errors.Join(err, rest, z.Close())
	return out.Bytes(), err
}
