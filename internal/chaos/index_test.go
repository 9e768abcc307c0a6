//go:build linux

package chaos

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/listing"
)

// harmIndexes removes the workers' indexes and corrupts them, by turns, until ctx ends. They are only caches.
func (tr *trial) harmIndexes(ctx context.Context) {
	const every = 7 * time.Second
	for turn := 0; ; turn++ {
		if err := bus.Pause(ctx, every); err != nil {
			return
		}
		kind, harm := "corrupt an index", overwrite
		if turn%2 == 1 {
			kind, harm = "remove an index", os.Remove
		}
		// The walk ignores errors, since the stores' files come and go.
		_ = filepath.WalkDir(tr.dir, func(path string, _ fs.DirEntry, _ error) error {
			if isIndex, _ := filepath.Match("runs-*.db", filepath.Base(path)); !isIndex {
				return nil
			}
			err := harm(path)
			if err == nil {
				tr.note(kind + ": " + path)
				tr.harmedIndexes.Add(1)
			} else if !errors.Is(err, fs.ErrNotExist) {
				tr.find(harnessFailed, "%s: %v", kind, err)
			}
			return nil
		})
	}
}

// overwrite fills a file with bytes that SQLite takes for no page.
func overwrite(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	info, err := file.Stat()
	if err == nil {
		_, err = file.Write(bytes.Repeat([]byte{0xff}, int(info.Size())))
	}
	return errors.Join(err, file.Close())
}

// judgeLists waits for an index to answer, and checks that the list of runs is that of the log.
// It takes what [users.judge] returns.
func (u *users) judgeLists(byJob map[string]*storedRun) {
	stored := map[string]*storedRun{}
	for _, log := range byJob {
		stored[log.Log[0].Run] = log
	}
	ctx, cancel := context.WithTimeout(u.ctx, 2*keeltest.Patience) // An index that keeps failing pauses for up to a minute.
	defer cancel()
	var listed []keel.Run
	var err error
	answered := u.retry(ctx, func(try context.Context) error {
		_, err = u.js.Conn().RequestWithContext(try, listing.FindSubject, nil)
		if err == nil {
			listed, err = keeltest.Items(u.client.Runs(ctx, keel.Filter{}))
		}
		return err
	})
	if !answered {
		u.find(mislisted, "no index lists the runs: %v", err)
		return
	}
	met := map[string]bool{}
	for _, run := range listed {
		log := stored[run.ID]
		if log == nil || met[run.ID] {
			u.find(mislisted, "one too many: %+v", run)
			continue
		}
		met[run.ID] = true
		for _, ended := range keeltest.All[events.RunEnded](log.Log) {
			if run.Status != ended.Status || run.UnknownCalls != ended.UnknownCalls || run.Input != log.started().Input {
				u.find(mislisted, "%+v for %s", run, log)
			}
		}
	}
	for id, log := range stored {
		if !met[id] {
			u.find(mislisted, "the list lacks %s", log)
		}
	}
}
