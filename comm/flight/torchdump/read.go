// Package torchdump reads the dumps of PyTorch's flight recorder, so that [flight.Analyze] can say why the job hung.
//
// [Read] reads one rank's file. [Convert] takes the files of a job together, because a file says
// little by itself: it does not hold its own rank, it may hold only the unfinished calls,
// and it does not number the sends to each peer.
//
// PyTorch does not record the root or the reduction of a collective, Gloo's sends and receives, or the wait
// for a communicator to be made. A rank that waits in one of those looks absent, and the finding says so in its Doubts.
// If a ring has wrapped, or a dump was made with onlyActive, the first unfinished send is paired with the first unfinished receive.
//
// The package is tested on the dumps of PyTorch 2.11 with NCCL, and of 2.14 with Gloo, in jobs of 4 to 16 ranks.
// The formats of releases before 2.9 have only been tested against a model of the recorder.
package torchdump

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pickle"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/text"
	"github.com/segalloc/segalloc/internal/format/tree"
)

// File is the dump of one rank, as [Read] has parsed it. Its only use is to be passed to [Convert].
type File struct {
	path     string
	configs  []config
	statuses map[int64]status // by the number that this rank gives the group
	entries  []entry
}

// Read reads a pickle or JSON, plain or gzipped, which must be all that r holds. The rank is taken from path.
// It runs no code from a pickle. Its errors wrap those of [flight.Read], or those of r.
func Read(r io.Reader, path string) (*File, error) {
	if r == nil {
		return nil, fmt.Errorf("torchdump: %w: no reader", device.ErrInvalid)
	}
	doc := tree.New(new(budget.Budget), keyNames[:]...)
	root, err := decode(r, doc)
	var file *File
	if err == nil {
		file, err = parse(doc, root)
	}
	switch {
	case err == nil:
		file.path = path
		return file, nil
	case errors.Is(err, budget.ErrLimit):
		return nil, fmt.Errorf("%w: %w", flight.ErrTooLarge, err)
	case errors.Is(err, pickle.ErrCode):
		return nil, fmt.Errorf("%w: %w", flight.ErrNotDump, err)
	case errors.Is(err, input.ErrTruncated) || errors.Is(err, input.ErrDamaged):
		return nil, fmt.Errorf("%w: %w", flight.ErrDamaged, err)
	}
	return nil, err
}

func decode(r io.Reader, doc *tree.Doc) (tree.Value, error) {
	const headLength = 4096
	in, err := input.Open(r, doc.Budget)
	if err != nil {
		return 0, err
	}
	in.Fill(headLength)
	if pickle.Starts(in.Rest()) {
		return pickle.Decode(in, doc)
	}
	in = text.Decode(in)
	in.Fill(headLength)
	switch head := bytes.TrimLeft(in.Rest(), " \t\r\n"); {
	case len(head) > 0 && (head[0] == '{' || head[0] == '['):
		return pyjson.Decode(in, doc)
	case in.Err() != nil:
		return 0, in.Err()
	case len(head) == 0:
		return 0, fmt.Errorf("%w: it is empty", flight.ErrNotDump)
	}
	return 0, fmt.Errorf("%w: it is neither a pickle nor JSON", flight.ErrNotDump)
}
