package ipc

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/share"
)

// A receiver sends its handle, and gets a reply with the first batch of segments. It sends the handle again for
// each further batch. The exporter waits for that, because Linux counts descriptors in transit against the sender's limit.
// After the last batch, neither end sends anything. The receiver shuts its side down when it has unmapped the block, and the
// exporter closes the connection when it has released the block.
const (
	// batchSize is small so that many calls of Open fit under the limit on open files at once.
	// A round trip costs little beside the driver calls for a batch.
	batchSize = 16
	// maxReason bounds the text of a refusal, so that it fits in a message even if JSON escapes every byte.
	maxReason  = 512
	maxMessage = 4096
)

// reply is a batch of segments, whose descriptors come with it, or a refusal.
type reply struct {
	Backend string
	Sizes   []device.Size
	Refusal *refusal
}

// causes are the errors that keep their identity on the way to the receiver.
var causes = []error{ErrStale, errors.ErrUnsupported, alloc.ErrInvalid, alloc.ErrClosed, alloc.ErrPaused, alloc.ErrOutOfMemory, device.ErrFault}

// refusal is an error of the exporter's as the receiver gets it.
type refusal struct {
	Reason string
	Cause  int // This is an index in causes, or -1.
}

func (r *refusal) Error() string { return "the exporter refuses: " + r.Reason }

func (r *refusal) Is(target error) bool {
	return r.Cause >= 0 && r.Cause == slices.Index(causes, target)
}

func sendRefusal(conn *net.UnixConn, err error) error {
	reason := fmt.Sprintf("%.*s", maxReason, err)
	cause := slices.IndexFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
	return reply{Refusal: &refusal{reason, cause}}.send(conn, nil)
}

func sendBatch(conn *net.UnixConn, backend string, batch []device.Handle) error {
	r := reply{Backend: backend}
	for _, h := range batch {
		r.Sizes = append(r.Sizes, h.Size)
	}
	return r.send(conn, batch)
}

func (r reply) send(conn *net.UnixConn, batch []device.Handle) error {
	message, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return share.Send(conn, message, batch)
}

// receiveBatch returns the next segments for a device of the given back end. If it succeeds, the caller closes their descriptors.
func receiveBatch(conn *net.UnixConn, backend string) ([]device.Handle, error) {
	message, batch, err := share.Receive(conn, make([]byte, maxMessage), batchSize)
	if err != nil {
		return nil, err
	}
	sizes, err := decodeReply(message, backend)
	if err == nil {
		err = share.CheckCount(len(batch), len(sizes))
	}
	if err != nil {
		return nil, errors.Join(err, share.Close(batch))
	}
	for i, size := range sizes {
		batch[i].Route = device.ByDescriptor
		batch[i].Size = size
	}
	return batch, nil
}

func decodeReply(message []byte, backend string) ([]device.Size, error) {
	var r reply
	err := json.Unmarshal(message, &r)
	switch {
	case err != nil:
		return nil, fmt.Errorf("reading the exporter's reply: %w", err)
	case r.Refusal != nil:
		return nil, r.Refusal
	case len(r.Sizes) == 0:
		return nil, errors.New("the exporter's reply has no segments")
	case r.Backend != backend:
		return nil, fmt.Errorf("%w: the memory is a %s device's, which a %s device cannot map", alloc.ErrInvalid, r.Backend, backend)
	}
	return r.Sizes, nil
}
