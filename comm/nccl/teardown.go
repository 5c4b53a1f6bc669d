package nccl

import (
	"context"
	"errors"
	"sync"
)

// Revoke also aborts the siblings that are parked, since it cannot return without them.
func (e *engine) Revoke() error {
	defer e.giveUp.Store(true)
	e.revoked.Store(true)
	parked := e.siblings.abort()
	errs := make([]error, len(parked))
	var wg sync.WaitGroup
	for i, h := range parked {
		// The rank's own device may be closed by now. NCCL picks the right GPU itself.
		sibling := &engine{lib: e.lib, api: e.api, gpu: e.gpu, handle: h, ready: true}
		wg.Go(func() {
			errs[i] = errors.Join(unlessUnsupported(sibling.revoke()), e.last("ncclCommAbort", e.api.abort, h))
		})
	}
	err := e.revoke()
	wg.Wait()
	e.siblingErr = errors.Join(errs...)
	return err
}

func (e *engine) revoke() error {
	if !e.lib.CanRevoke() || !e.ready {
		return errors.ErrUnsupported
	}
	return e.call(context.Background(), "ncclCommRevoke", func() result { return e.api.revoke(e.handle, 0) })
}

func unlessUnsupported(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

func (e *engine) Abort() error {
	if !e.end() {
		return nil
	}
	return e.abort()
}

// abandon leaves a revoked communicator allocated. A capture adds its own reference to a
// registration, and a revoke is NCCL's last look at which graphs are gone. An abort
// would clean up the rest through state that it has freed, and crash.
func (e *engine) abandon() (leaked bool, err error) {
	if !e.lib.CanRevoke() || !mayRegisterGraphs() {
		return false, e.Abort()
	}
	if !e.end() {
		return false, nil
	}
	e.abortFlag.leave(true) // The revoke has ended its kernels.
	e.siblings.leave()
	return true, e.siblingErr
}

func (e *engine) abort() (err error) {
	defer e.siblings.leave()
	if !e.revoked.Load() { // the siblings' revokes wait for this one
		err = unlessUnsupported(e.Revoke())
	}
	abortErr := e.last("ncclCommAbort", e.api.abort, e.handle)
	if abortErr == nil {
		e.abortFlag.leave(true)
	}
	return errors.Join(err, e.siblingErr, abortErr)
}

func (e *engine) Close() error {
	if !e.end() || !e.owned {
		return nil
	}
	e.abortFlag.leave(false) // Its work has ended.
	handles, parked := e.siblings.park(e.handle)
	if !parked {
		return e.abort()
	}
	var errs []error
	for _, h := range handles {
		errs = append(errs, e.last("ncclCommDestroy", e.api.destroy, h))
	}
	return errors.Join(errs...)
}

// end shuts Err out, and reports whether this is the first call.
func (e *engine) end() bool {
	e.handleMu.Lock()
	first := !e.ended
	e.ended = true
	e.handleMu.Unlock()
	if first && e.link != nil {
		e.link.close()
	}
	return first
}

// last makes the last call on a handle, if set-up got as far as making one.
func (e *engine) last(name string, destroy func(Handle) result, h Handle) error {
	if h == 0 {
		return nil
	}
	return e.gpu.Do(func() error {
		if r := destroy(h); r != inProgress { // the handle is gone either way
			return e.api.check(name, r)
		}
		return nil
	})
}
