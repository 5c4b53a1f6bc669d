// Package nccl makes communicators with NVIDIA's NCCL, which it loads at run
// time: it needs no SDK and no cgo.
//
// [Library.Join] makes a group of a job's processes, [Library.CreateAll] one of this
// process's GPUs, and [Library.Create] one rank of any. [Library.Adopt] takes
// a communicator that the application made itself. Either way every segment of the
// allocator stays registered with it, so NCCL can move blocks without a copy.
package nccl

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"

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
	// MinVersion is the first that registers buffers.
	MinVersion Version = 21900
	// RevokeVersion is the first in which an abort is safe for the peers.
	RevokeVersion Version = 22807
	// SharedGPUVersion is the first that allows two ranks on one GPU, for tests,
	// given NCCL_MULTI_RANK_GPU_ENABLE=1 and NCCL_NVLS_ENABLE=0.
	SharedGPUVersion Version = 23003
)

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

	mu       sync.Mutex
	live     map[Handle]*engine
	siblings map[UniqueID]*siblings
}

// Load loads the library at path. An empty path means the one that
// SEGALLOC_NCCL names, or else libnccl.so.2 from the loader's search path.
//
// It sets NCCL_GRAPH_REGISTER=0 unless that variable has a value. Otherwise NCCL would
// register each buffer of a captured collective as one allocation, which a block that spans pages is not.
func Load(path string) (*Library, error) {
	if err := os.Setenv(graphRegister, cmp.Or(os.Getenv(graphRegister), "0")); err != nil {
		return nil, fmt.Errorf("nccl: %w", err)
	}
	path = cmp.Or(path, os.Getenv(PathVariable), defaultName)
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

func newLibrary(a *api, path string, version Version) *Library {
	return &Library{api: a, path: path, version: version, live: map[Handle]*engine{}, siblings: map[UniqueID]*siblings{}}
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
