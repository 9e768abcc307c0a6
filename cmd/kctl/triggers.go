package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) triggers() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "triggers",
		Short:   "List the triggers, with their lag and errors; pause and resume them",
		Example: "  kctl triggers\n  kctl triggers --json",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			triggers, err := client.Triggers(ctx)
			if err != nil {
				return err
			}
			err = list[keel.Trigger]{
				columns: []string{"TRIGGER", "ON", "AGENT", "STATE", "LAG", "FIRED", "FILTERED", "ERRORS", "NEXT"},
				row:     triggerRow, none: "No skill has a trigger of type event or schedule.",
			}.print(triggers, a.json)
			if !a.json {
				printFaults(triggers)
			}
			return err
		}),
	}
	cmd.AddCommand(
		&cobra.Command{Use: "list", Short: "List the triggers", Example: "  kctl triggers list", Args: cobra.NoArgs, RunE: cmd.RunE},
		a.switchTrigger("pause", "Start no runs for a trigger, and keep its events", (*keel.Client).PauseTrigger),
		a.switchTrigger("resume", "Go on from where a trigger was paused", (*keel.Client).ResumeTrigger),
	)
	return cmd
}

func (a *app) switchTrigger(verb, short string, do func(*keel.Client, context.Context, string) error) *cobra.Command {
	return &cobra.Command{
		Use:     verb + " ID",
		Short:   short,
		Example: "  kctl triggers " + verb + " refund-triage",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if err := do(client, ctx, args[0]); err != nil {
				return err
			}
			a.confirm(verb+"d", receipt{Name: args[0]})
			return nil
		}),
	}
}

func triggerRow(t keel.Trigger) []string {
	state, next := "active", "-"
	switch {
	case t.Paused:
		state = "paused"
	case t.Problem != "":
		state = "failing"
	case !t.Running:
		state = "no worker"
	}
	if !t.NextTick.IsZero() && !t.Paused {
		next = t.NextTick.Local().Format(time.DateTime)
	}
	return []string{
		text.Line(t.ID, 64), text.Line(cmp.Or(t.Subject, t.Cron), 64), text.Line(cmp.Or(t.Agent, "-"), 64), state,
		fmt.Sprint(t.Lag), fmt.Sprint(t.Fired), fmt.Sprint(t.Filtered), fmt.Sprint(t.Errors), next,
	}
}

// printFaults goes below the table, because a reason is too long for a column.
func printFaults(triggers []keel.Trigger) {
	for _, t := range triggers {
		id := text.Line(t.ID, 64)
		if t.Problem != "" {
			fmt.Printf("\n%s cannot run: %s\n", id, text.Line(t.Problem, 1000))
		}
		if t.LastError != "" {
			fmt.Printf("\n%s, last error at %s: %s\n", id, t.LastErrorAt.Local().Format(time.DateTime), text.Line(t.LastError, 1000))
		}
	}
}
