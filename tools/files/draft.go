package files

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/keel-agents/keel/tools/protect"
)

// A file's new content is first written to a draft, which takes on the file's attributes and is renamed onto
// it. A rename would cut the file from its hard links, though, and only root can give a draft another owner.
// Such a file is overwritten in place, and a backup beside the draft lets a failure or a crash be repaired.
// The exception is a file with a hard link that the call may not change, such as one outside the workspace.

// draftMode keeps others from reading a draft before it has its file's attributes.
const draftMode = 0o600

func backupOf(draft string) string { return strings.TrimSuffix(draft, ".tmp") + "-old.tmp" }

// writeDraft writes the new content of target, which need not exist, and a backup if it must be overwritten
// in place.
func (w *workspace) writeDraft(ctx context.Context, draft string, target entry, content io.Reader) (int64, error) {
	if target.info == nil {
		return w.create(ctx, draft, 0o666, content, nil)
	}
	original, err := target.open()
	if err != nil {
		return 0, err
	}
	defer original.Close()
	links, err := protect.LinkCount(original)
	if err != nil {
		return 0, err
	}
	ownsAll := w.mayChangeAllLinks(ctx, target, links)
	var copied bool
	size, err := w.create(ctx, draft, draftMode, content, func(file *os.File) error {
		copied = copyAttributes(file, original) == nil
		return nil
	})
	switch {
	case err != nil:
		return size, err
	case !ownsAll && !copied:
		return size, errors.New("it has a hard link that this call may not change, and a new file could not keep its owner and rights; remove it and write it again")
	case !ownsAll, copied && links <= 1:
		return size, nil
	}
	_, err = w.create(ctx, backupOf(draft), draftMode, original, nil)
	return size, err
}

// keepsLinks reports whether a change to a file will show under all of its names.
func (w *workspace) keepsLinks(ctx context.Context, e entry) bool {
	file, err := e.open()
	if err != nil {
		return false
	}
	defer file.Close()
	links, err := protect.LinkCount(file)
	return err == nil && w.mayChangeAllLinks(ctx, e, links)
}

// mayChangeAllLinks reports whether each of a file's links is in the workspace, and this call may change it.
func (w *workspace) mayChangeAllLinks(ctx context.Context, file entry, links int) bool {
	if links <= 1 {
		return true
	}
	top, err := w.entry(".")
	if err != nil {
		return false
	}
	found := 0
	// A folder that cannot be read only lowers the count, which errs on the safe side.
	_ = top.walk(ctx, func(e entry, err error) error {
		if err != nil {
			return ctx.Err()
		}
		if os.SameFile(e.info, file.info) && w.checkChange(e.name, w.checker.LevelOf(w.abs(e.name))) == nil {
			found++
		}
		if found == links {
			return fs.SkipAll
		}
		return nil
	})
	return found == links
}

// create writes and flushes a new file. It calls finish, unless that is nil, just before the flush.
func (w *workspace) create(ctx context.Context, name string, mode fs.FileMode, content io.Reader, finish func(*os.File) error) (int64, error) {
	var file *os.File
	err := w.root.At(name, func(folder *os.Root, base string) (err error) {
		file, err = folder.OpenFile(base, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
		return err
	})
	if err != nil {
		return 0, err
	}
	size, err := io.Copy(file, contextReader{ctx, content})
	if err == nil && finish != nil {
		err = finish(file)
	}
	if err == nil {
		err = file.Sync()
	}
	return size, errors.Join(err, file.Close())
}

func (w *workspace) hasBackup(draft string) bool {
	_, err := w.root.Lstat(backupOf(draft))
	return err == nil
}

// install makes a draft the content of the file name. If that fails, the file is as it was.
func (w *workspace) install(draft, name string, checked fs.FileInfo) error {
	if !w.hasBackup(draft) {
		return w.move(draft, name)
	}
	file, err := w.root.OpenFile(name, os.O_WRONLY)
	if err != nil {
		return pathError(name, err)
	}
	defer file.Close()
	// A command may have put a hard link to a protected file in the place of the one that was checked.
	opened, err := file.Stat()
	if err != nil || !os.SameFile(opened, checked) {
		return fmt.Errorf("%s was replaced during the call; try again", name)
	}
	if err := w.overwrite(file, draft); err != nil {
		return pathError(name, errors.Join(err, w.overwrite(file, backupOf(draft))))
	}
	if now, err := file.Stat(); err == nil && now.Mode() != opened.Mode() {
		_ = file.Chmod(opened.Mode()) // The write cleared a setuid or setgid bit, which only the owner can set.
	}
	return pathError(name, w.root.At(draft, (*os.Root).Remove))
}

// overwrite truncates last, so that a full disk still has room for the old content.
func (w *workspace) overwrite(file *os.File, from string) error {
	source, err := w.root.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	size, err := io.Copy(io.NewOffsetWriter(file, 0), source)
	if err != nil {
		return err
	}
	if err := file.Truncate(size); err != nil {
		return err
	}
	return file.Sync()
}

// isPartlyOverwritten reports whether a file is what [workspace.overwrite] can leave at a crash, and so has
// not been edited since: each of its bytes is the draft's or the backup's, or is a zero in space that was
// added and not yet filled.
func (w *workspace) isPartlyOverwritten(name, draft string) bool {
	var readers []*bufio.Reader
	for _, name := range []string{name, draft, backupOf(draft)} {
		file, err := w.root.Open(name)
		if err != nil {
			return false
		}
		defer file.Close()
		readers = append(readers, bufio.NewReader(file))
	}
	for {
		now, nowErr := readers[0].ReadByte()
		next, nextErr := readers[1].ReadByte()
		old, oldErr := readers[2].ReadByte()
		switch {
		case nowErr != nil:
			return nextErr != nil || oldErr != nil
		case nextErr == nil && now == next, oldErr == nil && now == old:
		case nextErr == nil && oldErr != nil && now == 0:
		default:
			return false
		}
	}
}
