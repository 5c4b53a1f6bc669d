package replica

import (
	"context"
	"encoding/binary"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

// bucket is numbers on the CPU, their copy on the device, and the collective that is at work on that.
type bucket struct {
	values []float32
	block  alloc.Block
	work   *comm.Work
}

func (r *Replica) upload(scope *alloc.Scope, values []float32) (bucket, error) {
	data, err := binary.Append(nil, binary.NativeEndian, values)
	if err != nil {
		return bucket{}, err
	}
	block, err := scope.Alloc(device.Size(len(data)), r.stream)
	if err != nil {
		return bucket{}, err
	}
	return bucket{values: values, block: block}, r.stream.Upload(block, data)
}

// collect waits for the collective, and overwrites the values with its result.
func (r *Replica) collect(ctx context.Context, b bucket) error {
	if err := b.work.Wait(ctx); err != nil {
		return err
	}
	data := make([]byte, binary.Size(b.values))
	if err := r.stream.Download(ctx, data, b.block); err != nil {
		return err
	}
	_, err := binary.Decode(data, binary.NativeEndian, b.values)
	return err
}
