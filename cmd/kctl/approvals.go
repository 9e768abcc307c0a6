package main

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const argumentsWidth = 100

func (a *app) approvals() *cobra.Command {
	var flags callFlags
	var full bool
	cmd := &cobra.Command{
		Use:     "approvals",
		Short:   "List the calls that wait for approval, oldest prompt first",
		Example: "  kctl approvals\n  kctl approvals --agent support --full",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			waiting, more, err := firstCalls(client.Approvals(ctx, flags.filter), flags.limit)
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
	flags.register(a, cmd)
	cmd.Flags().BoolVar(&full, "full", false, "show each call whole, and edits as diffs")
	return cmd
}

// callFlags choose from a list of the calls that wait.
type callFlags struct {
	filter keel.ApprovalFilter
	limit  int
}

func (f *callFlags) register(a *app, cmd *cobra.Command) {
	var caller events.Caller
	var labels []string
	cmd.Flags().StringVar(&f.filter.Agent, "agent", "", "only this agent's calls")
	callerFlags(cmd.Flags(), &caller, "only the calls of")
	cmd.Flags().StringArrayVar(&labels, "label", nil, "only the calls of runs with this label, as `name=value`; repeat it for more")
	cmd.Flags().IntVar(&f.limit, "limit", 0, "the most calls to list; 0 is all (default 50, and all with --json)")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		if !a.json && !cmd.Flags().Changed("limit") {
			f.limit = tableRows
		}
		f.filter.Tenant, f.filter.User = caller.Tenant, caller.User
		f.filter.Labels, err = parseLabels(labels)
		return err
	}
}

// firstCalls returns the first calls of a list, or all if limit is 0.
func firstCalls[T any](all iter.Seq2[T, error], limit int) (waiting []T, more bool, err error) {
	for call, err := range all {
		if err != nil || limit > 0 && len(waiting) == limit {
			return waiting, err == nil, err
		}
		waiting = append(waiting, call)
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
	return []string{w.Run, w.CallID, text.Line(w.Agent, 64), text.Line(w.Name, 64), roughly(time.Since(w.Since)), expiry(w.Expires), briefArguments(w)}
}

func expiry(at time.Time) string {
	if at.IsZero() {
		return "never"
	}
	return "in " + roughly(time.Until(at))
}

func briefArguments(w keel.Approval) string { return text.Line(string(w.Arguments), argumentsWidth) }

func roughly(d time.Duration) string { return max(d, 0).Round(time.Second).String() }

func (a *app) approve() *cobra.Command {
	var arguments string
	var cmd *cobra.Command
	approve := func(client *keel.Client, ctx context.Context, run string, v keel.Verdict) error {
		if cmd.Flags().Changed("arguments") { // An empty value must not approve the call as it is.
			v.Arguments = append(json.RawMessage{}, arguments...)
		}
		return client.Approve(ctx, run, v)
	}
	cmd = a.verdict("approved", approve, &cobra.Command{
		Use:   "approve RUN [CALL]",
		Short: "Let a waiting call run",
		Example: "  kctl approve r_c3tmqeuzrkmy5s6bbbhvwfxo\n  kctl approve --by ana r_c3tmqeuzrkmy5s6bbbhvwfxo call_2\n" +
			`  kctl approve r_c3tmqeuzrkmy5s6bbbhvwfxo --arguments '{"order": 7, "amount": 40}'`,
	})
	cmd.Flags().StringVar(&arguments, "arguments", "", "a JSON object that replaces all of the call's arguments")
	return cmd
}

// verdict completes a command that answers a waiting call.
func (a *app) verdict(did string, answer func(*keel.Client, context.Context, string, keel.Verdict) error, cmd *cobra.Command) *cobra.Command {
	var v keel.Verdict
	cmd.Long = cmd.Short + ". CALL may be left out if only one call of the run waits. A call takes one answer: a second fails."
	cmd.Args = cobra.RangeArgs(1, 2)
	cmd.RunE = a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
		run := args[0]
		if len(args) == 2 {
			v.CallID = args[1]
		}
		if v.CallID == "" {
			v.CallID, err = onlyWaitingCall(ctx, client, run)
			if err != nil {
				return err
			}
		}
		if err := answer(client, ctx, run, v); err != nil {
			return err
		}
		a.confirm(did, receipt{Run: run, CallID: v.CallID})
		return nil
	})
	cmd.Flags().StringVar(&v.By, "by", cli.UserName(), "who answers")
	cmd.Flags().StringVar(&v.Reason, "reason", "", "why; the model is told the reason for a denial or a correction")
	return cmd
}

// onlyWaitingCall names the call, so that the answer cannot reach one that comes after it.
func onlyWaitingCall(ctx context.Context, client *keel.Client, run string) (string, error) {
	waiting, _, err := firstCalls(client.Approvals(ctx, keel.ApprovalFilter{Run: run}), 0)
	if err != nil {
		return "", err
	}
	if len(waiting) == 1 && waiting[0].Run == run {
		return waiting[0].CallID, nil
	}
	if len(waiting) > 0 {
		var choices strings.Builder
		for _, w := range waiting {
			fmt.Fprintf(&choices, "\n  %s %s  %s %s", w.Run, w.CallID, text.Line(w.Name, 64), briefArguments(w))
		}
		return "", fmt.Errorf("name the run and the call to answer:%s", &choices)
	}
	for _, err := range client.Replay(ctx, run) {
		if err != nil {
			return "", err // There may be no such run.
		}
		break
	}
	return "", fmt.Errorf("the run %s is %w; kctl approvals lists the calls that are", run, keel.ErrNotWaiting)
}

func (a *app) deny() *cobra.Command {
	return a.verdict("denied", (*keel.Client).Deny, &cobra.Command{
		Use:     "deny RUN [CALL]",
		Short:   "Refuse a waiting call, and let its run go on",
		Example: `  kctl deny --reason "over the limit" r_c3tmqeuzrkmy5s6bbbhvwfxo call_2`,
	})
}
