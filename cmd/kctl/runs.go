package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const tableRows = 50

func (a *app) runs() *cobra.Command {
	var (
		filter            runFilter
		limit             int
		total, withEvents bool
	)
	cmd := &cobra.Command{
		Use:   "runs",
		Short: "List, search or count runs, or print their events",
		Long: `Lists the runs that meet every filter. A run is listed as soon as its prompt is stored. A status is queued, running,
waiting, completed, max_steps, over_budget, cancelled or error. A sub-agent's words and tools count only for its own run.

--since and --until apply to a run's start. --tool includes calls that were denied, and --model includes fallbacks.
--user alone matches that name in every tenant. --score takes a name with <, <=, =, !=, >= or > and a number, or a name
alone for any value. --sort cost puts runs with no price last, and --sort time includes waits.

--events leaves out chunks. With no filter it prints all history, roughly oldest first, with overlapping runs
interleaved. With a filter it prints one run after another.`,
		Example: `  kctl runs
  kctl runs --agent support --status error,cancelled --since 2h
  kctl runs --search "refund 1042" --tool pay --sort cost
  kctl runs --events > history.jsonl`,
		Args: cobra.NoArgs,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if !a.json && !withEvents && !cmd.Flags().Changed("limit") {
				limit = tableRows
			}
			if total && withEvents {
				return cli.Usage(errors.New("--total prints only a sum, and --events every event; give one of them"))
			}
			return filter.parse()
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			switch {
			case total:
				return a.totalRuns(ctx, client, filter.Filter)
			case withEvents && !filter.isSet() && filter.Sort == "" && limit <= 0:
				return printEvents(client.History(ctx))
			case withEvents:
				return printEventsOfRuns(ctx, client, filter.Filter, limit)
			default:
				return a.listRuns(ctx, client, filter.Filter, limit)
			}
		}),
	}
	flags := cmd.Flags()
	filter.register(flags)
	flags.StringVar((*string)(&filter.Sort), "sort", "", "the `order`: newest first (the default), by cost, or by the time that a run took")
	flags.IntVar(&limit, "limit", 0, "the most runs to list; 0 is all (default 50, and all with --json or --events)")
	flags.BoolVar(&total, "total", false, "print only the count and the cost of all the runs that match")
	flags.BoolVar(&withEvents, "events", false, "print the events of the runs that match, one CloudEvent a line")
	return cmd
}

func (a *app) listRuns(ctx context.Context, client *keel.Client, filter keel.Filter, limit int) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	listed, note := 0, "No runs."
	var shown []keel.Run
	filter.Brief = !a.json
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
		shown = append(shown, keel.Run{ID: run.ID, ParentRun: run.ParentRun, Ended: run.Ended, Usage: run.Usage})
	}
	err := table.Flush()
	if len(shown) > 0 {
		fmt.Fprintln(os.Stderr, describeTotals(totalOf(shown)))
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

// totalOf is [keel.Client.Total] for the runs of a table.
func totalOf(runs []keel.Run) keel.Totals {
	listed := map[string]bool{}
	for _, run := range runs {
		listed[run.ID] = true
	}
	sum := keel.Totals{Runs: len(runs)}
	for _, run := range runs {
		if run.Ended.IsZero() || !listed[run.ParentRun] { // Otherwise its parent's usage includes it.
			sum.Usage = sum.Usage.Plus(run.Usage)
		}
	}
	return sum
}

func describeTotals(sum keel.Totals) string {
	line := fmt.Sprintf("%s, %d tokens in, %d out", text.Count(sum.Runs, "run"), sum.Usage.Input, sum.Usage.Output)
	if dollars := cli.Dollars(sum.Usage.Dollars); dollars != "" {
		line += ", " + dollars
	}
	return line + cli.EstimateMark(sum.Usage)
}

func (a *app) totalRuns(ctx context.Context, client *keel.Client, filter keel.Filter) error {
	sum, err := client.Total(ctx, filter)
	if err != nil {
		return err
	}
	if a.json {
		cli.PrintJSON(os.Stdout, sum)
	} else {
		fmt.Println(describeTotals(sum))
	}
	return nil
}

// printEventsOfRuns prints one run after another, the oldest first unless the filter has an order.
func printEventsOfRuns(ctx context.Context, client *keel.Client, filter keel.Filter, limit int) error {
	var runs []string
	filter.Brief = true
	for run, err := range client.Runs(ctx, filter) {
		if err != nil {
			return err
		}
		runs = append(runs, run.ID)
		if len(runs) == limit {
			break
		}
	}
	if filter.Sort == "" {
		slices.Reverse(runs)
	}
	for _, run := range runs {
		if err := printEvents(client.Events(ctx, run)); err != nil {
			return err
		}
	}
	return nil
}

// printEvents fails if it cannot write, so that a full disk leaves no export that only seems whole.
func printEvents(all iter.Seq2[events.Event, error]) error {
	out := bufio.NewWriter(os.Stdout)
	for e, err := range all {
		if err != nil {
			return errors.Join(err, out.Flush())
		}
		cli.PrintJSON(out, e)
	}
	return out.Flush()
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
	filter.Brief = true
	if len(filter.Statuses) == 0 {
		filter.Statuses = []events.Status{events.StatusQueued, events.StatusRunning, events.StatusWaiting}
	}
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
