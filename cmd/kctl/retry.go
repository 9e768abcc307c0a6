package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
)

// retried is a line of retry's output. A dry run has no Run.
type retried struct {
	Run     string `json:"run,omitempty"`
	RetryOf string `json:"retry_of"`
}

func (a *app) retry() *cobra.Command {
	var (
		filter runFilter
		dryRun bool
	)
	cmd := &cobra.Command{
		Use:   "retry [RUN...]",
		Short: "Take failed runs up again from their last stored step",
		Long: `Takes each run up again in its session, as a new run that keeps its stored results, under today's config.
It prints the new runs, and does not wait for them. Filters choose among the runs that ended with an error, unless
--status says otherwise, and pass over those that have been retried.

The model is not told what an unfinished sub-agent did, so a call that is not idempotent waits for approval if that
sub-agent made the same one. If the session has gone on, the retry follows its later turns. A prompt that was refused
as invalid was not kept, and must be sent again.`,
		Example: "  kctl retry r_c3tmqeuzrkmy5s6bbbhvwfxo\n  kctl retry --agent support --since 2h --dry-run",
		PreRunE: func(_ *cobra.Command, args []string) error {
			if (len(args) > 0) == filter.isSet() {
				return cli.Usage(errors.New("name either runs, or filters such as --status error --since 2h"))
			}
			return filter.parse()
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, runs []string) (err error) {
			if len(runs) == 0 {
				filter.Status = cmp.Or(filter.Status, events.StatusError)
				stop := a.working("finding the runs")
				runs, err = retriable(ctx, client, filter.Filter)
				stop()
				if err == nil && len(runs) == 0 {
					fmt.Fprintln(os.Stderr, "No runs to retry.")
				}
			}
			for run := range a.each("retrying", runs) {
				if failed := a.retryOne(ctx, client, run, dryRun); failed != nil {
					// Not wrapped, or connected would report an unknown run under the first argument.
					err = errors.Join(err, fmt.Errorf("%s: %s", run, failed.Error()))
				}
			}
			return err
		}),
	}
	filter.register(cmd.Flags())
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only list the runs that would be retried")
	return cmd
}

// retriable returns the oldest first, so that a session's runs are retried in their original order.
func retriable(ctx context.Context, client *keel.Client, filter keel.Filter) ([]string, error) {
	var runs []string
	filter.Brief = true
	for run, err := range client.Runs(ctx, filter) {
		can := false
		if err == nil {
			can, err = client.CanRetry(ctx, run.ID)
		}
		if err != nil && !errors.Is(err, keel.ErrCannotTakeUp) {
			return nil, err
		}
		if can {
			runs = append(runs, run.ID)
		}
	}
	slices.Reverse(runs)
	return runs, nil
}

func (a *app) retryOne(ctx context.Context, client *keel.Client, run string, dryRun bool) (err error) {
	var ref events.Ref
	if dryRun {
		var can bool
		can, err = client.CanRetry(ctx, run)
		if err == nil && !can {
			fmt.Fprintf(os.Stderr, "%s has been retried; only a retry that has failed too would be taken up.\n", run)
			return nil
		}
	} else {
		ref, err = client.Retry(ctx, run)
	}
	switch {
	case err != nil:
	case a.json:
		cli.PrintJSON(a.console.Out, retried{Run: ref.Run, RetryOf: run})
	case dryRun:
		fmt.Fprintln(a.console.Out, "would retry", run)
	default:
		fmt.Fprintln(a.console.Out, ref.Run, "retries", run)
	}
	return err
}

func (a *app) fork() *cobra.Command {
	var (
		f       keel.Fork
		system  string
		results []string
		detach  bool
	)
	cmd := &cobra.Command{
		Use:   "fork RUN --at STEP",
		Short: "Take a run another way from one of its steps",
		Long: `Starts a run in a new session that keeps the steps before STEP, and prints as ask does. None of those steps runs again,
later turns are left out, and the original is untouched. From STEP on, tools run for real, under today's config.
A call that is not idempotent waits for approval, which says whether the original made it, unless --live is given.
With --recorded, a call that the original made gets its result from the log, and does not run. Repeated calls get
their results in order, and then the last one again.

"The original" includes its sub-agents, its retries and the runs that it was forked from, but not other forks or later
prompts. --model, --system and the wait for approval do not apply to later prompts in the new session.`,
		Example: `  kctl fork r_c3tmqeuzrkmy5s6bbbhvwfxo --at 3 --model main/other-id
  kctl fork r_c3tmqeuzrkmy5s6bbbhvwfxo --at 2 --result 'lookup_order={"status":"lost"}'`,
		Args: cobra.ExactArgs(1),
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if f.Recorded && !cmd.Flags().Changed("at") {
				f.At = 1
			}
			if f.At < 1 {
				return cli.Usage(errors.New("--at must name the first step to take again, from 1; kctl replay RUN shows the steps"))
			}
			if cmd.Flags().Changed("system") {
				f.System = &system
			}
			f.Results = map[string]string{}
			for _, result := range results {
				call, output, ok := strings.Cut(result, "=")
				if !ok {
					return cli.Usage(fmt.Errorf("--result takes CALL=TEXT, and not %q", result))
				}
				f.Results[call] = output
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ref, err := client.Fork(ctx, args[0], f)
			if err != nil {
				return err
			}
			return a.followOrDetach(ctx, client, ref, detach)
		}),
	}
	flags := cmd.Flags()
	flags.IntVar(&f.At, "at", 0, "the first `step` to take again")
	flags.StringVar(&f.Model, "model", "", "another model: one that the config names, or any provider/id")
	flags.StringVar(&system, "system", "", "another system prompt")
	flags.StringArrayVar(&results, "result", nil, "`CALL=TEXT`: another result for a kept call, named by its id or its tool")
	flags.StringVar(&f.Session, "session", "", "the new session's name (default: one of its own)")
	flags.BoolVar(&f.Live, "live", false, "run calls that are not idempotent without asking, even those that the original made")
	flags.BoolVar(&f.Recorded, "recorded", false, "answer each call that the original made from its log; --at is then 1 by default")
	flags.StringVar(&f.ID, "id", "", "makes the command safe to repeat: the same `id` gives the same fork")
	flags.BoolVar(&detach, "detach", false, "print the run's id, and do not wait")
	return cmd
}
