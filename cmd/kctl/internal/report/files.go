package report

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/backtest"
)

// Files writes a backtest's page and its JUnit file. Each begins with a summary that is known only at
// the end, so the results wait in a temporary file, and not in memory.
type Files struct{ all []*file }

// format is how a file shows a report: its head, each result, and its foot.
type format struct {
	head   func(io.Writer, backtest.Report) error
	result func(io.Writer, backtest.Result) error
	foot   string
}

type file struct {
	format
	path    string
	results *os.File
}

// Create checks that the files can be written. An empty path means none. Call [Files.Close] afterwards.
func Create(html, junit string) (*Files, error) {
	files := &Files{}
	for _, f := range []*file{{format: pageFormat(), path: html}, {format: junitFormat(), path: junit}} {
		if f.path == "" {
			continue
		}
		if err := f.create(); err != nil {
			files.Close()
			return nil, fmt.Errorf("cannot write %s: %w", f.path, err)
		}
		files.all = append(files.all, f)
	}
	return files, nil
}

func (f *file) create() (err error) {
	if info, err := os.Stat(f.path); err == nil && info.IsDir() {
		return errors.New("it is a folder")
	}
	if err := os.MkdirAll(filepath.Dir(f.path), 0o777); err != nil {
		return err
	}
	f.results, err = os.CreateTemp(filepath.Dir(f.path), ".backtest")
	if err == nil {
		_ = os.Remove(f.results.Name()) // So that a kill leaves no users' text behind. Windows refuses, and Close does it.
	}
	return err
}

// Add adds a result to each file.
func (fs *Files) Add(r backtest.Result) error {
	for _, f := range fs.all {
		out := bufio.NewWriter(f.results)
		if err := errors.Join(f.result(out, r), out.Flush()); err != nil {
			return fmt.Errorf("write %s: %w", f.path, err)
		}
	}
	return nil
}

// Finish writes the files, in place of any that are there.
func (fs *Files) Finish(r backtest.Report) error {
	for _, f := range fs.all {
		if err := f.finish(r); err != nil {
			return fmt.Errorf("write %s: %w", f.path, err)
		}
	}
	return nil
}

func (f *file) finish(r backtest.Report) error {
	if _, err := f.results.Seek(0, io.SeekStart); err != nil {
		return err
	}
	out, err := os.Create(f.path)
	if err != nil {
		return err
	}
	headErr := f.head(out, r)
	_, copyErr := io.Copy(out, f.results)
	_, footErr := io.WriteString(out, f.foot)
	return errors.Join(headErr, copyErr, footErr, out.Close())
}

// Close removes the temporary files.
func (fs *Files) Close() {
	for _, f := range fs.all {
		_, _ = f.results.Close(), os.Remove(f.results.Name()) // It is usually gone already.
	}
}
