package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) approve() *cobra.Command {
	return a.verdict("approved", (*keel.Client).Approve, &cobra.Command{
		Use:     "approve RUN [CALL]",
		Short:   "Let a waiting call run",
		Example: "  kctl approve r_c3tmqeuzrkmy5s6bbbhvwfxo\n  kctl approve --by ana r_c3tmqeuzrkmy5s6bbbhvwfxo call_2",
	})
}

// verdict completes a command that answers a waiting call.
func (a *app) verdict(did string, answer func(*keel.Client, context.Context, string, keel.Verdict) error, cmd *cobra.Command) *cobra.Command {
	var v keel.Verdict
	cmd.Long = cmd.Short + ". CALL may be left out if only one call of the run waits. A call takes one answer: a second fails."
	cmd.Args = cobra.RangeArgs(1, 2)
	cmd.RunE = a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
		run := args[0]
		if len(args) == 2 && args[1] != "" {
			v.CallID = args[1]
		} else if v.CallID, err = onlyWaitingCall(ctx, client, run); err != nil {
			return err
		}
		if err := answer(client, ctx, run, v); err != nil {
			return err
		}
		a.confirm(did, receipt{Run: run, CallID: v.CallID})
		return nil
	})
	cmd.Flags().StringVar(&v.By, "by", cli.UserName(), "who answers")
	cmd.Flags().StringVar(&v.Reason, "reason", "", "why; the model is told the reason for a denial")
	return cmd
}

// onlyWaitingCall names the call, so that the answer cannot reach one that comes after it.
func onlyWaitingCall(ctx context.Context, client *keel.Client, run string) (string, error) {
	waiting, _, err := waitingCalls(ctx, client, keel.ApprovalFilter{Run: run}, 0)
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
