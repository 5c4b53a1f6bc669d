package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/internal/dylib"
)

const (
	matrixOrder    = 8192
	productsInARun = 20
	// gathersInARun is enough for the all-gathers to outlast the products, so that every product runs beside them.
	gathersInARun = 200
)

// product multiplies two square float16 matrices with cuBLAS, on a stream of its own.
type product struct {
	gpu      *cuda.Device
	stream   *alloc.Stream
	handle   uintptr
	matrices [3]alloc.Block
	gemm     func(handle uintptr, transposeA, transposeB, m, n, k int32, alpha *uint16, a device.Ptr, strideA int32,
		b device.Ptr, strideB int32, beta *uint16, c device.Ptr, strideC int32) int32
}

var errNoBLAS = errors.New("no timings of matrix products: cuBLAS 12 or 13 was not found")

func newProduct(r *rig) (*product, error) {
	lib, err := dylib.Open("libcublas.so.13")
	if err != nil {
		if lib, err = dylib.Open("libcublas.so.12"); err != nil {
			return nil, errNoBLAS
		}
	}
	p := &product{gpu: r.mem.Device().(*cuda.Device)}
	var create func(*uintptr) int32
	var setStream func(uintptr, device.StreamID) int32
	dylib.Bind(lib, &create, "cublasCreate_v2")
	dylib.Bind(lib, &setStream, "cublasSetStream_v2")
	dylib.Bind(lib, &p.gemm, "cublasHgemm")
	p.stream, err = r.mem.NewStream()
	if err = errors.Join(err, lib.Err()); err != nil {
		return nil, err
	}
	for i := range p.matrices {
		if p.matrices[i], err = r.mem.Alloc(2*matrixOrder*matrixOrder, p.stream); err != nil {
			return nil, err
		}
		if err := p.stream.Fill(p.matrices[i], 0x1c); err != nil { // Each element is about 0.004, so the sums stay finite.
			return nil, err
		}
	}
	if err := p.call(func() int32 { return create(&p.handle) }); err != nil {
		return nil, err
	}
	return p, p.call(func() int32 { return setStream(p.handle, p.stream.ID()) })
}

func (p *product) call(f func() int32) error {
	return p.gpu.Do(func() error {
		if status := f(); status != 0 {
			return fmt.Errorf("cuBLAS has failed with status %d", status)
		}
		return nil
	})
}

// time returns the wall time of one product in a run of them. A nil product takes none.
func (p *product) time(ctx context.Context) (time.Duration, error) {
	if p == nil {
		return 0, nil
	}
	const n, one = matrixOrder, 0x3c00
	a, b, c := p.matrices[0].Ptr(), p.matrices[1].Ptr(), p.matrices[2].Ptr()
	start := time.Now()
	for range productsInARun {
		if err := p.call(func() int32 { return p.gemm(p.handle, 0, 0, n, n, n, new(uint16(one)), a, n, b, n, new(uint16), c, n) }); err != nil {
			return 0, err
		}
	}
	err := p.stream.Synchronize(ctx)
	return time.Since(start) / productsInARun, err
}

// overlapTimes has one mode's times, a run each.
type overlapTimes struct{ product, gatherAlone, both []time.Duration }

// timeOverlap has the rank that prints multiply matrices while both ranks gather.
func timeOverlap(ctx context.Context, r *rig) (err error) {
	var p *product
	if r.prints() {
		if p, err = newProduct(r); errors.Is(err, errNoBLAS) {
			fmt.Print(err, "\n\n")
		} else if err != nil {
			return err
		}
	}
	var alone []time.Duration
	times := make([]overlapTimes, len(modes))
	for range rounds + 1 {
		took, err := p.time(ctx)
		if err = errors.Join(err, r.meet(ctx)); err != nil {
			return err
		}
		alone = append(alone, took)
		for i, c := range r.groups {
			_, gathers, aloneErr := r.gatherBeside(ctx, c, nil)
			product, both, besideErr := r.gatherBeside(ctx, c, p)
			if err := errors.Join(aloneErr, besideErr); err != nil {
				return err
			}
			t := &times[i]
			t.product, t.gatherAlone, t.both = append(t.product, product), append(t.gatherAlone, gathers), append(t.both, both)
		}
	}
	if p != nil {
		printOverlap(alone, times)
	}
	return nil
}

// gatherBeside returns the time of one product that runs beside all-gathers, and the time until all the work has ended.
func (r *rig) gatherBeside(ctx context.Context, c *comm.Comm, p *product) (product, all time.Duration, err error) {
	send, err := r.send.Slice(0, r.recv.Size()/ranks)
	if err = errors.Join(err, c.Barrier(ctx, r.stream)); err != nil {
		return 0, 0, err
	}
	start := time.Now()
	gathered := make(chan error, 1)
	go func() { // A launch can block, so the products are enqueued by another goroutine.
		var w *comm.Work
		var err error
		for i := 0; i < gathersInARun && err == nil; i++ {
			w, err = c.AllGather(ctx, send, r.recv, r.stream)
		}
		if err == nil {
			err = w.Wait(ctx)
		}
		gathered <- err
	}()
	product, err = p.time(ctx)
	err = errors.Join(err, <-gathered)
	return product, time.Since(start), err
}

func printOverlap(alone []time.Duration, times []overlapTimes) {
	median := func(runs []time.Duration) float64 { return microseconds(quantile(runs[1:], 0.5)) / 1000 }
	fmt.Printf("Milliseconds for %d float16 products of order %d beside %d all-gathers of %v a rank. Alone, a product takes %.2f.\n\n",
		productsInARun, matrixOrder, gathersInARun, sizes[len(sizes)-1], median(alone))
	fmt.Print("| all-gather | one product beside them | the all-gathers alone | all the work |\n|---|--:|--:|--:|\n")
	for i, t := range times {
		fmt.Printf("| %s | %.2f | %.1f | %.1f |\n", modes[i].name, median(t.product), median(t.gatherAlone), median(t.both))
	}
	fmt.Println()
}
