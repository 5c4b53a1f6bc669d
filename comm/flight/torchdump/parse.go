package torchdump

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/trace"
)

// config is a process group as pg_config has it.
type config struct {
	name, description string
	members           roster
}

// status is what the watchdog last saw of a group. Each number is that of a
// collective or that of a transfer, whichever came last, and they are counted apart.
type status struct{ enqueued, completed int64 }

// progress is what an entry's state says.
type progress uint8

const (
	scheduled progress = iota
	started
	completed
)

// entry is a call as the recorder has it.
type entry struct {
	id                 uint64 // counts the entries of the rank from 0
	groupID            int64  // differs from rank to rank
	group, description string // the name is the same on all ranks
	// collectives and transfers count those of the group up to this entry. A batch counts once.
	collectives, transfers uint64
	title
	inputs, outputs tensors
	progress        progress
	timed           bool // the recorder saw when it started
	retired         bool // the backend has let go of it, whether or not it succeeded
	created, ended  time.Time
	timeout         time.Duration
	site            string
}

type parser struct {
	values
	sites map[tree.Value]string // by list of frames
}

func parse(doc *tree.Doc, root tree.Value) (*File, error) {
	p := &parser{values: values{doc: doc}, sites: map[tree.Value]string{}}
	top := p.fields(root)
	if root.Kind() == tree.List { // PyTorch 2.2 wrote only the entries
		top[keyEntries] = root
	}
	if err := p.recognize(top); err != nil {
		return nil, err
	}
	entries := p.container(top[keyEntries], tree.List, keyEntries)
	file := &File{configs: p.configs(top[keyConfig]), statuses: p.statuses(top[keyStatus])}
	if doc.Budget.Spend(entryCost * doc.Len(entries)) {
		file.entries = slices.Grow(file.entries, doc.Len(entries))
	}
	for i, item := range doc.Items(entries) {
		if !p.ok() {
			break
		}
		e := p.entry(item)
		if i > 0 && e.id <= file.entries[i-1].id {
			p.fail("%v %d follows %d", keyRecordID, e.id, file.entries[i-1].id)
		}
		if p.err != nil {
			p.err = fmt.Errorf("entries[%d]: %w", i, p.err)
		}
		file.entries = append(file.entries, e)
	}
	if err := doc.Budget.Err(); err != nil {
		return nil, err
	}
	if p.err != nil {
		return nil, fmt.Errorf("%w: %w", flight.ErrDamaged, p.err)
	}
	return file, nil
}

// entryCost is the memory of an entry, with what conversion and analysis make of it.
const entryCost = 3 * int(unsafe.Sizeof(entry{}))

// recognize says what the file is, if it is not a dump of a known version.
func (p *parser) recognize(top fields) error {
	const newest = 2 // the major version, which rises when a field changes its meaning
	var first fields
	for _, item := range p.doc.Items(top[keyEntries]) {
		first = p.fields(item)
		break
	}
	var what string
	switch {
	case top[keySegments] != 0 || top[keyDeviceTraces] != 0 || first[keyBlocks] != 0:
		what = "it is a memory snapshot, which segalloc stats and explain read"
	case top[keyTraceEvents] != 0:
		what = "it is a profiler's trace"
	case top[keyOwnFormat] != 0:
		what = "it is one of segalloc's own, which are read only as plain UTF-8; unpack or convert it"
	case top[keyConfig] == 0 && first[keyTitle] == 0:
		what = `it has neither segalloc's "segalloc_flight" version nor PyTorch's "pg_config"`
	}
	if what != "" {
		return fmt.Errorf("%w: %s", flight.ErrNotDump, what)
	}
	version := p.text(top[keyVersion], keyVersion)
	major, _, _ := strings.Cut(version, ".")
	if n, err := strconv.Atoi(major); err == nil && n > newest {
		return fmt.Errorf("%w: its format is PyTorch's %s, and segalloc reads up to %d.x", flight.ErrVersion, quoted(version), newest)
	}
	return nil
}

func (p *parser) configs(dict tree.Value) (configs []config) {
	const configCost, memberCost = 512, 32
	for name, value := range p.doc.Pairs(p.container(dict, tree.Dict, keyConfig)) {
		if !p.ok() {
			break
		}
		f := p.fields(p.container(value, tree.Dict, keyConfig))
		c := config{name: p.text(name, keyConfig), description: p.text(f[keyDescription], keyDescription)}
		var ranks []string
		if f[keyRanks].Kind() == tree.List {
			for _, rank := range p.doc.Items(p.visit(f[keyRanks])) {
				ranks = append(ranks, p.text(rank, keyRanks))
			}
		} else {
			ranks = strings.Fields(strings.ReplaceAll(strings.Trim(p.text(f[keyRanks], keyRanks), "[] "), ",", " "))
		}
		p.doc.Budget.Spend(configCost + memberCost*len(ranks))
		var err error
		if c.members, err = newRoster(ranks); err != nil {
			p.fail("%v of group %s: %w", keyRanks, quoted(c.name), err)
		}
		configs = append(configs, c)
	}
	return configs
}

func (p *parser) statuses(dict tree.Value) map[int64]status {
	statuses := map[int64]status{}
	for id, value := range p.doc.Pairs(p.container(dict, tree.Dict, keyStatus)) {
		f := p.fields(p.container(value, tree.Dict, keyStatus))
		statuses[p.integer(id, keyStatus)] = status{
			enqueued:  p.integer(f[keyLastEnqueued], keyLastEnqueued),
			completed: p.integer(f[keyLastCompleted], keyLastCompleted),
		}
	}
	return statuses
}

func (p *parser) entry(dict tree.Value) entry {
	f := p.fields(p.container(dict, tree.Dict, keyEntries))
	if f[keyCollectiveSequence] == 0 { // before format 2.0, collectives and transfers shared a count
		f[keyCollectiveSequence] = f[keyOldSequence]
	}
	for _, k := range []key{keyRecordID, keyCollectiveSequence, keyTitle, keyState} {
		if f[k] == 0 {
			p.fail("it has no %v", k)
		}
	}
	e := entry{
		id:          p.count(f[keyRecordID], keyRecordID),
		groupID:     p.integer(f[keyGroupID], keyGroupID),
		collectives: p.count(f[keyCollectiveSequence], keyCollectiveSequence),
		transfers:   p.count(f[keyTransferSequence], keyTransferSequence),
		inputs:      p.tensors(&f, keyInputSizes, keyInputTypes),
		outputs:     p.tensors(&f, keyOutputSizes, keyOutputTypes),
		timed:       p.instant(f[keyStarted], keyStarted).UnixNano() > 0,
		retired:     f[keyRetired] == tree.True,
		created:     p.instant(f[keyCreated], keyCreated),
		ended:       p.instant(f[keyCompleted], keyCompleted),
		timeout:     time.Duration(p.integer(f[keyTimeout], keyTimeout)) * time.Millisecond,
		site:        p.site(f[keyFrames]),
	}
	if kind := f[keyRetired].Kind(); kind != tree.Bool && kind != tree.Null {
		p.fail("%v is neither true nor false", keyRetired)
	}
	e.group, e.description = p.group(&f)
	var err error
	if e.title, err = parseTitle(p.text(f[keyTitle], keyTitle)); err != nil {
		p.fail("%v: %w", keyTitle, err)
	}
	switch state := p.text(f[keyState], keyState); state {
	case "scheduled":
	case "started":
		e.progress = started
		e.timed = true
	case "completed":
		e.progress = completed
	default:
		p.fail("%v %s is unknown", keyState, quoted(state))
	}
	return e
}

// group returns the name and the description of an entry's group. The oldest formats lack one or both.
func (p *parser) group(f *fields) (name, description string) {
	switch f[keyGroup].Kind() {
	case tree.Null:
		if f[keyGroupID] == 0 {
			p.fail("it has no %v", keyGroup)
		}
		return p.text(f[keyGroupID], keyGroupID), ""
	case tree.List:
		for i, item := range p.doc.Items(f[keyGroup]) {
			if i > 0 {
				return name, p.text(item, keyGroup)
			}
			name = p.text(item, keyGroup)
		}
		return name, ""
	}
	return p.text(f[keyGroup], keyGroup), ""
}

func (p *parser) tensors(f *fields, sizes, types key) (t tensors) {
	var typeList []dataType
	if f[types].Kind() == tree.String {
		typeList = append(typeList, p.dataType(f[types], types))
	} else {
		for _, name := range p.doc.Items(p.container(f[types], tree.List, types)) {
			typeList = append(typeList, p.dataType(name, types))
		}
	}
	for i, shape := range p.doc.Items(p.container(f[sizes], tree.List, sizes)) {
		of := unknownType
		if len(typeList) > 0 {
			of = typeList[min(i, len(typeList)-1)]
		}
		size := float64(of.size) // which cannot overflow, and is exact for any real tensor
		for _, length := range p.doc.Items(p.container(shape, tree.List, sizes)) {
			if length.Kind() == tree.Null {
				p.fail("%v has a null", sizes)
			}
			size *= float64(p.count(length, sizes))
		}
		const most = 1 << 53
		if !(size+float64(t.total) <= most) {
			p.fail("%v is larger than any tensor", sizes)
			break
		}
		t.add(device.Size(size), of)
	}
	return t
}

func (p *parser) dataType(name tree.Value, what key) dataType {
	text := p.text(name, what)
	if !isIdentifier(text) {
		p.fail("%v has %s, which is not the name of a type", what, quoted(text))
	}
	return typeNamed(text)
}

// site returns the user's frame of a stack, or else the one that says most.
func (p *parser) site(list tree.Value) string {
	const frameWork = 512
	contents := p.doc.Contents(p.container(list, tree.List, keyFrames))
	if known, ok := p.sites[contents]; ok || contents == 0 {
		return known
	}
	var frames []trace.Frame
	for _, item := range p.doc.Items(list) {
		if !p.doc.Budget.Work(frameWork) {
			return ""
		}
		f := p.fields(p.container(item, tree.Dict, keyFrames))
		frames = append(frames, trace.Frame{
			Function: p.text(f[keyName], keyName),
			File:     p.text(f[keyFilename], keyFilename),
			Line:     int(p.integer(f[keyLine], keyLine)),
		})
	}
	if i := site.Index(trace.NewStack(frames...)); i >= 0 {
		p.sites[contents] = site.Describe(frames[i])
	}
	return p.sites[contents]
}
