package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/comm/internal/ncclenv"
	"github.com/segalloc/segalloc/internal/dylib"
)

// PathVariable is the environment variable that names the library to load.
const PathVariable = "SEGALLOC_NCCL"

const (
	defaultName   = "libnccl.so.2"
	graphRegister = "NCCL_GRAPH_REGISTER"
)

// Errors of [Load].
var (
	ErrNotFound = errors.New("NCCL not found")
	ErrTooOld   = errors.New("NCCL is too old")
)

// Version is a version as NCCL encodes it: 22807 is 2.28.7.
type Version int

// The versions that matter here.
const (
	// MinVersion is the first whose set-up is safe from any goroutine.
	MinVersion Version = 22703
	// RevokeVersion is the first in which an abort is safe for the peers.
	RevokeVersion Version = 22807
	// SharedGPUVersion is the first that allows two ranks on one GPU, for tests,
	// given NCCL_MULTI_RANK_GPU_ENABLE=1 and NCCL_NVLS_ENABLE=0.
	SharedGPUVersion Version = 23003
	// SpanVersion is the first that can register several pages as one, and in which NVLS is safe with any registered memory.
	SpanVersion Version = 23203

	// bindsInProcessVersion is the first that can be told to bind user buffers to multicast where ranks share a process.
	bindsInProcessVersion Version = 22800
	// windowVersion is the oldest on which windows have run. Some earlier ones return an ordinary registration in place of a window.
	windowVersion Version = 23007
	// copyEngineVersion is the first in which the first collective on the copy engines cannot hang.
	copyEngineVersion Version = 23102
)

// String returns the version as in "2.28.7".
func (v Version) String() string {
	if v < 10000 { // before 2.9, the major version counted thousands
		return fmt.Sprintf("%d.%d.%d", v/1000, v%1000/100, v%100)
	}
	return fmt.Sprintf("%d.%d.%d", v/10000, v%10000/100, v%100)
}

// Handle is an ncclComm_t.
type Handle uintptr

// UniqueID names a communicator that is to be made. One rank gets it from
// [Library.NewUniqueID] and sends it to the others by any means.
type UniqueID [128]byte

// Library is a loaded NCCL.
type Library struct {
	api     *api
	path    string
	version Version
	gather  func(context.Context, *engine, []byte) ([][]byte, error) // Tests of one rank stand in for its peers here.

	asyncErrorMu sync.Mutex // It is held around ncclCommGetAsyncError.

	mu       sync.Mutex
	live     map[Handle]*engine
	siblings map[UniqueID]*siblings
}

// Load loads the library at path. An empty path means the one that
// SEGALLOC_NCCL names, or else libnccl.so.2 from the loader's search path.
//
// It gives two of NCCL's settings a default of 0, in the environment. A value of your own, there or in nccl.conf, stays:
//
//   - With NCCL_GRAPH_REGISTER, NCCL would register the buffers of captured collectives by itself, whatever the ranks have agreed on.
//   - With NCCL_NVLS_UB_SIZE, each NVLS operation would wait for the machine's other ranks in a loop that no abort can end.
//
// NCCL reads each setting once for the process. If other code uses NCCL before Load, start the process with both set to 0.
// If NCCL was in the process already and NCCL_GRAPH_REGISTER was not set, Load takes the variable to be on: an abort may leave NCCL's
// memory allocated, as the package comment says, and a group that does not register all pools refuses to capture its operations.
// Nothing shows which value of NCCL_NVLS_UB_SIZE NCCL has kept. With the wrong one, Abort can time out once a peer has died.
func Load(path string) (*Library, error) {
	path = cmp.Or(path, os.Getenv(PathVariable), defaultName)
	if err := setDefaults(dylib.IsLoaded(path)); err != nil {
		return nil, fmt.Errorf("nccl: %w", err)
	}
	advice := fmt.Sprintf("install NCCL %v or later, or set %s to the path of its %s", MinVersion, PathVariable, defaultName)
	lib, err := dylib.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w; %s", ErrNotFound, err, advice)
	}
	var getVersion func(*int32) result
	var version int32
	if !dylib.BindOptional(lib, &getVersion, "ncclGetVersion") || getVersion(&version) != success {
		return nil, fmt.Errorf("%w: %s is some other library; %s", ErrNotFound, path, advice)
	}
	if Version(version) < MinVersion {
		return nil, fmt.Errorf("%w: %s is version %v; %s", ErrTooOld, path, Version(version), advice)
	}
	a, err := bind(lib)
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w; %s", ErrNotFound, path, err, advice)
	}
	return newLibrary(a, path, Version(version)), nil
}

// AsyncError returns a communicator's state as an ncclResult_t, as ncclCommGetAsyncError gives it. Use it in place of that
// call on an adopted communicator that is non-blocking. The call frees a job that has finished, so two at once can free it twice.
func (l *Library) AsyncError(h Handle) int32 {
	l.asyncErrorMu.Lock()
	defer l.asyncErrorMu.Unlock()
	var state result
	if r := l.api.asyncError(h, &state); r != success {
		return int32(r)
	}
	return int32(state)
}

// graphRegisterSetLate says that the application had loaded NCCL before Load switched NCCL_GRAPH_REGISTER off.
// NCCL reads the variable once for the process, so it may have kept the old value, for every communicator.
var graphRegisterSetLate atomic.Bool

func setDefaults(loaded bool) error {
	set, err := ncclenv.SetDefault(graphRegister, "0")
	if err != nil {
		return err
	}
	if set && loaded {
		graphRegisterSetLate.Store(true)
	}
	_, err = ncclenv.SetDefault("NCCL_NVLS_UB_SIZE", "0")
	return err
}

// mayRegisterGraphs reports whether NCCL may register the buffers of captured collectives by itself.
func mayRegisterGraphs() bool {
	return graphRegisterSetLate.Load() || !ncclenv.Is(graphRegister, 0)
}

func newLibrary(a *api, path string, version Version) *Library {
	return &Library{api: a, path: path, version: version, gather: gatherBytes, live: map[Handle]*engine{}, siblings: map[UniqueID]*siblings{}}
}

// Path returns the path or name that was loaded.
func (l *Library) Path() string { return l.path }

// Version returns the library's version.
func (l *Library) Version() Version { return l.version }

// CanRevoke reports whether the library has ncclCommRevoke. Without it,
// communicators are non-blocking, which makes each call slower, and an abort
// leaves registrations under unfinished work to NCCL, which can crash a peer.
func (l *Library) CanRevoke() bool { return l.api.revoke != nil }

// NewUniqueID starts listening for the ranks of a new communicator, on the
// network interface that NCCL_SOCKET_IFNAME selects.
func (l *Library) NewUniqueID() (UniqueID, error) {
	var id rawID
	err := l.api.check("ncclGetUniqueId", l.api.uniqueID(&id))
	return id.bytes, err
}
