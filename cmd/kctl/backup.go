package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/kctl/internal/backup"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) backup() *cobra.Command {
	var data string
	cmd := &cobra.Command{
		Use:     "backup FILE",
		Short:   "Copy all that Keel stores into one file, while runs go on",
		Example: "  kctl backup keel.backup\n  kctl backup --data .keel keel.backup    of a runtime that is stopped",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if _, err := os.Lstat(args[0]); err == nil {
				return fmt.Errorf("%s exists; name a new file", args[0])
			}
			if _, err := os.Stat(filepath.Join(data, "jetstream")); data != "" && err != nil {
				return fmt.Errorf("%s is not a store of Keel's: %w", data, err)
			}
			return a.onStore(data, func(b *bus.Bus) error {
				var written meter
				stop := a.console.Progress(func() string { return "backing up: " + text.Size(written.Load()) })
				sum, err := writeBackup(cmd.Context(), b, args[0], &written)
				stop()
				if err == nil {
					a.summarize("backed up", sum)
				}
				return err
			})
		},
	}
	cmd.Flags().StringVar(&data, "data", "", "read this store `folder` of a stopped runtime, and no server")
	return cmd
}

// writeBackup gives the file its name only once it is whole and on disk.
func writeBackup(ctx context.Context, b *bus.Bus, path string, written *meter) (backup.Summary, error) {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".partial-")
	if err != nil {
		return backup.Summary{}, fmt.Errorf("cannot write in %s: %w", filepath.Dir(path), errors.Unwrap(err))
	}
	sum, err := backup.Write(ctx, b, io.MultiWriter(file, written))
	err = cmp.Or(err, file.Sync(), file.Close())
	if err != nil {
		return sum, errors.Join(err, os.Remove(file.Name()))
	}
	return sum, os.Rename(file.Name(), path)
}

func (a *app) summarize(did string, sum backup.Summary) {
	if a.json {
		cli.PrintJSON(os.Stdout, sum)
		return
	}
	fmt.Printf("%s %d messages (%s) in %d streams, as of %s\n", did, sum.Messages, text.Size(sum.Bytes), sum.Streams, sum.Taken.Local().Format("2006-01-02 15:04:05"))
	for _, id := range sum.Paused {
		fmt.Printf("paused the trigger %s; kctl triggers resume has it take the events since the backup\n", text.Line(id, 200))
	}
	for _, name := range sum.Stopped {
		fmt.Printf("what had yet to reach the endpoint %s is marked as failed; kctl deliveries retry sends it\n", text.Line(name, 200))
	}
	for _, run := range sum.Unknown {
		fmt.Printf("%s had a call open that is not idempotent; it ends as unknown, and does not run again\n", text.Line(run, 200))
	}
}

// onStore works on the server, or on a store's folder if one is named.
func (a *app) onStore(data string, work func(*bus.Bus) error) (err error) {
	connect := a.connect
	if data != "" {
		stop := a.working("opening the store")
		server, failure := embedded.Start(embedded.Options{Dir: data})
		stop()
		if errors.Is(failure, embedded.ErrLocked) {
			return fmt.Errorf("%w; stop its runtime first", failure)
		}
		if failure != nil {
			return failure
		}
		defer func() { err = errors.Join(err, server.Close()) }()
		connect = func() (*nats.Conn, error) { return server.Connect() }
	}
	nc, err := connect()
	if err != nil && data == "" {
		return fmt.Errorf("%w\nFor the store of a runtime that is stopped, name its folder: --data .keel", err)
	}
	if err != nil {
		return err
	}
	defer nc.Close()
	b, err := bus.New(nc)
	if err == nil {
		err = b.Store.CheckServer(context.Background(), 1)
	}
	if err != nil {
		return err
	}
	return work(b)
}

func (a *app) restore() *cobra.Command {
	var (
		data     string
		replicas int
		dryRun   bool
	)
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make an empty store what a backup says",
		Long: `Makes an empty store what a backup says. No runtime may be running on it.

Triggers come back paused, and deliveries that waited come back failed.
A call that was open and is not idempotent ends as unknown.`,
		Example: "  kctl restore --data .keel keel.backup    for the embedded server\n  kctl restore --server nats://n1:4222 keel.backup",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if replicas < 0 || replicas > 5 {
				return cli.Usage(errors.New("--replicas is from 1 to 5"))
			}
			file, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer file.Close()
			info, err := file.Stat()
			if err != nil {
				return err
			}
			metered := &meteredFile{file: file, size: info.Size()}
			stop := a.console.Progress(metered.pass("checking the backup"))
			archive, err := backup.Open(metered, info.Size())
			stop()
			if err != nil {
				return fmt.Errorf("%s is not restored: %w", args[0], err)
			}
			if dryRun {
				a.summarize("would restore", archive.Summary())
				return nil
			}
			return restoreFix(a.onStore(data, func(b *bus.Bus) error {
				stop := a.console.Progress(metered.pass("restoring"))
				sum, err := archive.Restore(cmd.Context(), b, replicas)
				stop()
				if err == nil {
					a.summarize("restored", sum)
				}
				return err
			}))
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&data, "data", "", "restore into this store `folder`, for a runtime's embedded server")
	flags.IntVar(&replicas, "replicas", 0, "replicas of each stream (default as in the backup, or 1 on a lone server)")
	flags.BoolVar(&dryRun, "dry-run", false, "only check the file")
	return cmd
}

func restoreFix(err error) error {
	switch {
	case errors.Is(err, backup.ErrHasData):
		return fmt.Errorf("%w; restore into a new folder with --data, or into another NATS account", err)
	case errors.Is(err, backup.ErrInUse):
		return fmt.Errorf("%w; stop it first, and if it embeds its server, name its folder with --data", err)
	}
	return err
}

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
			at.Add(1)
			if !yield(run) {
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
