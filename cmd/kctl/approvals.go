package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

const argumentsWidth = 100

func (a *app) approvals() *cobra.Command {
	var (
		filter keel.ApprovalFilter
		limit  int
		full   bool
	)
	cmd := &cobra.Command{
		Use:     "approvals",
		Short:   "List the calls that wait for approval, oldest prompt first",
		Example: "  kctl approvals\n  kctl approvals --agent support --full",
		Args:    cobra.NoArgs,
		PreRun: func(cmd *cobra.Command, _ []string) {
			if !a.json && !cmd.Flags().Changed("limit") {
				limit = tableRows
			}
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			waiting, more, err := waitingCalls(ctx, client, filter, limit)
			if err != nil {
				return err
			}
			if more && !a.json {
				defer fmt.Fprintln(os.Stderr, "There are more; --limit 0 lists all.")
			}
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
			if !a.json {
				printWarnings(waiting)
			}
			if !a.json && slices.ContainsFunc(waiting, func(w keel.Approval) bool { return briefArguments(w) != string(w.Arguments) }) {
				fmt.Fprintln(os.Stderr, "Some arguments are shortened; --full shows them whole.")
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&filter.Agent, "agent", "", "only this agent's calls")
	cmd.Flags().BoolVar(&full, "full", false, "show each call whole, and edits as diffs")
	cmd.Flags().IntVar(&limit, "limit", 0, "the most calls to list; 0 is all (default 50, and all with --json)")
	return cmd
}

// waitingCalls returns the first calls that match, or all if limit is 0.
func waitingCalls(ctx context.Context, client *keel.Client, filter keel.ApprovalFilter, limit int) (waiting []keel.Approval, more bool, err error) {
	for approval, err := range client.Approvals(ctx, filter) {
		if err != nil || limit > 0 && len(waiting) == limit {
			return waiting, err == nil, err
		}
		waiting = append(waiting, approval)
	}
	return waiting, false, nil
}

// printWarnings follows the table, since no column could show them whole.
func printWarnings(waiting []keel.Approval) {
	for _, w := range waiting {
		if len(w.Warnings) > 0 {
			fmt.Printf("\n%s %s %s\n", w.Run, w.CallID, cli.WarningLine(w.ApprovalRequested))
		}
	}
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
