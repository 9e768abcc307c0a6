package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cli"
)

func (a *app) cancel() *cobra.Command {
	var why events.CancelRequested
	cmd := &cobra.Command{
		Use:     "cancel RUN",
		Short:   "Stop a run, or end a queued one unrun",
		Example: `  kctl cancel --reason "wrong customer" r_c3tmqeuzrkmy5s6bbbhvwfxo`,
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if err := client.Cancel(ctx, args[0], why); err != nil {
				return err
			}
			a.confirm("cancelled", receipt{Run: args[0]})
			return nil
		}),
	}
	cmd.Flags().StringVar(&why.By, "by", cli.UserName(), "who cancels")
	cmd.Flags().StringVar(&why.Reason, "reason", "", "why")
	return cmd
}
