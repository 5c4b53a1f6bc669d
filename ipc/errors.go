package ipc

import "errors"

// Errors of [Open], to test for with [errors.Is]. For a string that is no handle, the error matches alloc.ErrInvalid.
var (
	// ErrStale means that the owner has freed or resized the handle's block.
	ErrStale = errors.New("the handle's block has been freed by its owner")
	// ErrNoExporter means that the exporter's socket refused the connection, or ended it. The exporter
	// is closed or dead, or has dropped a receiver that stalled for the timeout of the owner's allocator.
	ErrNoExporter = errors.New("the exporter does not answer")
)
