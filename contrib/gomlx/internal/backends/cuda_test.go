package backends

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/contrib/gomlx/internal/seam"
)

// These tables stand for later versions of the cuda back end.

type result int32

func TestATableThatHasChangedIsRefusedByName(t *testing.T) {
	for want, api := range map[string]seam.Struct{
		"has no field cuMemAllocAsync like func(*uint64, uintptr, uintptr)": seam.Of(&struct{}{}),
		"has no field cuMemAlloc like":                                      seam.Of(&struct{ cuMemAlloc func(*uint32, uintptr) result }{}),
		"has no field cuMemFree like":                                       seam.Of(&struct{ cuMemFree func(uint64, uintptr) result }{}),
		"it also gets or frees memory with cuMemAllocManaged":               seam.Of(&struct{ cuMemAllocManaged func() result }{}),
		"has no field api like a structure":                                 seam.Of(&struct{ api int }{}).In("api"),
	} {
		_, err := findTable(api)
		err = cudaModule.Refuse(err)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "cannot serve github.com/gomlx/compute-cuda v0.1.10")
		assert.ErrorContains(t, err, want)
	}
}

func TestLanesThatHaveChangedAreRefusedByName(t *testing.T) {
	type lane struct{ forkStreams []uint32 }
	for want, backend := range map[string]seam.Struct{
		"has no field allLanes like a slice of pointers": seam.Of(&struct{ allLanes []lane }{}),
		"has no field forkStreams like []uintptr":        seam.Of(&struct{ allLanes []*lane }{[]*lane{{forkStreams: nil}}}),
	} {
		err := prepareLanes(backend, nil)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, want)
	}
}

func TestAFieldWithOtherTypeNamesIsFound(t *testing.T) {
	_, err := findTable(seam.Of(&struct{ cuMemFree func(uint64) result }{}))
	assert.NotContains(t, err.Error(), "cuMemFree like")
}
