package main

import (
	"cmp"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) usage() *cobra.Command {
	var filter keel.UsageFilter
	var caller events.Caller
	var since string
	var asCSV bool
	cmd := &cobra.Command{
		Use: "usage", Short: "Total the runs, tokens and dollars, with mean scores",
		Long: `Totals the runs, tokens and dollars, including those of runs that have been erased. Days are in UTC.
With --by spec, each row is one version of an agent. A prompt that changes its model or tools makes a version of its own.

Each model call counts once, under the agent and the model that made it. That includes failed attempts, summaries and
fallbacks, but not a call that a kill cut off, kctl llm or generated images. A model with no price adds no dollars.
A run counts under the model that it began with.

The table and the CSV have the eight most common scores, and --json has them all. In CSV, a name that a spreadsheet
would run as a formula gets a ' before it.`,
		Example: "  kctl usage --by tenant --since 30d\n  kctl usage --by user --tenant acme --csv > acme.csv",
		Args:    cobra.NoArgs,
		PreRunE: func(*cobra.Command, []string) (err error) {
			if asCSV && a.json {
				return cli.Usage(errors.New("give --csv or --json, and not both"))
			}
			filter.Tenant, filter.User = caller.Tenant, caller.User
			filter.Since, err = text.ParseSinceIn(since, time.UTC)
			return cmp.Or(badFlag("by", filter.By.Check()), badFlag("since", err))
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			totals, err := client.Usage(ctx, filter)
			if err != nil {
				return err
			}
			if asCSV {
				return writeUsageCSV(os.Stdout, filter.By, totals)
			}
			return usageList(filter.By, scoreNames(totals)).print(totals, a.json)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar((*string)(&filter.By), "by", string(keel.ByAgent), "the `group` of each row: tenant, user, agent, model, day or spec")
	flags.StringVar(&since, "since", "", "only from the day of this `time`: 7d, 2026-12-25, or RFC 3339")
	flags.StringVar(&filter.Agent, "agent", "", "only this agent's usage")
	callerFlags(flags, &caller, "only the usage of")
	flags.BoolVar(&asCSV, "csv", false, "print CSV, with a header")
	_ = cmd.RegisterFlagCompletionFunc("by", cli.Choices("tenant", "user", "agent", "model", "day", "spec")) // The flag exists.
	return cmd
}

// usageGroup returns the columns that name a total's group, and their values.
func usageGroup(by keel.UsageBy, t keel.UsageTotal) (columns, names []string) {
	if by == keel.ByUser {
		return []string{"tenant", "user"}, []string{t.Tenant, t.User}
	}
	if by == keel.BySpec {
		return []string{"agent", "spec", "first_used"}, []string{t.Agent, t.Spec, firstUsed(t)}
	}
	return []string{string(by)}, []string{cmp.Or(t.Tenant, t.Agent, t.Model, t.Day)}
}

func firstUsed(t keel.UsageTotal) string {
	if t.FirstUsed.IsZero() {
		return ""
	}
	return t.FirstUsed.Format(time.RFC3339)
}

// scoreColumns bounds the scores that get a column, since users choose their names. --json has them all.
const scoreColumns = 8

// scoreNames returns the names of the scores that were given most often, in alphabetical order.
func scoreNames(totals []keel.UsageTotal) []string {
	given := map[string]int{}
	for _, t := range totals {
		for name, score := range t.Scores {
			given[name] += score.Count
		}
	}
	names := slices.SortedFunc(maps.Keys(given), func(a, b string) int { return cmp.Or(given[b]-given[a], cmp.Compare(a, b)) })
	return slices.Sorted(slices.Values(names[:min(len(names), scoreColumns)]))
}

func usageList(by keel.UsageBy, scores []string) list[keel.UsageTotal] {
	columns, _ := usageGroup(by, keel.UsageTotal{})
	return list[keel.UsageTotal]{
		columns: slices.Concat(strings.Fields(strings.ToUpper(strings.Join(columns, " "))), []string{"RUNS", "TOKENS", "DOLLARS"}, scores),
		none:    "There is no usage.",
		row: func(t keel.UsageTotal) []string {
			_, names := usageGroup(by, t)
			for i, name := range names {
				names[i] = cmp.Or(text.Line(name, 80), "-")
			}
			row := slices.Concat(names, []string{strconv.Itoa(t.Runs), strconv.Itoa(t.Tokens), fmt.Sprintf("%.4f", t.Dollars)})
			for _, name := range scores {
				mean := "-"
				if score, given := t.Scores[name]; given {
					mean = fmt.Sprintf("%.2f (%d)", score.Mean, score.Count)
				}
				row = append(row, mean)
			}
			return row
		},
	}
}

func writeUsageCSV(w io.Writer, by keel.UsageBy, totals []keel.UsageTotal) error {
	columns, _ := usageGroup(by, keel.UsageTotal{})
	columns = append(columns, "runs", "tokens", "input", "output", "cached", "dollars")
	scores := scoreNames(totals)
	for _, name := range scores {
		columns = append(columns, "mean_"+name, "count_"+name)
	}
	records := [][]string{columns}
	for _, t := range totals {
		_, record := usageGroup(by, t)
		for i, name := range record {
			record[i] = asSpreadsheetText(name)
		}
		for _, n := range []int{t.Runs, t.Tokens, t.Input, t.Output, t.Cached} {
			record = append(record, strconv.Itoa(n))
		}
		record = append(record, strconv.FormatFloat(t.Dollars, 'f', -1, 64))
		for _, name := range scores {
			mean := ""
			if score, given := t.Scores[name]; given {
				mean = strconv.FormatFloat(score.Mean, 'f', -1, 64)
			}
			record = append(record, mean, strconv.Itoa(t.Scores[name].Count))
		}
		records = append(records, record)
	}
	return csv.NewWriter(w).WriteAll(records)
}

// formulaStart matches where a spreadsheet would begin a formula. In many locales it splits cells at semicolons.
var formulaStart = regexp.MustCompile(`(^|;)([\s"]*[-=+@])`)

// asSpreadsheetText keeps a name, which a customer may have chosen, from running as a formula.
func asSpreadsheetText(name string) string { return formulaStart.ReplaceAllString(name, "$1'$2") }
