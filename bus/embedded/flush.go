package embedded

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"
)

// writeback is longer than a system keeps a change in memory alone.
const writeback = 10 * time.Minute

// startFlushing makes up for what the server does not flush: the folder of a new block file,
// stream or consumer, the files of a restored stream, and with a sync interval all but the blocks.
func (s *Server) startFlushing() error {
	if runtime.GOOS == "windows" {
		return nil // It cannot flush a folder, and NTFS flushes a file's name with the file.
	}
	// A killed process may have left writes that are not on disk, which clients are about to read.
	since := time.Now().Add(-writeback)
	flushStore := func() error {
		began := time.Now()
		err := errors.Join(flushTree(dataPath(s.opts.Dir), since), flushMarks(s.opts.Dir, since))
		if err != nil {
			return fmt.Errorf("flush the store: %w", err)
		}
		since = began
		return nil
	}
	if s.opts.Sync == 0 {
		s.folders = watchFolders(streamsPath(s.opts.Dir), newNotifier())
		s.cleanups = append(s.cleanups, s.folders.close)
		return flushStore()
	}
	s.cleanups = append(s.cleanups, flushStore)
	s.every(s.opts.Sync, func() {
		if err := flushStore(); err != nil {
			s.fail(err)
		}
	})
	return nil
}

// flushMarks flushes Keel's own files in the store's folder, and the folders that lead to it.
func flushMarks(dir string, since time.Time) error {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	for _, path := range []string{filepath.Join(dir, formatFile), filepath.Join(dir, ignoreFile), dir} {
		if err := flushIfModified(path, since); err != nil {
			return err
		}
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		_ = flushIfModified(filepath.Dir(dir), since) // One that cannot be opened is not one that Keel made.
	}
	return nil
}

// flushTree flushes each file and folder under root that has changed since a time.
func flushTree(root string, since time.Time) error {
	return filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return unlessGone(err)
		}
		return flushIfModified(path, since)
	})
}

func flushIfModified(path string, since time.Time) error {
	if !modifiedSince(path, since) {
		return nil
	}
	return flushPath(path)
}

// modifiedSince errs towards true, since a file system's clock is coarse.
func modifiedSince(path string, since time.Time) bool {
	info, err := os.Stat(path)
	if err != nil {
		return true
	}
	grain := 20 * time.Millisecond
	if info.ModTime().Nanosecond() == 0 {
		grain = 2 * time.Second
	}
	return !info.ModTime().Add(grain).Before(since)
}

func flushPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return unlessGone(err)
	}
	defer file.Close()
	return file.Sync()
}

// unlessGone drops the error for a file that has been removed meanwhile.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
