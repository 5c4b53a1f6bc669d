package dylib

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const source = `
int digits(long a, long b, long c, long d, long e, long f, long g, long h) {
	return -(a + 10*(b + 10*(c + 10*(d + 10*(e + 10*(f + 10*(g + 10*h)))))));
}
int store(int *p, int value) { *p = value; return 0; }
`

func build(t testing.TB) *Library {
	cc, err := exec.LookPath("cc")
	if err != nil {
		t.Skip("needs a C compiler")
	}
	path := filepath.Join(t.TempDir(), "lib")
	require.NoError(t, os.WriteFile(path+".c", []byte(source), 0o600))
	require.NoError(t, exec.CommandContext(t.Context(), cc, "-shared", "-fPIC", "-o", path+".so", path+".c").Run())
	l, err := Open(path + ".so")
	require.NoError(t, err)
	return l
}

func TestCall(t *testing.T) {
	l := build(t)
	digits := l.Find("digits")
	assert.EqualValues(t, -21, digits.Call(1, 2, 0, 0, 0, 0, 0, 0))
	require.NoError(t, l.Err())
	l.Find("absent")
	assert.ErrorContains(t, l.Err(), "absent")

	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for i := range 20000 {
				if got := digits.Call(uintptr(i%10), 2, 3, 4, 5, 6, 7, 8); got != int32(-87654320-i%10) {
					t.Errorf("call %d gave %d", i, got)
					return
				}
			}
		})
	}
	runtime.GC()
	wg.Wait()
}

func TestCallMovesWhatItPointsAtToTheHeap(t *testing.T) {
	store := build(t).Find("store")
	var stored int32
	plain := testing.AllocsPerRun(1000, func() {
		store.Call(uintptr(unsafe.Pointer(&stored)), 7)
	})
	assert.EqualValues(t, 7, stored)

	// A stack can move during the call, so a local variable must cost one more allocation.
	withLocal := testing.AllocsPerRun(1000, func() {
		var local int32
		store.Call(uintptr(unsafe.Pointer(&local)), 7)
	})
	assert.Greater(t, withLocal, plain)
}

func BenchmarkCall(b *testing.B) {
	digits := build(b).Find("digits")
	b.ReportAllocs()
	for b.Loop() {
		digits.Call(1, 2)
	}
}
