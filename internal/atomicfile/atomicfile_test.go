package atomicfile_test

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/atomicfile"
)

func says(text string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	}
}

// holds checks a file's text, and its mode without following links.
func holds(t *testing.T, path, text string, mode fs.FileMode) {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, text, string(data))
	info, err := os.Lstat(path)
	require.NoError(t, err)
	assert.Equal(t, mode, info.Mode())
}

func TestWholeOrNotAtAll(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, atomicfile.Write("new/a", says("old")))
	failure := errors.New("no more")
	assert.Equal(t, failure, atomicfile.Write("new/a", func(w io.Writer) error {
		require.NoError(t, says("half")(w))
		holds(t, "new/a", "old", 0o600)
		return failure
	}))
	assert.Panics(t, func() { _ = atomicfile.Write("new/b", func(io.Writer) error { panic(failure) }) })
	holds(t, "new/a", "old", 0o600)
	entries, err := os.ReadDir("new")
	require.NoError(t, err)
	assert.Len(t, entries, 1)
}

func TestLinksAndPermissions(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, errors.Join(os.Mkdir("d", 0o700), os.Symlink("../file", "d/link"), os.Symlink("d/link", "outer")))
	require.NoError(t, atomicfile.Write("outer", says("made")))
	holds(t, "file", "made", 0o600)

	require.NoError(t, os.Chmod("file", 0o664))
	require.NoError(t, atomicfile.Write("outer", says("again")))
	holds(t, "file", "again", 0o664)

	require.NoError(t, atomicfile.Replace("outer", says("private")))
	holds(t, "outer", "private", 0o600)
	holds(t, "file", "again", 0o664)

	if os.Geteuid() != 0 {
		require.NoError(t, os.Chmod("file", 0o444))
		assert.ErrorIs(t, atomicfile.Write("file", says("no")), fs.ErrPermission)
	}
}

func TestAPipeStaysOne(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	require.NoError(t, syscall.Mkfifo(path, 0o600))
	reader, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	require.NoError(t, err)
	require.NoError(t, atomicfile.Write(path, says("through")))
	data, err := io.ReadAll(reader)
	require.NoError(t, errors.Join(err, reader.Close()))
	assert.Equal(t, "through", string(data))
}

// This is /dev/stdout when the shell has sent it to a file.
func TestADescriptorIsAddedTo(t *testing.T) {
	path := filepath.Join(t.TempDir(), "log")
	f, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	require.NoError(t, err)
	require.NoError(t, says("before ")(f))
	require.NoError(t, atomicfile.Write(fmt.Sprint("/dev/fd/", f.Fd()), says("during ")))
	require.NoError(t, errors.Join(says("after")(f), f.Close()))
	holds(t, path, "before during after", 0o600)
}

func TestErrorsNameTheTarget(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, errors.Join(os.Mkdir("d", 0o700), os.WriteFile("f", nil, 0o600), os.Symlink("loop", "loop")))
	for path, want := range map[string]string{
		"d": "is a directory", "absent/": "is a directory", "f/a": "not a directory", "loop": "too many levels of symbolic links",
	} {
		assert.EqualError(t, atomicfile.Write(path, says("")), "write "+path+": "+want)
	}
	assert.EqualError(t, atomicfile.Write("a", func(w io.Writer) error {
		require.NoError(t, w.(io.Closer).Close())
		return says("")(w)
	}), "write a: file already closed")
}
