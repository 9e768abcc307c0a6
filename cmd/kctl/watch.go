package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
)

func (a *app) watch() *cobra.Command {
	var full bool
	cmd := &cobra.Command{
		Use:     "watch [RUN]",
		Short:   "Follow one run from its start to its end, or all runs from now on",
		Example: "  kctl watch\n  kctl watch $(kctl ask --detach \"What files are here?\")",
		Args:    cobra.MaximumNArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if len(args) == 1 {
				return a.dialog(client).Watch(ctx, args[0], full)
			}
			show := a.printer(cli.Ticker(os.Stdout))
			for e, err := range client.Watch(ctx) {
				if ctx.Err() != nil {
					break // A signal is how this ends.
				}
				if err != nil {
					return err
				}
				show(e)
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&full, "full", false, "show a run's long prompts, arguments and results whole")
	return cmd
}
