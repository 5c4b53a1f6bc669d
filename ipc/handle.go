package ipc

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Handle stands for one exported block. It is opaque, printable ASCII of less than 100 bytes.
//
// An exporter gives the same handle each time for a block. Handles for other blocks differ, even
// if those come to lie at the same address. So a receiver can use a handle as the key to its mapping.
type Handle string

// handlePrefix has the version of both the handle's layout and the messages.
const handlePrefix = "segalloc-ipc-2:"

// handleFields is what a [Handle] encodes. The fields are exported, and have fixed sizes, for package binary.
type handleFields struct {
	Socket   socketID
	Password [16]byte
	Block    uint64      // This is the block's number in the exporter's table.
	Size     device.Size // This is the size of all the segments under the block.
}

// socketID tells one exporter's socket from all others.
type socketID [16]byte

func (id socketID) name() string { return fmt.Sprintf("segalloc-ipc-%x", id[:]) }

func (f handleFields) encode() Handle {
	data, _ := binary.Append(nil, binary.LittleEndian, f) // It fails only for a type without a fixed size.
	return Handle(handlePrefix + base64.RawURLEncoding.EncodeToString(data))
}

// decode does not quote the handle in its errors, because a damaged one may still have the password.
func (h Handle) decode() (handleFields, error) {
	text, ok := strings.CutPrefix(string(h), handlePrefix)
	if !ok {
		return handleFields{}, fmt.Errorf("%w: not a handle of this version of segalloc", alloc.ErrInvalid)
	}
	var f handleFields
	data, err := base64.RawURLEncoding.DecodeString(text)
	if err == nil {
		_, err = binary.Decode(data, binary.LittleEndian, &f)
	}
	if err != nil || f.Size <= 0 || f.encode() != h {
		return handleFields{}, fmt.Errorf("%w: the handle is cut short or damaged", alloc.ErrInvalid)
	}
	return f, nil
}
