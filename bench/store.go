package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/keel-agents/keel/bench/internal/work"
)

const (
	// batchTime is how often filling saves and shows its progress.
	batchTime = 10 * time.Second
	// stallTime is how long a backlog may stay the same before the wait for it ends.
	stallTime = 30 * time.Second
)

// store is a folder with Keel's data and a count of its runs. The count is saved only after the
// runs are stored, so an interrupted fill sends a few prompts again, which Keel runs only once.
type store struct {
	dir string
	// Numbered is how many runs filled it. Their prompts have the ids 0, 1, 2 and so on.
	Numbered int
	// Others is how many runs were added by measuring it under load.
	Others int
}

// openStore opens the store in dir, which is made if it is missing.
func openStore(dir string) (*store, error) {
	st := &store{dir: dir}
	if err := os.MkdirAll(st.data(), 0o700); err != nil {
		return nil, err
	}
	saved, err := os.ReadFile(st.countPath())
	if errors.Is(err, fs.ErrNotExist) {
		return st, nil
	}
	if err == nil {
		err = json.Unmarshal(saved, st)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", st.countPath(), err)
	}
	return st, nil
}

func (st *store) data() string      { return filepath.Join(st.dir, "data") }
func (st *store) countPath() string { return filepath.Join(st.dir, "count.json") }
func (st *store) runs() int         { return st.Numbered + st.Others }

func (st *store) save() error {
	count, err := json.Marshal(st)
	if err != nil {
		return err
	}
	next := st.countPath() + ".new"
	if err := os.WriteFile(next, count, 0o600); err != nil {
		return err
	}
	return os.Rename(next, st.countPath())
}

// filling is what was seen while a store was filled.
type filling struct {
	// memory is the peak, and 0 if no run was added.
	memory int
	// catchUp is how long sealing and indexing went on after the last run.
	catchUp    time.Duration
	goroutines int
}

// fill adds runs by a task until there are size of them or a time limit has passed. It then waits
// for sealing and indexing, and stops the runtime.
func (b *bench) fill(ctx context.Context, st *store, task work.Task, size int, limit time.Duration) (f filling, err error) {
	p := b.startKeel(ctx, st.data(), work.Reference)
	deadline := time.Now().Add(limit)
	for st.Numbered < size && time.Now().Before(deadline) {
		order := work.Order{Task: task, AtOnce: b.atOnce, First: st.Numbered, Count: size - st.Numbered, For: min(batchTime, limit)}
		batch := p.do(b.profiled(b.keel, string(task), order))
		if ctx.Err() != nil {
			_ = p.stop() // It says that the worker was killed.
			return f, fmt.Errorf("interrupted after %d runs", st.Numbered)
		}
		if p.err != nil {
			return f, fmt.Errorf("filling stopped after %d runs: %w", st.Numbered, p.stop())
		}
		st.Numbered += batch.Count
		if err := st.save(); err != nil {
			return f, errors.Join(err, p.stop())
		}
		f.memory = max(f.memory, batch.memory)
		b.progress("%s: %d of %d runs, %.0f a second, %.0f MB of memory, %.0f MB on disk, %s",
			task, st.Numbered, size, batch.rate(), megabytes(batch.memory), megabytes(sizeOf(st.data())), p.backlog())
	}
	f.catchUp = b.catchUp(p)
	f.goroutines = p.do(work.Order{Task: work.Rest, For: b.warm}).Goroutines
	return f, p.stop()
}

// catchUp waits until nothing is due to be sealed or indexed, and returns how long that took.
// If the backlog stops changing, it gives up and says so in the report.
func (b *bench) catchUp(p *process) time.Duration {
	began := time.Now()
	changed, shown := began, began
	for last := p.backlog(); last != (work.Backlog{}) && p.err == nil; {
		time.Sleep(100 * time.Millisecond)
		backlog := p.backlog()
		if backlog != last {
			last, changed = backlog, time.Now()
		}
		if time.Since(changed) > stallTime {
			b.printf("\n**Keel did not catch up:** for %v it had %s.\n", stallTime, backlog)
			break
		}
		if time.Since(shown) > batchTime {
			shown = time.Now()
			b.progress("catching up: %s", backlog)
		}
	}
	return time.Since(began)
}

func (p *process) backlog() work.Backlog { return p.do(work.Order{Task: work.ReadBacklog}).Backlog }

func sizeOf(dir string) (bytes int) {
	for _, size := range sizesIn(dir) {
		bytes += size
	}
	return bytes
}

// sizesIn returns the bytes of each part of a data folder: a stream with its numbered volumes,
// or else an entry of the folder itself. It skips a file that a running server has just removed.
func sizesIn(dir string) map[string]int {
	sizes := map[string]int{}
	_ = fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return nil
		}
		if _, inStream, found := strings.Cut(path, "/streams/"); found {
			path = inStream
		}
		part, _, _ := strings.Cut(path, "/")
		if info, err := entry.Info(); err == nil {
			sizes[strings.TrimRight(part, "_0123456789")] += int(info.Size())
		}
		return nil
	})
	return sizes
}
