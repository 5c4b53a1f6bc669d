//go:build !linux && !darwin

package atomicfile

import "os"

func createDraft(dir string) (f *os.File, unlock func(), err error) {
	f, err = os.CreateTemp(dir, unlockedDraft)
	return f, func() {}, err
}
