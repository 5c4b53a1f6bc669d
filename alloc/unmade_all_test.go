package alloc_test

import (
	"reflect"
	"testing"

	"github.com/segalloc/segalloc/alloc"
)

func TestNoMethodOfANilOrZeroAllocatorPanics(t *testing.T) {
	for method := range reflect.TypeFor[*alloc.Allocator]().Methods() {
		if method.Name != "Inspect" && method.Name != "StreamCount" {
			callWithZeros(t, (*alloc.Allocator)(nil), method.Name)
			callWithZeros(t, new(alloc.Allocator), method.Name)
		}
	}
}
