package ipc_test

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/ipc"
)

// envChild is set in a child process, to what its parent has to tell it.
const envChild = "SEGALLOC_TEST_CHILD"

// child returns a command that runs the same test in another process.
func child(t *testing.T, message any) *exec.Cmd {
	text, err := json.Marshal(message)
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=2m")
	cmd.Env = append(os.Environ(), envChild+"="+string(text), "GORACE=atexit_sleep_ms=0")
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	return cmd
}

func limitOpenFiles(t *testing.T, n uint64) {
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: n, Max: n}))
}

func TestAnotherProcessMapsMorePagesThanItMayOpenFiles(t *testing.T) {
	if text := os.Getenv(envChild); text != "" {
		var blocks []shared
		require.NoError(t, json.Unmarshal([]byte(text), &blocks))
		readAndAnswer(t, blocks)
		return
	}
	o := newOwner(t)
	small, large := o.block(512), o.spanning()
	require.NoError(t, child(t, []shared{o.share(small), o.share(large)}).Run())
	got := make([]byte, 6)
	for _, end := range []device.Ptr{small.Ptr().Add(small.Size()), large.Ptr().Add(large.Size())} {
		require.NoError(t, o.dev.DefaultStream().Download(t.Context(), got, end.Add(-6)))
		assert.Equal(t, "answer", string(got))
	}
}

// readAndAnswer checks each block, and writes to its last bytes.
func readAndAnswer(t *testing.T, blocks []shared) {
	dev := newReceiver(t)
	before := descriptors(t)
	limitOpenFiles(t, manyPages/2)
	for _, s := range blocks {
		m, err := ipc.Open(t.Context(), dev, s.Handle)
		require.NoError(t, err)
		s.checkMarks(t, dev, m)
		assert.NoError(t, dev.DefaultStream().Upload(m.Ptr().Add(s.Offset+s.Size-6), []byte("answer")))
		assert.NoError(t, dev.DefaultStream().Synchronize(t.Context()))
		assert.NoError(t, m.Close())
	}
	limitOpenFiles(t, ipc.BatchSize)
	assert.ErrorContains(t, blocks[1].read(t, dev), "limit on open files")
	assert.Equal(t, before, descriptors(t))
}

func TestAKilledReceiverLetsGoOfTheBlock(t *testing.T) {
	if text := os.Getenv(envChild); text != "" {
		var s shared
		require.NoError(t, json.Unmarshal([]byte(text), &s))
		_, err := ipc.Open(t.Context(), newReceiver(t), s.Handle)
		require.NoError(t, err)
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
		select {}
	}
	o := newOwner(t)
	b := o.block(512)
	require.ErrorContains(t, child(t, o.share(b)).Run(), "killed")
	require.NoError(t, o.Free(b))
	assert.Eventually(t, func() bool { return o.EmptyCache() == nil && o.Stats().ReservedBytes.All.Current == 0 }, time.Minute, time.Millisecond)
}

func TestAKilledExporterIsAnErrorAndItsMemoryLasts(t *testing.T) {
	if os.Getenv(envChild) != "" {
		o := newOwner(t)
		require.NoError(t, json.NewEncoder(os.NewFile(3, "to the parent")).Encode(o.share(o.spanning())))
		_, err := io.ReadAll(os.Stdin)
		require.Fail(t, "it was not killed", "%v", err)
	}
	in, theirs, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, in.Close()) }()
	cmd := child(t, nil)
	cmd.ExtraFiles = []*os.File{theirs}
	_, err = cmd.StdinPipe() // The child waits on it.
	require.NoError(t, errors.Join(err, cmd.Start(), theirs.Close()))
	var s shared
	require.NoError(t, json.NewDecoder(in).Decode(&s))

	dev := newReceiver(t)
	before := descriptors(t)
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	dev.at("ImportAt", ipc.BatchSize+1, func() error {
		assert.NoError(t, cmd.Process.Kill())
		assert.ErrorContains(t, cmd.Wait(), "killed")
		return nil
	})
	for range 2 { // The exporter dies during the first call.
		err := s.read(t, dev)
		assert.ErrorIs(t, err, ipc.ErrNoExporter)
		assert.ErrorContains(t, err, "its process has ended")
	}
	s.checkMarks(t, dev, m)
	assert.NoError(t, m.Close())
	assert.Equal(t, before, descriptors(t))
}
