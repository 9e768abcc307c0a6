package main

import (
	"context"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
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
		if note = ""; listed == limit && limit > 0 {
			note = "There are more; --limit 0 lists all, and --total adds them up."
			break
		}
		if listed++; a.json {
			cli.PrintJSON(os.Stdout, run)
			continue
		}
		if listed == 1 {
			fmt.Fprintln(table, "RUN\tAGENT\tSESSION\tSTATUS\tTIME\tTOOK\tCOST\tPROMPT OR ERROR")
		}
		fmt.Fprintln(table, row(run))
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

func row(run keel.Run) string {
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
