package files

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"time"

	"github.com/gofrs/flock"

	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/tools"
)

const (
	maxJournalBytes = 16 << 20
	// commitRecord follows a journal once every draft is whole. From then on a crash finishes the change.
	commitRecord = `{"committed": true}`
)

// journal lists the drafts of one change. It is in the workspace only while the change's call holds the
// lock, so whoever else finds it under the lock knows that a crash left it.
type journal struct {
	ID        uint64  `json:"id"`
	Files     []draft `json:"files"`
	Committed bool    `json:"committed"`
}

// draft is a file or folder that is built beside its place, and then takes its name in one step.
type draft struct {
	// Name is bytes, since it need not be UTF-8.
	Name []byte `json:"name"`
	// Replaces is the version of the file that was there.
	Replaces string `json:"replaces"`
}

func (j journal) name(i int) string { return string(j.Files[i].Name) }

func (j journal) temp(i int) string {
	return path.Join(path.Dir(j.name(i)), protect.TempName(fmt.Sprintf("%x-%d", j.ID, i)))
}

func versionOf(info fs.FileInfo) string {
	if info == nil {
		return ""
	}
	return fmt.Sprint(info.Size(), info.ModTime().UnixNano())
}

// put has build make each target's draft, and then renames them, so that a crash or a full disk leaves
// all or none. It returns how many it renamed. The caller holds the lock.
func (w *workspace) put(targets []entry, build func(i int, temp string) error) (renamed int, err error) {
	j := journal{ID: rand.Uint64()}
	for _, target := range targets {
		j.Files = append(j.Files, draft{Name: []byte(target.name), Replaces: versionOf(target.info)})
	}
	defer w.discard(j)
	// One file is whole without a journal, which a full disk or a read-only top folder would refuse.
	several := len(targets) > 1
	record, _ := json.Marshal(j) // It always encodes.
	if err := w.record(record, os.O_CREATE|os.O_EXCL, several); err != nil && several {
		return 0, err
	}
	folders := map[string]bool{".": true}
	for i, target := range targets {
		folders[path.Dir(target.name)] = true
		if err := w.makeFolder(path.Dir(target.name)); err != nil {
			return 0, err
		}
		if err := build(i, j.temp(i)); err != nil {
			return 0, err
		}
	}
	if several {
		for folder := range folders {
			w.flush(folder)
		}
		if err := w.record([]byte(commitRecord), os.O_APPEND, true); err != nil {
			return 0, err
		}
	}
	for i := range targets {
		if err := w.move(j.temp(i), j.name(i)); err != nil {
			return i, err
		}
	}
	return len(targets), nil
}

func (w *workspace) record(data []byte, flags int, flush bool) error {
	return describe("the journal of the change", w.root.At(protect.JournalName, func(folder *os.Root, base string) error {
		file, err := folder.OpenFile(base, os.O_WRONLY|flags, 0o600)
		if err != nil {
			return err
		}
		if _, err = file.Write(data); err == nil && flush {
			err = file.Sync()
		}
		return errors.Join(err, file.Close())
	}))
}

// discard removes the drafts that are left, and then their journal.
func (w *workspace) discard(j journal) {
	for i := range j.Files {
		_ = w.root.At(j.temp(i), (*os.Root).RemoveAll) // Its folder may never have been made.
	}
	_ = w.root.At(protect.JournalName, (*os.Root).Remove)
}

// repair finishes a change that a crash cut short after its commit, and undoes any other. The caller holds the lock.
func (w *workspace) repair() error {
	file, err := w.root.Open(protect.JournalName)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return describe(protect.JournalName, err)
	}
	var j journal
	records := json.NewDecoder(io.LimitReader(file, maxJournalBytes))
	for {
		if err := records.Decode(&j); err != nil { // Each record adds to j. A torn one was not acted on.
			break
		}
	}
	file.Close()
	defer w.discard(j)
	if !j.Committed {
		return nil
	}
	var errs []error
	for i, d := range j.Files {
		// A file that has changed has been renamed already, or has been edited by someone since.
		now, _ := w.root.Lstat(j.name(i))
		if _, err := w.root.Lstat(j.temp(i)); err == nil && now != nil && versionOf(now) == d.Replaces {
			errs = append(errs, w.move(j.temp(i), j.name(i)))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("an edit that a crash cut short could not be finished: %w", err)
	}
	return nil
}

// repairIfIdle does not wait for the lock, whose holder has done the repair.
func (w *workspace) repairIfIdle() error {
	if _, err := w.root.Lstat(protect.JournalName); err != nil {
		return nil
	}
	lock := w.newLock()
	defer lock.Close()
	if held, err := lock.TryLock(); !held {
		return err
	}
	return w.repair()
}

// Repair finishes or undoes the change that a crash left in a workspace, if there is one. So does any file tool.
func Repair(dir string) error {
	if _, err := os.Lstat(path.Join(dir, protect.JournalName)); err != nil {
		return nil
	}
	w, err := openWorkspace(tools.Call{Workspace: dir}, protect.Policy{})
	if err != nil {
		return err
	}
	defer w.root.Close()
	return w.repairIfIdle()
}

const lockRetry = 2 * time.Millisecond

// lock waits for the turn to change the workspace. The lock is the system's,
// because the calls of one step may run in different processes of a host.
func (w *workspace) lock(ctx context.Context) (unlock func(), err error) {
	lock := w.newLock()
	if _, err := lock.TryLockContext(ctx, lockRetry); err != nil {
		return nil, fmt.Errorf("%w: %w", tools.ErrNotBegun, describe("locking the workspace", err))
	}
	unlock = func() { _ = lock.Close() }
	if err := w.repair(); err != nil { // The last holder may have been killed.
		unlock()
		return nil, fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
	}
	return unlock, nil
}

func (w *workspace) newLock() *flock.Flock {
	if runtime.GOOS == "windows" { // It cannot lock a folder.
		return flock.New(filepath.Join(os.TempDir(), fmt.Sprintf("keel-%x.lock", sha256.Sum256([]byte(w.dir)))))
	}
	return flock.New(w.dir, flock.SetFlag(os.O_RDONLY))
}
