//go:build gpu

package nccl

import (
	"encoding/binary"
	"runtime"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/dylib"
)

// checkPTX counts the 16-byte units of a range in which a word is not the expected
// one, and fills another range. Its first thread then stays for a given time.
const checkPTX = `
.version 7.0
.target sm_70
.address_size 64
.visible .entry check(.param .u64 data, .param .u64 units, .param .u64 word, .param .u64 wrong, .param .u64 stay,
	.param .u64 out, .param .u64 outUnits, .param .u64 outWord) {
	.reg .pred %p;
	.reg .b32 %want, %a, %b, %c, %d;
	.reg .b64 %base, %count, %i, %first, %stride, %at, %until, %now;
	ld.param.u64 %base, [data];
	ld.param.u64 %count, [units];
	ld.param.u32 %want, [word];
	mov.u32 %a, %ctaid.x;
	mov.u32 %b, %ntid.x;
	mov.u32 %c, %tid.x;
	mov.u32 %d, %nctaid.x;
	mad.lo.u32 %a, %a, %b, %c;
	cvt.u64.u32 %first, %a;
	mul.wide.u32 %stride, %b, %d;
	mov.u64 %i, %first;
next:
	setp.ge.u64 %p, %i, %count;
	@%p bra checked;
	mad.lo.u64 %at, %i, 16, %base;
	ld.global.v4.u32 {%a, %b, %c, %d}, [%at];
	add.u64 %i, %i, %stride;
	setp.eq.u32 %p, %a, %want;
	setp.eq.and.u32 %p, %b, %want, %p;
	setp.eq.and.u32 %p, %c, %want, %p;
	setp.eq.and.u32 %p, %d, %want, %p;
	@%p bra next;
	ld.param.u64 %at, [wrong];
	red.global.add.u64 [%at], 1;
	bra next;
checked:
	ld.param.u64 %base, [out];
	ld.param.u64 %count, [outUnits];
	ld.param.u32 %want, [outWord];
	mov.u64 %i, %first;
fill:
	setp.ge.u64 %p, %i, %count;
	@%p bra filled;
	mad.lo.u64 %at, %i, 16, %base;
	st.global.v4.u32 [%at], {%want, %want, %want, %want};
	add.u64 %i, %i, %stride;
	bra fill;
filled:
	setp.ne.u64 %p, %first, 0;
	@%p bra done;
	ld.param.u64 %until, [stay];
	mov.u64 %now, %globaltimer;
	add.u64 %until, %until, %now;
wait:
	mov.u64 %now, %globaltimer;
	setp.lt.u64 %p, %now, %until;
	@%p bra wait;
done:
	ret;
}`

// checker checks the contents of blocks on the GPU, in stream order, without the host waiting.
type checker struct {
	*rank
	kernel uintptr
	wrong  alloc.Block
	launch func(f uintptr, gridX, gridY, gridZ, blockX, blockY, blockZ, shared uint32, s device.StreamID, args *unsafe.Pointer, extra uintptr) int32
}

// driverCall binds a function of the driver that only tests call.
func driverCall[F any](r *rank, name string) (fn F) {
	lib, err := dylib.Open("libcuda.so.1")
	require.NoError(r, err)
	require.True(r, dylib.BindOptional(lib, &fn, name), name)
	return fn
}

// onGPU makes a driver call in the context, and requires success.
func (r *rank) onGPU(call func() int32) {
	var code int32
	require.NoError(r, r.Mem.Device().(gpu).Do(func() error { code = call(); return nil }))
	require.Zero(r, code, "CUresult")
}

func (r *rank) newChecker() *checker {
	c := &checker{rank: r, wrong: r.Alloc(8)}
	lib, err := dylib.Open("libcuda.so.1")
	require.NoError(r, err)
	require.True(r, dylib.BindOptional(lib, &c.launch, "cuLaunchKernel"))
	var module uintptr
	r.onGPU(func() int32 {
		return driverCall[func(*uintptr, string) int32](r, "cuModuleLoadData")(&module, checkPTX)
	})
	r.onGPU(func() int32 {
		return driverCall[func(*uintptr, uintptr, string) int32](r, "cuModuleGetFunction")(&c.kernel, module, "check")
	})
	require.NoError(r, r.Stream.Fill(c.wrong, 0))
	c.run(tensor{}, tensor{}, 0) // loading it later could wait for a collective that waits for this rank
	return c
}

// tensor is a block whose every byte is tag.
type tensor struct {
	alloc.Block
	tag byte
}

func (x tensor) units() uint64 { return uint64(x.Size() / 16) }
func (x tensor) word() uint64  { return 0x01010101 * uint64(x.tag) }

// expect enqueues a check that every byte of b is value, and that then keeps the stream busy for stay.
func (c *checker) expect(b alloc.Block, value byte, stay time.Duration) {
	c.run(tensor{b, value}, tensor{}, stay)
}

// run enqueues a kernel that checks in and writes out. Either may be empty.
func (c *checker) run(in, out tensor, stay time.Duration) {
	const threads, mostBlocks = 256, 1024
	units := max(in.units(), out.units())
	values := &[...]uint64{uint64(in.Ptr()), in.units(), in.word(), uint64(c.wrong.Ptr()), uint64(stay), uint64(out.Ptr()), out.units(), out.word()}
	var args [len(values)]unsafe.Pointer
	for i := range args {
		args[i] = unsafe.Pointer(&values[i])
	}
	c.onGPU(func() int32 {
		return c.launch(c.kernel, uint32(min(units/threads+1, mostBlocks)), 1, 1, threads, 1, 1, 0, c.Stream.ID(), &args[0], 0)
	})
	runtime.KeepAlive(values)
}

// failures waits for the checks, and returns how many units were wrong since the last call.
func (c *checker) failures() uint64 {
	var count [8]byte
	require.NoError(c, c.Stream.Download(c.Context(), count[:], c.wrong))
	require.NoError(c, c.Stream.Fill(c.wrong, 0))
	return binary.NativeEndian.Uint64(count[:])
}
