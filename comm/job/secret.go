package job

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Secret is a string that does not show when it is printed or logged.
type Secret string

// String hides the secret.
func (s Secret) String() string {
	if s == "" {
		return ""
	}
	return "(hidden)"
}

// GoString hides the secret.
func (s Secret) GoString() string { return strconv.Quote(s.String()) }

// MarshalText hides the secret.
func (s Secret) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// parseSecret drops what an editor or a shell adds to a secret: a byte order mark, spaces and line ends.
func parseSecret(text string) Secret {
	return Secret(strings.TrimSpace(strings.TrimPrefix(text, "\uFEFF")))
}

// secretFile is where the user's own secret is kept, under the home directory.
const secretFile = ".segalloc/secret"

// withSecret gives the user's own secret to a job that has none. A job on loopback needs one too, since other users of the machine can connect to it.
func (e Env) withSecret() (Env, error) {
	if e.Secret != "" || e.Size == 1 {
		return e, nil
	}
	home, err := os.UserHomeDir()
	if err == nil {
		e.Secret, err = loadSecret(filepath.Join(home, secretFile))
	}
	if err != nil {
		return e, invalid("a job needs a secret: %v; set SEGALLOC_SECRET to the same long random string on every rank, or repair ~/%s", err, secretFile)
	}
	return e, nil
}

// loadSecret reads the secret at path, which it makes first if there is none.
func loadSecret(path string) (Secret, error) {
	secret, err := readSecret(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return secret, err
	}
	createErr := createSecret(path)
	// Another rank may have won the race, and an NFS client may remember for a moment that the file was missing.
	for range 20 {
		if secret, err = readSecret(path); !errors.Is(err, fs.ErrNotExist) {
			return secret, err
		}
		if createErr != nil && !errors.Is(createErr, fs.ErrExist) {
			return "", createErr
		}
		time.Sleep(100 * time.Millisecond)
	}
	return "", err
}

// createSecret writes a whole file under another name, and then links it to path. A link never
// replaces a file and is atomic on NFS too, so all ranks read the same secret, and never a part of it.
func createSecret(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft := path + "." + rand.Text()
	f, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(draft) //nolint:errcheck // a draft that stays is private, and is never read
	_, err = fmt.Fprintln(f, rand.Text())
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Link(draft, path)
}

func readSecret(path string) (Secret, error) {
	const maxLength = 4096
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return "", err
	case !info.Mode().IsRegular() || info.Size() > maxLength:
		return "", fmt.Errorf("%s is not a file of at most %d bytes", path, maxLength)
	case info.Mode().Perm()&0o077 != 0:
		return "", fmt.Errorf("%s is open to other users (run chmod 600 on it)", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	secret := parseSecret(string(text))
	if secret == "" || strings.ContainsAny(string(secret), "\x00\r\n") {
		return "", fmt.Errorf("%s must hold one line of UTF-8 text (delete it to get a new secret)", path)
	}
	return secret, nil
}
