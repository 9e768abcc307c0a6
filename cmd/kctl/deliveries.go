package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) deliveries() *cobra.Command {
	var filter keel.DeliveryFilter
	cmd := &cobra.Command{
		Use: "deliveries", Short: "List the events that wait for an endpoint under notify, or have failed",
		Example: "  kctl deliveries --status failed\n  kctl deliveries retry --endpoint ops",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			all, err := client.Deliveries(ctx, filter)
			if err != nil {
				return err
			}
			return list[keel.Delivery]{
				columns: []string{"ID", "ENDPOINT", "RUN", "EVENT", "STATUS", "ATTEMPTS", "NEXT", "LAST ERROR"},
				none:    "No delivery waits or has failed.",
				row:     deliveryRow,
			}.print(all, a.json)
		}),
	}
	addDeliveryFlags(cmd, &filter)
	cmd.AddCommand(a.retryDeliveries())
	return cmd
}

func deliveryRow(d keel.Delivery) []string {
	next := "-"
	if !d.NextAttempt.IsZero() {
		next = d.NextAttempt.Local().Format(time.DateTime)
	}
	return []string{
		text.Line(d.ID, 40), text.Line(d.Endpoint, 64), text.Line(d.Run, 64), text.Line(string(d.Type), 40), string(d.Status),
		strconv.Itoa(d.Attempts), next, cmp.Or(text.Line(d.LastError, 200), "-"),
	}
}

func (a *app) retryDeliveries() *cobra.Command {
	var filter keel.DeliveryFilter
	cmd := &cobra.Command{
		Use: "retry [ID...]", Short: "Send deliveries again now",
		Long: `Sends deliveries again now, whether they wait or have failed, and tries each for three more days.
With no ID and no flag, that is all of them. Each keeps its webhook-id.`,
		Example: "  kctl deliveries retry\n  kctl deliveries retry --endpoint ops --status failed",
		RunE: a.connected(func(ctx context.Context, client *keel.Client, ids []string) error {
			if len(ids) == 0 {
				ids = []string{""}
			}
			total := 0
			for _, id := range ids {
				filter.ID = id
				retried, err := client.RetryDeliveries(ctx, filter)
				if err != nil {
					return err
				}
				total += retried
			}
			if a.json {
				cli.PrintJSON(a.console.Out, map[string]int{"retried": total})
			} else {
				fmt.Fprintln(a.console.Out, "sending", text.Count(total, "event"), "again")
			}
			return nil
		}),
	}
	addDeliveryFlags(cmd, &filter)
	return cmd
}

func addDeliveryFlags(cmd *cobra.Command, filter *keel.DeliveryFilter) {
	flags := cmd.Flags()
	flags.StringVar(&filter.Endpoint, "endpoint", "", "only those for the entry of this `name` under notify")
	flags.StringVar(&filter.Run, "run", "", "only those of this `run`")
	flags.StringVar((*string)(&filter.Status), "status", "", "only those with this `status`: waiting or failed")
	_ = cmd.RegisterFlagCompletionFunc("status", cli.Choices("waiting", "failed")) // The flag exists.
	cmd.PreRunE = func(cmd *cobra.Command, ids []string) error {
		// An unset shell variable must not select them all.
		empty := slices.Contains(ids, "")
		cmd.LocalNonPersistentFlags().VisitAll(func(flag *pflag.Flag) { empty = empty || flag.Changed && flag.Value.String() == "" })
		if empty {
			return cli.Usage(errors.New("an id or a flag is empty; give it a value, or leave it out"))
		}
		return nil
	}
}
