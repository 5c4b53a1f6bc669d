package nccl

import (
	"fmt"
	"math"
	"structs"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/dylib"
)

// result is ncclResult_t.
type result int32

const (
	success    result = 0
	inProgress result = 7
)

// scalarOnHost is ncclScalarHostImmediate.
const scalarOnHost = 1

// rawID is ncclUniqueId, which C takes by value.
type rawID struct {
	_     structs.HostLayout
	bytes UniqueID
}

// config is ncclConfig_t as of the oldest version supported. NCCL takes the
// fields that are newer than the stated size and version as unset.
type config struct {
	_        structs.HostLayout
	size     uintptr
	magic    uint32
	version  uint32
	blocking int32

	cgaClusterSize, minCTAs, maxCTAs                int32
	netName                                         uintptr
	splitShare, trafficClass                        int32
	commName                                        uintptr
	collnetEnable, ctaPolicy, shrinkShare, nvlsCTAs int32
}

// noMultiprocessors is NCCL_CTA_POLICY_ZERO: a collective uses the copy engines wherever it can.
const noMultiprocessors = 2

func newConfig(blocking, copyEngines bool) *config {
	const unset = math.MinInt32
	c := &config{
		size: unsafe.Sizeof(config{}), magic: 0xcafebeef, version: uint32(MinVersion),
		cgaClusterSize: unset, minCTAs: unset, maxCTAs: unset, splitShare: unset, trafficClass: unset,
		collnetEnable: unset, ctaPolicy: unset, shrinkShare: unset, nvlsCTAs: unset,
	}
	if blocking {
		c.blocking = 1
	}
	if copyEngines {
		c.ctaPolicy = noMultiprocessors
	}
	return c
}

// api is the part of NCCL that this package calls. Tests fill it with a fake.
type api struct {
	errorString func(r result) *byte
	lastError   func(c Handle) *byte
	uniqueID    func(id *rawID) result
	initRank    func(c *Handle, size int32, id rawID, rank int32, cfg *config) result
	size        func(c Handle, size *int32) result
	rank        func(c Handle, rank *int32) result
	device      func(c Handle, ordinal *int32) result
	asyncError  func(c Handle, state *result) result
	register    func(c Handle, p device.Ptr, size device.Size, h *hooks.Handle) result
	deregister  func(c Handle, h hooks.Handle) result
	revoke      func(c Handle, flags int32) result // nil before 2.28.7
	abort       func(c Handle) result
	destroy     func(c Handle) result

	allToAll         func(send, recv device.Ptr, count uintptr, dataType int32, c Handle, s device.StreamID) result // nil before 2.28
	registerWindow   func(c Handle, p device.Ptr, size device.Size, w *window, flags int32) result
	deregisterWindow func(c Handle, w window) result

	groupStart, groupEnd func() result
	allGather            func(send, recv device.Ptr, count uintptr, dataType int32, c Handle, s device.StreamID) result
	allReduce            func(send, recv device.Ptr, count uintptr, dataType, reduction int32, c Handle, s device.StreamID) result
	reduceScatter        func(send, recv device.Ptr, count uintptr, dataType, reduction int32, c Handle, s device.StreamID) result
	broadcast            func(send, recv device.Ptr, count uintptr, dataType, root int32, c Handle, s device.StreamID) result
	reduce               func(send, recv device.Ptr, count uintptr, dataType, reduction, root int32, c Handle, s device.StreamID) result
	send, recv           func(p device.Ptr, count uintptr, dataType, peer int32, c Handle, s device.StreamID) result
	createScaledSum      func(reduction *int32, scalar *byte, dataType, residence int32, c Handle) result
	destroyReduction     func(reduction int32, c Handle) result
}

func bind(l *dylib.Library) (*api, error) {
	a := new(api)
	dylib.Bind(l, &a.errorString, "ncclGetErrorString")
	dylib.Bind(l, &a.lastError, "ncclGetLastError")
	dylib.Bind(l, &a.uniqueID, "ncclGetUniqueId")
	dylib.Bind(l, &a.initRank, "ncclCommInitRankConfig")
	dylib.Bind(l, &a.size, "ncclCommCount")
	dylib.Bind(l, &a.rank, "ncclCommUserRank")
	dylib.Bind(l, &a.device, "ncclCommCuDevice")
	dylib.Bind(l, &a.register, "ncclCommRegister")
	dylib.Bind(l, &a.deregister, "ncclCommDeregister")
	dylib.Bind(l, &a.registerWindow, "ncclCommWindowRegister")
	dylib.Bind(l, &a.deregisterWindow, "ncclCommWindowDeregister")
	dylib.Bind(l, &a.createScaledSum, "ncclRedOpCreatePreMulSum")
	dylib.Bind(l, &a.destroyReduction, "ncclRedOpDestroy")
	dylib.BindOptional(l, &a.allToAll, "ncclAlltoAll")
	dylib.BindOptional(l, &a.revoke, "ncclCommRevoke")
	dylib.Bind(l, &a.abort, "ncclCommAbort")
	dylib.Bind(l, &a.destroy, "ncclCommDestroy")
	a.bindFrequent(l)
	return a, l.Err()
}

// bindFrequent binds, without reflection, the calls that operations make.
func (a *api) bindFrequent(l *dylib.Library) {
	type (
		ptr    = device.Ptr
		stream = device.StreamID
	)
	bare := func(name string) func() result {
		f := l.Find(name)
		return func() result { return result(f.Call()) }
	}
	collective := func(name string) func(ptr, ptr, uintptr, int32, int32, Handle, stream) result {
		f := l.Find(name)
		return func(send, recv ptr, count uintptr, dataType, how int32, c Handle, s stream) result {
			return result(f.Call(uintptr(send), uintptr(recv), count, uintptr(dataType), uintptr(how), uintptr(c), uintptr(s)))
		}
	}
	pointToPoint := func(name string) func(ptr, uintptr, int32, int32, Handle, stream) result {
		f := l.Find(name)
		return func(p ptr, count uintptr, dataType, peer int32, c Handle, s stream) result {
			return result(f.Call(uintptr(p), count, uintptr(dataType), uintptr(peer), uintptr(c), uintptr(s)))
		}
	}
	a.groupStart, a.groupEnd = bare("ncclGroupStart"), bare("ncclGroupEnd")
	a.allReduce, a.reduceScatter, a.broadcast = collective("ncclAllReduce"), collective("ncclReduceScatter"), collective("ncclBroadcast")
	a.send, a.recv = pointToPoint("ncclSend"), pointToPoint("ncclRecv")

	allGather, reduce, asyncError := l.Find("ncclAllGather"), l.Find("ncclReduce"), l.Find("ncclCommGetAsyncError")
	a.allGather = func(send, recv ptr, count uintptr, dataType int32, c Handle, s stream) result {
		return result(allGather.Call(uintptr(send), uintptr(recv), count, uintptr(dataType), uintptr(c), uintptr(s)))
	}
	a.reduce = func(send, recv ptr, count uintptr, dataType, reduction, root int32, c Handle, s stream) result {
		return result(reduce.Call(uintptr(send), uintptr(recv), count, uintptr(dataType), uintptr(reduction), uintptr(root), uintptr(c), uintptr(s)))
	}
	a.asyncError = func(c Handle, state *result) result {
		return result(asyncError.Call(uintptr(c), uintptr(unsafe.Pointer(state))))
	}
}

// Error is an NCCL call that failed.
type Error struct {
	Call string // such as "ncclAllGather"
	Code int    // the ncclResult_t
	Text string // NCCL's words for the code
	// LastWarning is the last warning in the process, which usually gives the cause.
	LastWarning string
}

func (e *Error) Error() string {
	text := fmt.Sprintf("%s: %s (%d)", e.Call, e.Text, e.Code)
	if e.LastWarning != "" {
		text += "; NCCL's last warning: " + e.LastWarning
	}
	return text
}

func (a *api) check(call string, r result) error {
	if r == success {
		return nil
	}
	return &Error{call, int(r), unix.BytePtrToString(a.errorString(r)), unix.BytePtrToString(a.lastError(0))}
}
