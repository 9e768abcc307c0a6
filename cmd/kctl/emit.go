package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) emit() *cobra.Command {
	var e keel.Emission
	cmd := &cobra.Command{
		Use:   "emit SUBJECT [DATA]",
		Short: "Publish a CloudEvent, for triggers and for runs that wait",
		Long:  "Publishes a CloudEvent. DATA is JSON, other text, or - for standard input.",
		Example: `  kctl emit shop.payments.failed '{"order_id": 42, "amount": 250}'
  kctl emit alerts.disk "db-1 is 95% full" --id alert-7 --source /monitoring
  kctl emit github.events - < push.json`,
		Args: cobra.MatchAll(cobra.RangeArgs(1, 2), func(_ *cobra.Command, args []string) error { return bus.CheckSubject(args[0]) }),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
			if len(args) == 2 {
				if e.Data = []byte(args[1]); args[1] == "-" {
					if e.Data, err = io.ReadAll(os.Stdin); err != nil {
						return fmt.Errorf("read standard input: %w", err)
					}
				}
			}
			sent, err := client.Emit(ctx, args[0], e)
			if err != nil {
				return err
			}
			subject := text.Printable(sent.Subject)
			if sent.Stream == "" {
				fmt.Fprintf(os.Stderr, "No stream holds %s, so no trigger will see this event; kctl triggers lists what is watched.\n", subject)
			}
			switch id := text.Line(sent.ID, 200); {
			case a.json:
				cli.PrintJSON(os.Stdout, sent)
			case sent.Stream != "":
				fmt.Printf("stored %s on %s in %s\n", id, subject, sent.Stream)
			default:
				fmt.Printf("published %s on %s\n", id, subject)
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&e.ID, "id", "", "the event's id; events with one source and id start one run (default random)")
	cmd.Flags().StringVar(&e.Type, "type", "", "the event's type (default SUBJECT)")
	cmd.Flags().StringVar(&e.Source, "source", "", "the event's source (default /keel/emit)")
	return cmd
}
