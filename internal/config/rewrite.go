package config

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// Source returns a config's text as it was saved, line ends included.
func Source(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	return sourceOf(path, data)
}

func sourceOf(path string, data []byte) (string, error) {
	source, err := text.Decode(data)
	if err != nil {
		return "", fmt.Errorf("%s %w; save it as UTF-8", path, err)
	}
	return source, nil
}

// Rewrite replaces a config's text in one step, and keeps its encoding, mode, owner
// and the links to it. A file that is missing is empty. Rewrites take turns, so each
// edit is given what the last one saved.
func Rewrite(ctx context.Context, path string, edit func(source string) (string, error)) error {
	target, err := filepath.EvalSymlinks(path)
	if _, linkErr := os.Readlink(path); errors.Is(err, fs.ErrNotExist) && linkErr != nil {
		target, err = path, nil
	}
	if err != nil {
		return err
	}
	lock := lockFor(target)
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); err != nil {
		return fmt.Errorf("lock %s: %w", path, err)
	}
	defer lock.Close()

	saved, info, err := readToWrite(target)
	if err != nil {
		return err
	}
	source, err := sourceOf(path, saved)
	if err == nil {
		source, err = edit(source)
	}
	if err != nil {
		return err
	}
	edited, err := text.EncodingOf(saved).NewEncoder().Bytes([]byte(source))
	if err != nil {
		return err
	}

	draft := filepath.Join(filepath.Dir(target), ".keel-"+rand.Text()+".tmp")
	defer os.Remove(draft)
	if err := writeLike(draft, info, edited); err != nil {
		return fmt.Errorf("save %s: %w", path, err)
	}
	if now, _ := os.ReadFile(target); !bytes.Equal(now, saved) { // An editor takes no lock.
		return fmt.Errorf("another program saved %s meanwhile; try again", path)
	}
	return os.Rename(draft, target)
}

// readToWrite refuses a file that is read-only, which a rename would not. The info
// is nil if there is no file.
func readToWrite(path string) ([]byte, fs.FileInfo, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, statErr := file.Stat()
	var data bytes.Buffer
	_, err = data.ReadFrom(file)
	return data.Bytes(), info, errors.Join(statErr, err)
}

func writeLike(path string, like fs.FileInfo, data []byte) error {
	mode := fs.FileMode(0o666)
	if like != nil {
		mode = like.Mode().Perm()
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if like != nil {
		keepOwner(file, like)
		err = errors.Join(err, file.Chmod(mode)) // The umask may have narrowed it.
	}
	return errors.Join(err, file.Sync(), file.Close())
}
