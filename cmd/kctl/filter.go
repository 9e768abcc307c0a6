package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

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
	if f.Status, err = parseStatus(f.status); err == nil {
		f.Since, err = parseSince(f.since)
	}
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
