package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/backup"
)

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

Triggers come back paused. A call that was open and is not idempotent ends as unknown.`,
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
			if stop(); err != nil {
				return fmt.Errorf("%s is not restored: %w", args[0], err)
			}
			if dryRun {
				a.summarize("would restore", archive.Summary())
				return nil
			}
			return restoreFix(a.onStore(data, func(b *bus.Bus) error {
				stop := a.console.Progress(metered.pass("restoring"))
				sum, err := archive.Restore(cmd.Context(), b, replicas)
				if stop(); err == nil {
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
