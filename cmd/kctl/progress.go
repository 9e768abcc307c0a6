package main

import (
	"fmt"
	"io"
	"iter"
	"sync/atomic"
)

// working shows that some work goes on, until stop is called.
func (a *app) working(doing string) (stop func()) {
	return a.console.Progress(func() string { return doing })
}

// each yields some runs, and shows how far the loop has come.
func (a *app) each(doing string, runs []string) iter.Seq[string] {
	return func(yield func(string) bool) {
		var at atomic.Int64
		defer a.console.Progress(func() string { return fmt.Sprintf("%s %d of %d", doing, at.Load(), len(runs)) })()
		for _, run := range runs {
			if at.Add(1); !yield(run) {
				return
			}
		}
	}
}

// meter counts the bytes that are written to it.
type meter struct{ atomic.Int64 }

func (m *meter) Write(p []byte) (int, error) {
	m.Add(int64(len(p)))
	return len(p), nil
}

// meteredFile counts the bytes that are read from a file.
type meteredFile struct {
	file io.ReaderAt
	size int64
	read atomic.Int64
}

func (f *meteredFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.file.ReadAt(p, offset)
	f.read.Add(int64(n))
	return n, err
}

// pass describes one reading of the whole file, which begins now.
func (f *meteredFile) pass(doing string) func() string {
	f.read.Store(0)
	return func() string { return fmt.Sprintf("%s: %d%%", doing, min(100, 100*f.read.Load()/max(f.size, 1))) }
}
