package main

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cli"
)

func (a *app) replay() *cobra.Command {
	var full bool
	cmd := &cobra.Command{
		Use:     "replay RUN",
		Short:   "Print what is stored of a run",
		Long:    "Prints what is stored of a run so far: its steps, calls, results, times and tokens. It runs nothing, and needs only the NATS server.",
		Example: "  kctl replay r_c3tmqeuzrkmy5s6bbbhvwfxo\n  kctl replay --json r_c3tmqeuzrkmy5s6bbbhvwfxo",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			show := a.printer(cli.Story(os.Stdout, full))
			var last events.Event
			for e, err := range client.Replay(ctx, args[0]) {
				if err != nil {
					return err
				}
				show(e)
				last = e
			}
			if last.Data == nil {
				fmt.Fprintf(os.Stderr, "The run is queued; kctl watch %s follows it.\n", args[0])
			} else if last.Type() != events.TypeRunEnded {
				fmt.Fprintf(os.Stderr, "\nThe run has not ended; kctl watch %s follows it.\n", args[0])
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&full, "full", false, "show long prompts, arguments and results whole")
	return cmd
}
