package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
)

func (a *app) cancel() *cobra.Command {
	var (
		why    events.CancelRequested
		filter runFilter
		dryRun bool
	)
	cmd := &cobra.Command{
		Use:   "cancel [RUN]",
		Short: "Stop a run, or all that match some filters; a queued one ends unrun",
		Example: `  kctl cancel --reason "wrong customer" r_c3tmqeuzrkmy5s6bbbhvwfxo
  kctl cancel --agent support --status waiting --dry-run`,
		Args: cobra.MaximumNArgs(1),
		PreRunE: func(_ *cobra.Command, args []string) error {
			if (len(args) > 0) == filter.isSet() {
				return cli.Usage(errors.New("name either a run, or filters such as --agent support --status queued"))
			}
			return filter.parse()
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if len(args) > 0 {
				return a.cancelOne(ctx, client, args[0], why, dryRun)
			}
			stop := a.working("finding the runs")
			runs, err := unended(ctx, client, filter.Filter)
			if stop(); err == nil && len(runs) == 0 {
				fmt.Fprintln(os.Stderr, "No runs to cancel.")
			}
			for run := range a.each("cancelling", runs) {
				switch failed := a.cancelOne(ctx, client, run, why, dryRun); {
				case errors.Is(failed, keel.ErrNoRuntime), ctx.Err() != nil:
					return failed
				case !errors.Is(failed, keel.ErrEnded): // It ended by itself, or with its parent.
					err = errors.Join(err, failed)
				}
			}
			return err
		}),
	}
	filter.register(cmd.Flags())
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only list the runs that would be cancelled")
	cmd.Flags().StringVar(&why.By, "by", cli.UserName(), "who cancels")
	cmd.Flags().StringVar(&why.Reason, "reason", "", "why")
	return cmd
}

// unended returns the queued runs first, so that none starts because the one before it was cancelled.
func unended(ctx context.Context, client *keel.Client, filter keel.Filter) ([]string, error) {
	var queued, started []string
	for run, err := range client.Runs(ctx, filter) {
		switch {
		case err != nil:
			return nil, err
		case run.Status == events.StatusQueued:
			queued = append(queued, run.ID)
		case run.Ended.IsZero():
			started = append(started, run.ID)
		}
	}
	return append(queued, started...), nil
}

func (a *app) cancelOne(ctx context.Context, client *keel.Client, id string, why events.CancelRequested, dryRun bool) error {
	if !dryRun {
		err := client.Cancel(ctx, id, why)
		if err == nil {
			a.confirm("cancelled", receipt{Run: id})
		}
		return err
	}
	run, err := client.Run(ctx, id)
	switch {
	case err != nil:
	case !run.Ended.IsZero():
		err = keel.ErrEnded
	case a.json:
		cli.PrintJSON(a.console.Out, run)
	default:
		fmt.Fprintln(a.console.Out, "would cancel", id)
	}
	return err
}
