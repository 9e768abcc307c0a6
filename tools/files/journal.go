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

	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
)

const (
	maxJournalBytes = 16 << 20
	// commitRecord is appended to the journal once every temp file is complete. After it, repair finishes the
	// change, and before it, repair undoes the change.
	commitRecord = `{"committed": true}`
)

// journal lists the temp files of one change. It exists in the workspace only while the change's call holds
// the lock, so whoever else takes the lock and finds it knows that a crash left it.
type journal struct {
	ID        uint64       `json:"id"`
	Files     []stagedFile `json:"files"`
	Committed bool         `json:"committed"`
}

// stagedFile is a file or folder that is built under a temp name beside its target, and then installed.
type stagedFile struct {
	// Name is bytes, since it need not be UTF-8.
	Name []byte `json:"name"`
	// Replaces is the version of the file that was there, so that repair does not overwrite a later edit.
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

// replaceAtomically has build write each target under a temp name, and then installs them, so that a crash or
// a full disk leaves all or none. It returns how many it installed. The caller holds the lock.
func (w *workspace) replaceAtomically(targets []entry, build func(i int, temp string) error) (installed int, err error) {
	j := journal{ID: rand.Uint64()}
	for _, target := range targets {
		j.Files = append(j.Files, stagedFile{Name: []byte(target.name), Replaces: versionOf(target.info)})
	}
	defer w.discard(j)
	several := len(targets) > 1
	header, _ := json.Marshal(j) // It always encodes.
	journalErr := w.writeJournal(header, os.O_CREATE|os.O_EXCL, several)
	if journalErr != nil && several {
		return 0, journalErr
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
	// A single rename is atomic anyway, so it is still made if a full disk or a read-only top folder refuses
	// the journal.
	if several || w.hasBackup(j.temp(0)) {
		if journalErr != nil {
			return 0, journalErr
		}
		for folder := range folders {
			w.flush(folder)
		}
		if err := w.writeJournal([]byte(commitRecord), os.O_APPEND, true); err != nil {
			return 0, err
		}
	}
	for i, target := range targets {
		if err := w.install(j.temp(i), j.name(i), target.info); err != nil {
			return i, err
		}
	}
	return len(targets), nil
}

func (w *workspace) writeJournal(data []byte, flags int, flush bool) error {
	return pathError("the journal of the change", w.root.At(protect.JournalName, func(folder *os.Root, base string) error {
		file, err := folder.OpenFile(base, os.O_WRONLY|flags, 0o600)
		if err != nil {
			return err
		}
		_, err = file.Write(data)
		if err == nil && flush {
			err = file.Sync()
		}
		return errors.Join(err, file.Close())
	}))
}

// discard removes the temp files that are left, and then their journal.
func (w *workspace) discard(j journal) {
	for i := range j.Files {
		_ = w.root.At(j.temp(i), (*os.Root).RemoveAll)        // Its folder may never have been made.
		_ = w.root.At(backupOf(j.temp(i)), (*os.Root).Remove) // It goes second: a draft with no backup would be renamed.
	}
	_ = w.root.At(protect.JournalName, (*os.Root).Remove)
}

// repair finishes a change that a crash interrupted after its commit record, and undoes any other. The caller
// holds the lock.
func (w *workspace) repair() error {
	file, err := w.root.Open(protect.JournalName)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return pathError(protect.JournalName, err)
	}
	var j journal
	records := json.NewDecoder(io.LimitReader(file, maxJournalBytes))
	for {
		if err := records.Decode(&j); err != nil { // Each record adds to j. A torn one ends the log, and had no effect.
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
		now, _ := w.root.Lstat(j.name(i))
		_, err := w.root.Lstat(j.temp(i))
		if err != nil || now == nil {
			continue // It has been installed already, or removed since.
		}
		// Any other change is someone's later edit.
		if versionOf(now) == d.Replaces || w.isPartlyOverwritten(j.name(i), j.temp(i)) {
			errs = append(errs, w.install(j.temp(i), j.name(i), now))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("an edit that a crash cut short could not be finished: %w", err)
	}
	return nil
}

// repairIfIdle repairs the workspace unless another call holds the lock, in which case that call has repaired
// it.
func (w *workspace) repairIfIdle() error {
	if _, err := w.root.Lstat(protect.JournalName); err != nil {
		return nil
	}
	lock := w.newLock()
	defer lock.Close()
	held, err := lock.TryLock()
	if !held {
		return err
	}
	return w.repair()
}

// Repair finishes or undoes the change that a crash interrupted in the workspace dir, and does nothing if
// there is none. Every file tool does so too before it runs.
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

// lock takes the workspace's write lock, and repairs what its last holder left. It is a file lock, because
// the calls of one step may run in different processes of a host.
func (w *workspace) lock(ctx context.Context) (unlock func(), err error) {
	lock := w.newLock()
	if _, err := lock.TryLockContext(ctx, lockRetry); err != nil {
		return nil, fmt.Errorf("%w: %w", tools.ErrNotBegun, pathError("locking the workspace", err))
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
