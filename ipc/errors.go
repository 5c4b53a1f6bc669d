package ipc

import "errors"

// Errors of [Open], to test for with [errors.Is]. For a string that is no handle, the error matches alloc.ErrInvalid.
var (
	// ErrStale means that the owner has released a segment of the handle's.
	ErrStale = errors.New("the handle's memory has been released by its owner")
	// ErrNoExporter means that the exporter's socket refused the connection, or ended it.
	ErrNoExporter = errors.New("the exporter does not answer")
)
