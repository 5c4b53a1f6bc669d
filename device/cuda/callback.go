package cuda

import (
	"sync"
	"sync/atomic"

	"github.com/ebitengine/purego"
)

// A C callback is never freed and carries one word, so all devices share one,
// and the word is the key of a function that has not run yet.
var (
	sharedCallback = sync.OnceValue(func() uintptr { return purego.NewCallback(runCallback) })
	callbacks      sync.Map // from key to func()
	lastKey        atomic.Uintptr
)

// newCallback returns a CUhostFn and its argument, which call f once. It runs on a thread of the driver's, and must not call the driver.
func newCallback(f func()) (callback, key uintptr) {
	key = lastKey.Add(1)
	callbacks.Store(key, f)
	return sharedCallback(), key
}

func cancelCallback(key uintptr) { callbacks.Delete(key) }

func runCallback(key uintptr) {
	if f, ok := callbacks.LoadAndDelete(key); ok {
		f.(func())()
	}
}
