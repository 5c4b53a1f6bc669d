package alloc_test

import (
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

// nosyLog keeps log lines, and at each one calls what takes all of the allocator's locks.
type nosyLog struct {
	lines []string
	peek  func()
}

func (l *nosyLog) Write(line []byte) (int, error) {
	_, rest, _ := strings.Cut(strings.TrimSpace(string(line)), " ") // less the time
	if l.lines = append(l.lines, rest); l.peek != nil {
		l.peek()
	}
	return len(line), nil
}

func (l *nosyLog) option(level slog.Level) alloc.Option {
	return alloc.WithLogger(slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: level})))
}

func (l *nosyLog) want(t *testing.T, prefixes ...string) {
	t.Helper()
	require.Len(t, l.lines, len(prefixes), l.lines)
	for i, prefix := range prefixes {
		assert.Regexp(t, "^"+regexp.QuoteMeta(prefix), l.lines[i])
	}
}

func TestLogLinesComeWithNoLockHeld(t *testing.T) {
	var log nosyLog
	r := newRig(t, torch, log.option(slog.LevelDebug), alloc.WithConf("expandable_segments:True"))
	log.peek = func() { _ = r.Var().String() }
	require.NoError(t, r.Configure("limit:40MiB"))
	p := r.namedPool("kv")
	r.allocFrom(p, 30*MiB)
	r.cannotAlloc(r.DefaultPool(), 20*MiB)
	require.NoError(t, errors.Join(p.Pause(t.Context(), alloc.DiscardContents), p.Resume(t.Context()), r.Close()))
	const warning = `level=WARN msg="setting has no effect" key=expandable_segments why=`
	const mapped, released = `level=DEBUG msg="segment mapped" id=1 pool=kv bytes=31457280`, `level=DEBUG msg="segment released" id=1`
	log.want(t, warning, warning, mapped,
		`level=ERROR msg="out of memory" pool=default requested_bytes=20971520 reason="held by another pool" error=`,
		released, `level=INFO msg="pool paused" pool=kv bytes=31457280`, mapped, `level=INFO msg="pool resumed" pool=kv`, released)
}

func TestDebugModeLogsWithNoLockHeld(t *testing.T) {
	var log nosyLog
	r := newDebugRig(t, log.option(slog.LevelInfo), alloc.WithPatience(time.Hour))
	log.peek = func() { _ = r.Check() }
	b := r.allocateHere(r.DefaultPool(), 1)
	r.scribble(r.DefaultStream(), b, 1, 1)
	assert.ErrorIs(t, r.Free(b), alloc.ErrCorrupt)
	r.allocateHere(r.DefaultPool(), 1)
	assert.ErrorIs(t, r.Close(), alloc.ErrLeak)
	log.want(t, `level=ERROR msg="memory check failed" error="memory corruption: overrun`, `level=ERROR msg="memory check failed" error="blocks were never freed`)
}
