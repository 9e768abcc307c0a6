package index

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/keel-agents/keel/internal/listing"
)

// Scrub has every index overwrite what its files hold of erased runs, and returns once this one has.
// It removes the files in its folder that no process has. It waits for an index that is being built.
func (x *Index) Scrub(ctx context.Context) error {
	if err := x.bus.Runs.ScrubIndexes(ctx); err != nil {
		return err
	}
	for {
		if err := removeUnused(x.dir); err != nil {
			return err
		}
		answered := make(chan answer, 1)
		// The index catches up before it answers anything.
		q := question{Request: listing.Request{Kind: listing.KindRuns, Limit: 1}, asked: time.Now(), answer: answered}
		select {
		case x.questions <- q:
			return (<-answered).err
		case <-time.After(followEvery):
			if !hasFiles(x.dir) { // It is not working, as on a full disk.
				return nil
			}
		case <-ctx.Done():
			return errors.Join(errors.New("the index has not caught up"), ctx.Err())
		}
	}
}

func hasFiles(dir string) bool {
	entries, _ := os.ReadDir(dir) // One that is missing has none.
	return slices.ContainsFunc(entries, func(e os.DirEntry) bool { return filepath.Ext(e.Name()) == databaseExt })
}
