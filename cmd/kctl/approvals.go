package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

const argumentsWidth = 100

func (a *app) approvals() *cobra.Command {
	var (
		agent string
		full  bool
	)
	cmd := &cobra.Command{
		Use:     "approvals",
		Short:   "List the calls that wait for approval, oldest first",
		Example: "  kctl approvals\n  kctl approvals --agent support --full",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			waiting, err := client.Approvals(ctx)
			if err != nil {
				return err
			}
			waiting = slices.DeleteFunc(waiting, func(w keel.Approval) bool { return agent != "" && w.Agent != agent })
			if full && !a.json && len(waiting) > 0 {
				for _, w := range waiting {
					fmt.Printf("%s└ %s %s has waited %s\n\n", cli.Preview(w, "", false), w.Run, w.CallID, roughly(time.Since(w.Since)))
				}
				return nil
			}
			err = list[keel.Approval]{
				columns: []string{"RUN", "CALL", "AGENT", "TOOL", "AGE", "EXPIRES", "ARGUMENTS"},
				row:     approvalRow,
				none:    "No call waits for approval.",
			}.print(waiting, a.json)
			if !a.json && slices.ContainsFunc(waiting, func(w keel.Approval) bool { return briefArguments(w) != string(w.Arguments) }) {
				fmt.Fprintln(os.Stderr, "Some arguments are shortened; --full shows them whole.")
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&agent, "agent", "", "only this agent's calls")
	cmd.Flags().BoolVar(&full, "full", false, "show each call whole, and edits as diffs")
	return cmd
}

func approvalRow(w keel.Approval) []string {
	expires := "never"
	if !w.Expires.IsZero() {
		expires = "in " + roughly(time.Until(w.Expires))
	}
	return []string{w.Run, w.CallID, text.Line(w.Agent, 64), text.Line(w.Name, 64), roughly(time.Since(w.Since)), expires, briefArguments(w)}
}

func briefArguments(w keel.Approval) string { return text.Line(string(w.Arguments), argumentsWidth) }

func roughly(d time.Duration) string { return max(d, 0).Round(time.Second).String() }
