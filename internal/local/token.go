package local

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// TokenFile is the name of the file that keeps a runtime's token across restarts.
const TokenFile = "token"

// LoadToken returns the token that is kept in a folder, or else a new one that
// [SaveToken] has yet to keep. It writes no file.
func LoadToken(dir string) (token string, saved bool, err error) {
	path := filepath.Join(dir, TokenFile)
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", false, fmt.Errorf("read the token: %w; run Keel as the file's owner, or remove it for a new token", err)
	}
	if token = strings.TrimSpace(string(data)); token == "" {
		// It begins with a word, so that no shell, URL or NATS server reads it as anything but a token.
		return "keel_" + rand.Text(), false, nil
	}
	_ = os.Chmod(path, 0o600) // A copy of the store may have opened it to others.
	return token, true, nil
}

// SaveToken keeps a token in a folder, for this user alone.
func SaveToken(dir, token string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := writePrivate(filepath.Join(dir, TokenFile), []byte(token+"\n")); err != nil {
		return err
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	_ = folder.Sync() // So that a power cut keeps the file's name. Windows cannot, and need not.
	return folder.Close()
}

// writePrivate replaces a file in one step, with one that only this user can read.
func writePrivate(path string, data []byte) error {
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.tmp")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}
