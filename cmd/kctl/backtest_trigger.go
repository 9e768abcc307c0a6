package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/triggers"
)

// failedEventsShown is how many events are printed for each error. --json has more.
const failedEventsShown = 5

// backtestTrigger is kctl backtest --trigger.
func (a *app) backtestTrigger(cmd *cobra.Command, f *backtestFlags, files []string) error {
	if err := checkTriggerFlags(cmd, f, files); err != nil {
		return cli.Usage(err)
	}
	skill, err := candidateSkill(f.config, f.trigger)
	if err != nil {
		return err
	}
	nc, err := a.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	if err := refuseNewerStore(cmd, nc); err != nil {
		return err
	}
	b, err := bus.New(nc)
	if err != nil {
		return err
	}
	report, err := triggers.Backtest(cmd.Context(), b, skill, f.filter.Since, f.filter.Until)
	if err != nil {
		return err
	}
	if a.json {
		cli.PrintJSON(os.Stdout, report)
	} else {
		err = printTriggerReport(report)
	}
	if err == nil && report.Errors > 0 {
		return cli.ErrReported
	}
	return err
}

// checkTriggerFlags refuses what only a backtest of runs would use.
func checkTriggerFlags(cmd *cobra.Command, f *backtestFlags, files []string) (err error) {
	switch {
	case f.trigger == "":
		return errors.New("--trigger takes the id of a skill")
	case len(files) > 0:
		return errors.New("--trigger reads events from their stream, and takes no files")
	}
	cmd.LocalNonPersistentFlags().VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && !slices.Contains([]string{"trigger", "config", "since", "until"}, flag.Name) {
			err = fmt.Errorf("--%s is for a backtest of runs; --trigger takes --since, --until and --config", flag.Name)
		}
	})
	return err
}

// candidateSkill reads a skill from the files that a config names, so that it can be tried before any runtime has it.
func candidateSkill(configPath, id string) (skills.Skill, error) {
	_, registry, err := config.Check(sourcesOf(configPath))
	if err != nil {
		return skills.Skill{}, err
	}
	index := registry.Snapshot()
	for _, problem := range index.Problems() {
		if problem.ID == id {
			return skills.Skill{}, problem
		}
	}
	skill, err := index.Read(id)
	if err != nil {
		return skill, fmt.Errorf("%w\nRun this in the project's folder, or name its keel.yaml with --config", err)
	}
	return skill, nil
}

func printTriggerReport(r triggers.Report) error {
	skill, read := text.Line(r.Skill, 64), text.Count(r.Events, "tick")
	if r.Stream != "" {
		read = fmt.Sprintf("%s on %s in %s", text.Count(r.Events, "event"), text.Line(r.Subject, 200), r.Stream)
	}
	if r.Events == 0 {
		fmt.Printf("%s would have started no runs: there are %s in that time.\n", skill, read)
		return nil
	}
	fmt.Printf("%s would have started %s from %s, the first at %s.\n", skill, text.Count(r.Runs, "run"), read, r.First.Local().Format(time.DateTime))
	fmt.Printf("%d filtered out, %d repeated, %d failed.\n", r.Filtered, r.Repeats, r.Errors)
	if r.Pending > 0 {
		fmt.Printf("%s would still be waiting for a batch to close, or for the rate.\n", text.Count(r.Pending, "run"))
	}
	fmt.Println()
	row := func(h triggers.Hour) []string {
		return []string{h.Start.Local().Format("2006-01-02 15:04"), fmt.Sprint(h.Events), fmt.Sprint(h.Runs)}
	}
	if err := (list[triggers.Hour]{columns: []string{"HOUR", "EVENTS", "RUNS"}, row: row}).print(r.Hours, false); err != nil {
		return err
	}
	unlisted := r.Errors
	for _, failure := range r.Failures {
		unlisted -= failure.Count
		fmt.Printf("\n%s failed with %s\n", text.Count(failure.Count, "event"), failure.Error)
		for _, e := range failure.Events[:min(len(failure.Events), failedEventsShown)] {
			fmt.Println(" ", strings.Join([]string{e.Time.Local().Format(time.DateTime), text.Line(e.ID, 80), text.Line(e.Subject, 200)}, "  "))
		}
		if more := failure.Count - failedEventsShown; more > 0 {
			fmt.Printf("  and %d more\n", more)
		}
	}
	if unlisted > 0 {
		fmt.Printf("\n%s failed with other errors.\n", text.Count(unlisted, "event"))
	}
	return nil
}
