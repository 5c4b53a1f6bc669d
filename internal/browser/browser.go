// Package browser drives headless Chromium for tests, by the DevTools protocol over a pipe.
package browser

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Variable names the browser to use. If it is set, a test that cannot start it fails and does not skip.
const Variable = "SEGALLOC_CHROMIUM"

// patience is how long the browser may take over one answer, on a busy machine.
const patience = 2 * time.Minute

// Browser is a running Chromium. It is for one goroutine at a time.
type Browser struct {
	commands, answers *os.File
	reader            *bufio.Reader
	lastID            int
	pages             map[string]*Page // by session
}

func find(t testing.TB) string {
	if path := os.Getenv(Variable); path != "" {
		return path
	}
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	t.Skipf("there is no Chromium on PATH, and $%s is not set", Variable)
	return ""
}

// Start starts a browser with an empty profile, which can look up no name, and ends it with the test.
func Start(t testing.TB) *Browser {
	path := find(t)
	profile, err := os.MkdirTemp("", "chromium") //nolint:usetesting // TempDir fails the test if a dying child writes one more file
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(profile) })
	args := []string{
		"--headless", "--remote-debugging-pipe", "--user-data-dir=" + profile, "--disable-gpu", "--disable-dev-shm-usage",
		"--no-first-run", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--disable-extensions", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
		"--force-color-profile=srgb", "--disable-lcd-text",
	}
	if os.Geteuid() == 0 { // it will not start as root otherwise
		args = append(args, "--no-sandbox")
	}
	theirCommands, commands, err := os.Pipe()
	require.NoError(t, err)
	answers, theirAnswers, err := os.Pipe()
	require.NoError(t, err)
	log, err := os.CreateTemp(profile, "log")
	require.NoError(t, err)

	cmd := exec.Command(path, args...)
	cmd.ExtraFiles, cmd.Stderr, cmd.Env = []*os.File{theirCommands, theirAnswers}, log, append(os.Environ(), "TMPDIR="+profile)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, errors.Join(cmd.Start(), theirCommands.Close(), theirAnswers.Close(), log.Close()))
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_, _, _ = cmd.Wait(), commands.Close(), answers.Close()
	})

	b := &Browser{commands: commands, answers: answers, reader: bufio.NewReader(answers), pages: map[string]*Page{}}
	if err := b.call("", "Browser.getVersion", nil, nil); err != nil {
		said, _ := os.ReadFile(log.Name())
		t.Fatalf("%s did not start: %v\n%s", path, err, said)
	}
	return b
}

// params are the arguments of a command.
type params map[string]any

// message is a command's answer, or an event.
type message struct {
	ID             int
	SessionID      string
	Method         string
	Params, Result json.RawMessage
	Error          *struct{ Message string }
}

// call sends a command, and decodes its answer into result if that is not nil.
func (b *Browser) call(session, method string, args params, result any) error {
	b.lastID++
	command, err := json.Marshal(struct {
		ID      int    `json:"id"`
		Session string `json:"sessionId,omitempty"`
		Method  string `json:"method"`
		Params  params `json:"params,omitempty"`
	}{b.lastID, session, method, args})
	if err != nil {
		return err
	}
	if _, err := b.commands.Write(append(command, 0)); err != nil {
		return err
	}
	for {
		switch m, err := b.next(); {
		case err != nil:
			return fmt.Errorf("%s: %w", method, err)
		case m.ID != b.lastID:
		case m.Error != nil:
			return fmt.Errorf("%s: %s", method, m.Error.Message)
		case result == nil:
			return nil
		default:
			return json.Unmarshal(m.Result, result)
		}
	}
}

// next reads a message, and tells the page that an event is about.
func (b *Browser) next() (m message, err error) {
	deadline := b.answers.SetReadDeadline(time.Now().Add(patience))
	text, err := b.reader.ReadBytes(0)
	if err = cmp.Or(deadline, err); err != nil {
		return m, err
	}
	if err := json.Unmarshal(text[:len(text)-1], &m); err != nil {
		return m, err
	}
	if p := b.pages[m.SessionID]; p != nil && m.Method != "" {
		return m, p.observe(m)
	}
	return m, nil
}
