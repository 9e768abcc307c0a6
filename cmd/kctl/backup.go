package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/backup"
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
				if stop(); err == nil {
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
	if err = cmp.Or(err, file.Sync(), file.Close()); err != nil {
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
		if stop(); errors.Is(failure, embedded.ErrLocked) {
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
