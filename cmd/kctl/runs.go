package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const tableRows = 50

func (a *app) runs() *cobra.Command {
	var (
		filter runFilter
		limit  int
		total  bool
	)
	cmd := &cobra.Command{
		Use:     "runs",
		Short:   "List runs, newest first",
		Example: "  kctl runs\n  kctl runs --agent support --status error --since 2h",
		Args:    cobra.NoArgs,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if !a.json && !cmd.Flags().Changed("limit") {
				limit = tableRows
			}
			return filter.parse()
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			if total {
				return a.totalRuns(ctx, client, filter.Filter)
			}
			return a.listRuns(ctx, client, filter.Filter, limit)
		}),
	}
	flags := cmd.Flags()
	filter.register(flags)
	flags.IntVar(&limit, "limit", 0, "the most runs to list; 0 is all (default 50, and all with --json)")
	flags.BoolVar(&total, "total", false, "print only the count and the cost of all the runs that match")
	return cmd
}

func (a *app) listRuns(ctx context.Context, client *keel.Client, filter keel.Filter, limit int) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	listed, note := 0, "No runs."
	var sum totals
	for run, err := range client.Runs(ctx, filter) {
		if err != nil {
			return err
		}
		note = ""
		if listed == limit && limit > 0 {
			note = "There are more; --limit 0 lists all, and --total adds them up."
			break
		}
		listed++
		if a.json {
			cli.PrintJSON(os.Stdout, run)
			continue
		}
		if listed == 1 {
			fmt.Fprintln(table, "RUN\tAGENT\tSESSION\tSTATUS\tTIME\tTOOK\tCOST\tPROMPT OR ERROR")
		}
		fmt.Fprintln(table, runRow(run))
		sum.add(run)
	}
	err := table.Flush()
	if sum.Runs > 0 {
		fmt.Fprintln(os.Stderr, sum.String())
	}
	if note != "" && !a.json {
		fmt.Fprintln(os.Stderr, note)
	}
	return err
}

func runRow(run keel.Run) string {
	took, status, detail := "-", text.Line(string(run.Status), 20), run.Input
	if !run.Ended.IsZero() {
		took = cli.Duration(run.Ended.Sub(run.Time))
	}
	if run.UnknownCalls > 0 {
		status += fmt.Sprintf(" (%d unknown)", run.UnknownCalls)
	}
	if run.Error != nil {
		detail = run.Error.Error()
	}
	cost := "-"
	if run.Usage.Dollars != 0 {
		cost = cli.Dollars(run.Usage.Dollars) + cli.EstimateMark(run.Usage)
	}
	return fmt.Sprintf("%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s", run.ID, text.Line(run.Agent, 64), text.Line(run.Session, 40), status,
		run.Time.Local().Format(time.DateTime), took, cost, text.Line(detail, 60))
}

// runFilter is the flags that choose runs.
type runFilter struct {
	keel.Filter
	status, since string
}

func (f *runFilter) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.Agent, "agent", "", "only this agent's runs")
	flags.StringVar(&f.Session, "session", "", "only this session's runs")
	flags.StringVar(&f.status, "status", "", "only runs with this status")
	flags.StringVar(&f.since, "since", "", "only runs since this `time`: 2h, 7d, 2026-12-25, or RFC 3339")
	flags.BoolVar(&f.Unknown, "unknown", false, "only runs with a tool call whose outcome is unknown")
}

func (f *runFilter) isSet() bool { return *f != runFilter{} }

func (f *runFilter) parse() (err error) {
	f.Status, err = parseStatus(f.status)
	if err != nil {
		return err
	}
	f.Since, err = parseSince(f.since)
	return err
}

func statuses() []string {
	return []string{
		string(events.StatusQueued), string(events.StatusRunning), string(events.StatusWaiting), string(events.StatusCompleted),
		string(events.StatusMaxSteps), string(events.StatusOverBudget), string(events.StatusCancelled), string(events.StatusError),
	}
}

func parseStatus(status string) (events.Status, error) {
	if known := statuses(); status != "" && !slices.Contains(known, status) {
		return "", cli.Usage(fmt.Errorf("--status has no %q; %s", status, text.Hint(status, known)))
	}
	return events.Status(status), nil
}

func parseSince(since string) (time.Time, error) {
	t, err := text.ParseSince(since)
	if err != nil {
		return t, cli.Usage(fmt.Errorf("--since %w", err))
	}
	return t, nil
}

// totals is what some runs cost together. They are added newest first.
type totals struct {
	Runs  int          `json:"runs"`
	Usage events.Usage `json:"usage"`
	// byParent is what ended sub-agents spent. It counts only if their parent, which includes it, does not come.
	byParent map[string]events.Usage
}

func (t *totals) add(run keel.Run) {
	t.Runs++
	if t.byParent == nil {
		t.byParent = map[string]events.Usage{}
	}
	delete(t.byParent, run.ID)
	if run.ParentRun != "" && !run.Ended.IsZero() {
		t.byParent[run.ParentRun] = t.byParent[run.ParentRun].Plus(run.Usage)
	} else {
		t.Usage = t.Usage.Plus(run.Usage)
	}
}

func (t *totals) final() totals {
	all := totals{Runs: t.Runs, Usage: t.Usage}
	for _, usage := range t.byParent {
		all.Usage = all.Usage.Plus(usage)
	}
	return all
}

func (t *totals) String() string {
	usage := t.final().Usage
	line := fmt.Sprintf("%s, %d tokens in, %d out", text.Count(t.Runs, "run"), usage.Input, usage.Output)
	if dollars := cli.Dollars(usage.Dollars); dollars != "" {
		line += ", " + dollars
	}
	return line + cli.EstimateMark(usage)
}

func (a *app) totalRuns(ctx context.Context, client *keel.Client, filter keel.Filter) error {
	var sum totals
	for run, err := range client.Runs(ctx, filter) {
		if err != nil {
			return err
		}
		sum.add(run)
	}
	if a.json {
		cli.PrintJSON(os.Stdout, sum.final())
	} else {
		fmt.Println(sum.String())
	}
	return nil
}

func (a *app) cancel() *cobra.Command {
	var (
		why    events.CancelRequested
		filter runFilter
		dryRun bool
	)
	cmd := &cobra.Command{
		Use:   "cancel [RUN]",
		Short: "Stop a run, or all that match some filters; a queued one ends unrun",
		Example: `  kctl cancel --reason "wrong customer" r_c3tmqeuzrkmy5s6bbbhvwfxo
  kctl cancel --agent support --status waiting --dry-run`,
		Args: cobra.MaximumNArgs(1),
		PreRunE: func(_ *cobra.Command, args []string) error {
			if (len(args) > 0) == filter.isSet() {
				return cli.Usage(errors.New("name either a run, or filters such as --agent support --status queued"))
			}
			return filter.parse()
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if len(args) > 0 {
				return a.cancelOne(ctx, client, args[0], why, dryRun)
			}
			stop := a.working("finding the runs")
			runs, err := unended(ctx, client, filter.Filter)
			stop()
			if err == nil && len(runs) == 0 {
				fmt.Fprintln(os.Stderr, "No runs to cancel.")
			}
			for run := range a.each("cancelling", runs) {
				failed := a.cancelOne(ctx, client, run, why, dryRun)
				switch {
				case errors.Is(failed, keel.ErrNoRuntime), ctx.Err() != nil:
					return failed
				case !errors.Is(failed, keel.ErrEnded): // It ended by itself, or with its parent.
					err = errors.Join(err, failed)
				}
			}
			return err
		}),
	}
	filter.register(cmd.Flags())
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only list the runs that would be cancelled")
	cmd.Flags().StringVar(&why.By, "by", cli.UserName(), "who cancels")
	cmd.Flags().StringVar(&why.Reason, "reason", "", "why")
	return cmd
}

// unended returns the queued runs first, so that none starts because the one before it was cancelled.
func unended(ctx context.Context, client *keel.Client, filter keel.Filter) ([]string, error) {
	var queued, started []string
	for run, err := range client.Runs(ctx, filter) {
		switch {
		case err != nil:
			return nil, err
		case run.Status == events.StatusQueued:
			queued = append(queued, run.ID)
		case run.Ended.IsZero():
			started = append(started, run.ID)
		}
	}
	return append(queued, started...), nil
}

func (a *app) cancelOne(ctx context.Context, client *keel.Client, id string, why events.CancelRequested, dryRun bool) error {
	if !dryRun {
		err := client.Cancel(ctx, id, why)
		if err == nil {
			a.confirm("cancelled", receipt{Run: id})
		}
		return err
	}
	run, err := client.Run(ctx, id)
	switch {
	case err != nil:
	case !run.Ended.IsZero():
		err = keel.ErrEnded
	case a.json:
		cli.PrintJSON(a.console.Out, run)
	default:
		fmt.Fprintln(a.console.Out, "would cancel", id)
	}
	return err
}
