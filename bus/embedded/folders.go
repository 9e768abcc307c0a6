package embedded

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// folders flushes the folders of the streams when their entries have changed. A file
// that was flushed is still lost in a power cut if its folder was not.
type folders struct {
	root string

	mu       sync.Mutex
	notifier *notifier
	// polled has the folders that the notifier cannot watch, and when each was last looked at.
	polled map[string]time.Time
	// err is sticky, since a flush that has failed cannot be trusted to work the next time.
	err error
}

// watchFolders notes changes from now on.
func watchFolders(root string, n *notifier) *folders {
	f := &folders{root: root, notifier: n, polled: map[string]time.Time{}}
	f.watch(root)
	return f
}

// flush returns once every change that was made before the call is on disk. If there is none, it costs one system call.
func (f *folders) flush() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err != nil {
		return f.err
	}
	for _, dir := range f.changed() {
		if err := f.flushFolder(dir); err != nil {
			f.err = fmt.Errorf("flush the store: %w", err)
			break
		}
	}
	return f.err
}

func (f *folders) changed() []string {
	dirs := f.notifier.changed()
	for dir, looked := range f.polled {
		f.polled[dir] = time.Now()
		if modifiedSince(dir, looked) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// flushFolder flushes a new subfolder whole, since it may have been filled before it was watched.
func (f *folders) flushFolder(dir string) error {
	if _, err := os.Stat(dir); err != nil {
		delete(f.polled, dir)
		return unlessGone(err)
	}
	for _, sub := range f.subfolders(dir) {
		isNew := f.watch(sub)
		if !isNew {
			continue
		}
		if err := flushTree(sub, time.Time{}); err != nil {
			return err
		}
	}
	// The server does not flush the config of a stream whose writes are asynchronous.
	if filepath.Dir(dir) == f.root {
		for _, name := range []string{server.JetStreamMetaFile, server.JetStreamMetaFileSum} {
			if err := flushPath(filepath.Join(dir, name)); err != nil {
				return err
			}
		}
	}
	return flushPath(dir)
}

// watch adds a folder and those under it, and reports whether it is new.
func (f *folders) watch(dir string) bool {
	if _, known := f.polled[dir]; known {
		return false
	}
	added, err := f.notifier.add(dir)
	if err != nil {
		f.polled[dir] = time.Now()
	} else if !added {
		return false
	}
	for _, sub := range f.subfolders(dir) {
		f.watch(sub)
	}
	return true
}

// subfolders lists those to watch. The server flushes a consumer's own folder, and recovery needs no staged batch.
func (f *folders) subfolders(dir string) (subs []string) {
	switch f.root {
	case dir:
		return subdirs(dir)
	case filepath.Dir(dir):
		for _, name := range []string{blocksDir, consumersDir} {
			if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
				subs = append(subs, filepath.Join(dir, name))
			}
		}
	}
	return subs
}

func (f *folders) close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.notifier.close()
	return nil
}
