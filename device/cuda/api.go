package cuda

import (
	"structs"
	"sync"
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/dylib"
)

// The driver's types and constants, as cuda.h defines them.
type (
	result        int32   // CUresult
	gpu           int32   // CUdevice
	attribute     int32   // CUdevice_attribute
	contextID     uintptr // CUcontext
	eventID       uintptr // CUevent
	graphID       uintptr // CUgraph
	execID        uintptr // CUgraphExec
	objectID      uintptr // CUuserObject
	captureMode   int32   // CUstreamCaptureMode
	captureStatus int32   // CUstreamCaptureStatus
	physicalID    uint64  // CUmemGenericAllocationHandle
	handleTypes   uint32  // CUmemAllocationHandleType
)

const (
	success          result = 0
	errInvalid       result = 1
	errOutOfMemory   result = 2
	errInvalidDevice result = 101
	errNoPeerAccess  result = 217
	errInvalidHandle result = 400
	errIllegalState  result = 401
	errNotReady      result = 600
	errNotPermitted  result = 800
	errNotSupported  result = 801

	attrHostPageTables attribute = 100
	attrVirtualMemory  attribute = 102
	attrPosixHandles   attribute = 103
	attrRDMA           attribute = 110
	attrWideCounters   attribute = 122
	attrFabricHandles  attribute = 128
	attrMulticast      attribute = 132
	attrHostNode       attribute = 134

	handlePosix  handleTypes = 1
	handleFabric handleTypes = 8

	captureRelaxed captureMode   = 2
	notCapturing   captureStatus = 0

	allocationPinned       = 1
	locationDevice         = 1
	locationHost           = 2
	locationHostNode       = 3
	hostPortable           = 1
	hostDeviceMapped       = 2
	accessReadWrite        = 3
	granularityRecommended = 1
	streamNonBlocking      = 1
	eventDisableTiming     = 2
	waitAtLeast            = 0
	objectNoDestructorSync = 1
	objectMove             = 1

	streamLegacy    device.StreamID = 1
	streamPerThread device.StreamID = 2
)

// fatal reports whether r means that work has crashed, so that the context cannot be used any more.
func (r result) fatal() bool {
	switch r {
	case 214, 220: // These are the uncorrectable errors of ECC memory and of NVLink.
		return true
	case 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911: // After these, cuda.h says that the process must restart.
		return true
	default:
		return false
	}
}

// misuse reports whether r blames the arguments, or a call that a capture forbids.
func (r result) misuse() bool {
	return r == errInvalid || r == errIllegalState || r >= 900 && r <= 908
}

// location is CUmemLocation.
type location struct {
	_        structs.HostLayout
	kind, id int32
}

// properties is CUmemAllocationProp.
type properties struct {
	_           structs.HostLayout
	kind        int32
	handleTypes handleTypes
	location    location
	_           uintptr // Windows only
	_           uint8   // compression
	rdma        uint8
	_           [6]uint8
}

// access is CUmemAccessDesc.
type access struct {
	_        structs.HostLayout
	location location
	flags    int32
}

// streamInfo is what the driver says of a stream's handle.
type streamInfo struct {
	serial, capture uint64
	graph           graphID
	status          captureStatus
}

// api is the part of the driver that this package calls. Tests fill it with a fake.
type api struct {
	init           func(flags uint32) result
	version        func(version *int32) result
	errorName      func(r result, name **byte) result
	deviceCount    func(count *int32) result
	deviceGet      func(g *gpu, ordinal int32) result
	deviceName     func(name *byte, length int32, g gpu) result
	deviceUUID     func(uuid *[16]byte, g gpu) result
	deviceMemory   func(total *device.Size, g gpu) result
	attribute      func(value *int32, a attribute, g gpu) result
	canAccessPeer  func(can *int32, from, to gpu) result
	retainContext  func(c *contextID, g gpu) result
	releaseContext func(g gpu) result
	pushContext    func(c contextID) result
	popContext     func(c *contextID) result
	getContext     func(c *contextID) result
	contextSync    func() result

	memoryInfo   func(free, total *device.Size) result
	granularity  func(size *device.Size, p *properties, option uint32) result
	create       func(h *physicalID, size device.Size, p *properties, flags uint64) result
	release      func(h physicalID) result
	reserve      func(p *device.Ptr, size, alignment device.Size, hint device.Ptr, flags uint64) result
	unreserve    func(p device.Ptr, size device.Size) result
	mapMemory    func(p device.Ptr, size, offset device.Size, h physicalID, flags uint64) result
	unmapMemory  func(p device.Ptr, size device.Size) result
	setAccess    func(p device.Ptr, size device.Size, list *access, count uintptr) result
	hostAlloc    func(p *device.Ptr, size device.Size, flags uint32) result
	hostFree     func(p device.Ptr) result
	upload       func(dst device.Ptr, src *byte, n device.Size, s device.StreamID) result
	download     func(dst *byte, src device.Ptr, n device.Size, s device.StreamID) result
	copyOnDevice func(dst, src device.Ptr, n device.Size, s device.StreamID) result
	fill         func(dst device.Ptr, value uint8, n device.Size, s device.StreamID) result

	exportFile   func(fd *int32, h physicalID, kind handleTypes, flags uint64) result
	exportFabric func(handle *[64]byte, h physicalID, kind handleTypes, flags uint64) result
	importFile   func(h *physicalID, fd uintptr, kind handleTypes) result
	importFabric func(h *physicalID, handle *[64]byte, kind handleTypes) result
	writeValue   func(s device.StreamID, p device.Ptr, value uint64, flags uint32) result // nil before CUDA 11.7
	waitValue    func(s device.StreamID, p device.Ptr, value uint64, flags uint32) result // likewise

	streamCreate  func(s *device.StreamID, flags uint32) result
	streamDestroy func(s device.StreamID) result
	streamSync    func(s device.StreamID) result
	streamQuery   func(s device.StreamID) result
	streamInfo    func(s device.StreamID) (info streamInfo, failedCall string, r result) // nil before CUDA 12.0
	streamContext func(s device.StreamID, c *contextID) result
	streamWait    func(s device.StreamID, e eventID, flags uint32) result
	launchHost    func(s device.StreamID, callback, argument uintptr) result
	eventCreate   func(e *eventID, flags uint32) result
	eventDestroy  func(e eventID) result
	eventRecord   func(e eventID, s device.StreamID) result
	eventQuery    func(e eventID) result
	eventElapsed  func(milliseconds *float32, start, end eventID) result

	exchangeMode func(mode *captureMode) result
	beginCapture func(s device.StreamID, mode captureMode) result
	endCapture   func(s device.StreamID, g *graphID) result
	isCapturing  func(s device.StreamID, status *captureStatus) result
	instantiate  func(e *execID, g graphID, flags uint64) result // nil before CUDA 11.4
	graphLaunch  func(e execID, s device.StreamID) result
	graphDestroy func(g graphID) result
	execDestroy  func(e execID) result

	// These are nil before CUDA 11.3.
	objectCreate  func(o *objectID, argument, destructor uintptr, references, flags uint32) result
	objectRelease func(o objectID, references uint32) result
	graphRetain   func(g graphID, o objectID, references, flags uint32) result
}

func bind(l *dylib.Library) (*api, error) {
	a := new(api)
	dylib.Bind(l, &a.init, "cuInit")
	dylib.Bind(l, &a.version, "cuDriverGetVersion")
	dylib.Bind(l, &a.errorName, "cuGetErrorName")
	dylib.Bind(l, &a.deviceCount, "cuDeviceGetCount")
	dylib.Bind(l, &a.deviceGet, "cuDeviceGet")
	dylib.Bind(l, &a.deviceName, "cuDeviceGetName")
	if !dylib.BindOptional(l, &a.deviceUUID, "cuDeviceGetUuid_v2") { // which tells MIG instances apart
		dylib.Bind(l, &a.deviceUUID, "cuDeviceGetUuid")
	}
	dylib.Bind(l, &a.deviceMemory, "cuDeviceTotalMem_v2")
	dylib.Bind(l, &a.attribute, "cuDeviceGetAttribute")
	dylib.Bind(l, &a.canAccessPeer, "cuDeviceCanAccessPeer")
	dylib.Bind(l, &a.retainContext, "cuDevicePrimaryCtxRetain")
	dylib.Bind(l, &a.releaseContext, "cuDevicePrimaryCtxRelease_v2")

	dylib.Bind(l, &a.memoryInfo, "cuMemGetInfo_v2")
	dylib.Bind(l, &a.granularity, "cuMemGetAllocationGranularity")
	dylib.Bind(l, &a.create, "cuMemCreate")
	dylib.Bind(l, &a.release, "cuMemRelease")
	dylib.Bind(l, &a.reserve, "cuMemAddressReserve")
	dylib.Bind(l, &a.unreserve, "cuMemAddressFree")
	dylib.Bind(l, &a.mapMemory, "cuMemMap")
	dylib.Bind(l, &a.unmapMemory, "cuMemUnmap")
	dylib.Bind(l, &a.setAccess, "cuMemSetAccess")
	dylib.Bind(l, &a.hostAlloc, "cuMemHostAlloc")
	dylib.Bind(l, &a.hostFree, "cuMemFreeHost")
	dylib.Bind(l, &a.upload, "cuMemcpyHtoDAsync_v2")
	dylib.Bind(l, &a.download, "cuMemcpyDtoHAsync_v2")
	dylib.Bind(l, &a.copyOnDevice, "cuMemcpyDtoDAsync_v2")
	dylib.Bind(l, &a.fill, "cuMemsetD8Async")

	dylib.Bind(l, &a.exportFile, "cuMemExportToShareableHandle")
	dylib.Bind(l, &a.exportFabric, "cuMemExportToShareableHandle")
	dylib.Bind(l, &a.importFile, "cuMemImportFromShareableHandle")
	dylib.Bind(l, &a.importFabric, "cuMemImportFromShareableHandle")
	dylib.BindOptional(l, &a.writeValue, "cuStreamWriteValue64_v2")
	dylib.BindOptional(l, &a.waitValue, "cuStreamWaitValue64_v2")

	dylib.Bind(l, &a.streamCreate, "cuStreamCreate")
	dylib.Bind(l, &a.streamDestroy, "cuStreamDestroy_v2")
	dylib.Bind(l, &a.streamSync, "cuStreamSynchronize")
	dylib.Bind(l, &a.streamContext, "cuStreamGetCtx")
	dylib.Bind(l, &a.launchHost, "cuLaunchHostFunc")
	dylib.Bind(l, &a.eventCreate, "cuEventCreate")
	dylib.Bind(l, &a.eventDestroy, "cuEventDestroy_v2")
	dylib.Bind(l, &a.eventElapsed, "cuEventElapsedTime")

	dylib.Bind(l, &a.beginCapture, "cuStreamBeginCapture_v2")
	dylib.Bind(l, &a.endCapture, "cuStreamEndCapture")
	dylib.Bind(l, &a.isCapturing, "cuStreamIsCapturing")
	dylib.BindOptional(l, &a.instantiate, "cuGraphInstantiateWithFlags")
	dylib.Bind(l, &a.graphLaunch, "cuGraphLaunch")
	dylib.Bind(l, &a.graphDestroy, "cuGraphDestroy")
	dylib.Bind(l, &a.execDestroy, "cuGraphExecDestroy")
	a.bindFrequent(l)
	a.bindInterop(l)
	return a, l.Err()
}

// bindFrequent binds, without reflection, the calls that every collective makes.
func (a *api) bindFrequent(l *dylib.Library) {
	push, pop, exchange := l.Find("cuCtxPushCurrent_v2"), l.Find("cuCtxPopCurrent_v2"), l.Find("cuThreadExchangeStreamCaptureMode")
	get, record, query, wait := l.Find("cuCtxGetCurrent"), l.Find("cuEventRecord"), l.Find("cuEventQuery"), l.Find("cuStreamWaitEvent")
	a.pushContext = func(c contextID) result { return result(push.Call(uintptr(c))) }
	a.popContext = func(c *contextID) result {
		return result(pop.Call(uintptr(unsafe.Pointer(c))))
	}
	a.getContext = func(c *contextID) result {
		return result(get.Call(uintptr(unsafe.Pointer(c))))
	}
	a.exchangeMode = func(m *captureMode) result {
		return result(exchange.Call(uintptr(unsafe.Pointer(m))))
	}
	a.eventRecord = func(e eventID, s device.StreamID) result {
		return result(record.Call(uintptr(e), uintptr(s)))
	}
	a.eventQuery = func(e eventID) result { return result(query.Call(uintptr(e))) }
	a.streamWait = func(s device.StreamID, e eventID, flags uint32) result {
		return result(wait.Call(uintptr(s), uintptr(e), uintptr(flags)))
	}
}

// streamInfos spares each call of streamInfo a heap allocation for the driver to write to.
var streamInfos = sync.Pool{New: func() any { return new(streamInfo) }}

// bindInterop binds the calls about other libraries' streams.
func (a *api) bindInterop(l *dylib.Library) {
	dylib.Bind(l, &a.contextSync, "cuCtxSynchronize")
	dylib.BindOptional(l, &a.objectCreate, "cuUserObjectCreate")
	dylib.BindOptional(l, &a.objectRelease, "cuUserObjectRelease")
	dylib.BindOptional(l, &a.graphRetain, "cuGraphRetainUserObject")
	query, getSerial, captureInfo := l.Find("cuStreamQuery"), l.FindOptional("cuStreamGetId"), l.FindOptional("cuStreamGetCaptureInfo_v2")
	a.streamQuery = func(s device.StreamID) result { return result(query.Call(uintptr(s))) }
	if getSerial == 0 || captureInfo == 0 {
		return
	}
	a.streamInfo = func(s device.StreamID) (streamInfo, string, result) {
		info := streamInfos.Get().(*streamInfo)
		defer streamInfos.Put(info)
		*info = streamInfo{}
		r := result(captureInfo.Call(uintptr(s), uintptr(unsafe.Pointer(&info.status)), uintptr(unsafe.Pointer(&info.capture)), uintptr(unsafe.Pointer(&info.graph)), 0, 0))
		if r != success || info.status != notCapturing { // The driver refuses cuStreamGetId during a capture.
			return *info, "cuStreamGetCaptureInfo", r
		}
		r = result(getSerial.Call(uintptr(s), uintptr(unsafe.Pointer(&info.serial))))
		return *info, "cuStreamGetId", r
	}
}
