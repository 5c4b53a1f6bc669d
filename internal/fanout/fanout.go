// Package fanout makes several calls at the same time, for calls that may wait for each other, as those of a group's ranks do.
// It stands in for errgroup, which the allocator, the hooks and package comm may not depend on.
package fanout

import (
	"context"
	"errors"
	"sync"
)

// All calls f for each item, and joins the errors in the items' order.
func All[T any](items []T, f func(T) error) error {
	errs := make([]error, len(items))
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { errs[i] = f(item) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// First calls f for 0 to n-1. The first call to fail ends the others' context, and its error is returned once all have.
func First(ctx context.Context, n int, f func(ctx context.Context, i int) error) (first error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var wg sync.WaitGroup
	var once sync.Once
	for i := range n {
		wg.Go(func() {
			if err := f(ctx, i); err != nil {
				once.Do(func() { first = err })
				cancel(err)
			}
		})
	}
	wg.Wait()
	return first
}
