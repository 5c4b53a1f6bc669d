package job

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

// beyondLoopback is never joined with a secret, so no test listens or dials for it.
var beyondLoopback = Env{Size: 2, Master: "head.invalid:1"}

func TestRanksThatStartAtOnceMakeOneSecret(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	var waits []func() (Env, error)
	for range 32 {
		waits = append(waits, soon(beyondLoopback.withSecret))
	}
	envs := results(t, waits)
	assert.GreaterOrEqual(t, len(envs[0].Secret), 26)
	for _, env := range envs {
		assert.Equal(t, envs[0], env)
	}
	files, err := os.ReadDir(filepath.Dir(filepath.Join(home, secretFile)))
	require.NoError(t, err)
	require.Len(t, files, 1)
	info, err := files[0].Info()
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())

	t.Setenv("HOME", t.TempDir())
	other, err := beyondLoopback.withSecret()
	require.NoError(t, err)
	assert.NotEqual(t, envs[0], other)
}

func TestOnlyAJobOfSeveralWithNoSecretNeedsAHome(t *testing.T) {
	t.Setenv("HOME", "")
	for _, env := range []Env{
		{Size: 1}, {Size: 2, Master: "head:1", Secret: "s"},
	} {
		got, err := env.withSecret()
		assert.NoError(t, err)
		assert.Equal(t, env, got)
	}
	for _, home := range []string{"", os.DevNull} {
		t.Setenv("HOME", home)
		_, err := beyondLoopback.withSecret()
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		assert.ErrorContains(t, err, "set SEGALLOC_SECRET")
	}
}

func TestAJobOnLoopbackRefusesARankWithoutTheUsersSecret(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	envs := places(t, 2)
	envs[0].Secret, envs[1].Secret = "", ""
	master := joinSoon(bounded(t), t, envs[0])

	otherUser := newJob(envs[1])
	defer otherUser.halt()
	require.ErrorIs(t, otherUser.join(bounded(t)), ErrRefused)

	jobs := results(t, []func() (*Job, error){master, joinSoon(bounded(t), t, envs[1])})
	allGet(t, []int{0, 1}, meetSoon(bounded(t), jobs, 0))
}

func TestSecretFiles(t *testing.T) {
	read := func(text string, mode os.FileMode) (Secret, error) {
		path := filepath.Join(t.TempDir(), "secret")
		require.NoError(t, os.WriteFile(path, []byte(text), mode))
		require.NoError(t, os.Chmod(path, mode))
		return loadSecret(path)
	}
	for _, text := range []string{"sesame", "sesame\n", "sesame\r\n", "\uFEFFsesame\r\n\r\n", "\n sesame \n"} {
		secret, err := read(text, 0o400)
		assert.NoError(t, err)
		assert.Equal(t, "sesame", string(secret), "%q", text)
	}
	for _, text := range []string{"", "\r\n", "# mine\nsesame\n", "\xff\xfes\x00e\x00", strings.Repeat("x", 5000)} {
		_, err := read(text, 0o600)
		assert.Error(t, err, "%.20q", text)
	}
	_, err := read("sesame", 0o640)
	assert.ErrorContains(t, err, "chmod 600")
}
