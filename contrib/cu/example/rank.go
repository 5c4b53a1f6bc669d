package main

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	segcu "github.com/segalloc/segalloc/contrib/cu"
	"github.com/segalloc/segalloc/contrib/cu/cudevice"
	"github.com/segalloc/segalloc/hooks"
)

//go:embed scale.ptx
var ptx string

type rank struct {
	mem      *segalloc.Memory
	bridge   *segcu.Bridge
	cuStream cu.Stream
	stream   *alloc.Stream // cuStream, as the allocator knows it
	module   cu.Module
	kernel   cu.Function
	data     alloc.Block
}

func openMemory(backend string, ordinal int) (*segalloc.Memory, error) {
	if backend == "cuda" {
		return segalloc.Open(segalloc.CUDA, ordinal)
	}
	if backend != "cu" {
		return nil, fmt.Errorf("no back end %q: choose cuda or cu", backend)
	}
	dev, err := cudevice.Open(cudevice.Config{Ordinal: ordinal})
	if err != nil {
		return nil, err
	}
	a, err := alloc.New(dev)
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	return &segalloc.Memory{Allocator: a, Hooks: hooks.New(a)}, nil
}

// open has cu make a stream and load the kernel, in the allocator's context.
func (r *rank) open(backend string, ordinal int) (err error) {
	if r.mem, err = openMemory(backend, ordinal); err != nil {
		return err
	}
	if r.bridge, err = segcu.New(r.mem.Allocator); err != nil {
		return err
	}
	return r.bridge.Do(func() (err error) {
		if r.module, err = cu.LoadData(ptx); err != nil {
			return fmt.Errorf("loading the kernel: %w", err)
		}
		if r.kernel, err = r.module.Function("scale"); err != nil {
			return fmt.Errorf("finding the kernel: %w", err)
		}
		if r.cuStream, err = cu.MakeStream(cu.NonBlocking); err != nil {
			return fmt.Errorf("making a stream: %w", err)
		}
		r.stream, err = r.bridge.WrapStream(r.cuStream)
		return err
	})
}

// compute enqueues an upload to a new block, and the kernel behind it.
func (r *rank) compute(factor uint64) (err error) {
	if r.data, err = r.mem.Alloc(4*count, r.stream); err != nil {
		return err
	}
	var values []byte
	for i := range uint32(count) {
		values = binary.LittleEndian.AppendUint32(values, input(i))
	}
	if err := r.stream.Upload(r.data, values); err != nil {
		return err
	}
	ptr, err := r.bridge.Ptr(r.data, r.stream)
	if err != nil {
		return err
	}
	const threads = 256
	n := uint64(count) // cu reads 8 bytes of every argument
	args := []unsafe.Pointer{unsafe.Pointer(&ptr), unsafe.Pointer(&n), unsafe.Pointer(&factor)}
	return r.bridge.Do(func() error {
		return r.kernel.Launch((count+threads-1)/threads, 1, 1, threads, 1, 1, 0, r.cuStream, args)
	})
}

// close destroys cu's stream only once the allocator has let go of it.
func (r *rank) close() (err error) {
	if r.mem == nil { // The device did not open.
		return nil
	}
	if r.stream != nil {
		if err = errors.Join(r.mem.Free(r.data), r.stream.Close()); err == nil {
			err = r.bridge.Do(func() error { return errors.Join(r.cuStream.Destroy(), r.module.Unload()) })
		}
	}
	return errors.Join(err, r.mem.Close())
}
