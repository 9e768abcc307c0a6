package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
	"github.com/keel-agents/keel/internal/text"
)

// runFilter is the flags that choose runs.
type runFilter struct {
	keel.Filter
	caller           events.Caller
	statuses, labels []string
	since, until     string
}

func (f *runFilter) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.Agent, "agent", "", "only this agent's runs")
	flags.StringVar(&f.Session, "session", "", "only the runs of sessions with this name")
	flags.StringArrayVar(&f.statuses, "status", nil, "only runs with this `status`; give several with commas, or repeat it")
	flags.StringVar(&f.since, "since", "", "only runs since this `time`: 2h, 7d, 2026-12-25, or RFC 3339")
	flags.StringVar(&f.until, "until", "", "only runs up to this `time`, written as for --since; a date includes its whole day")
	flags.BoolVar(&f.Unknown, "unknown", false, "only runs with a tool call whose outcome is unknown")
	flags.StringVar(&f.Search, "search", "", "only runs with all these `words` in their prompt, answers, error or tool calls")
	flags.StringVar(&f.Skill, "skill", "", "only runs that used this skill")
	flags.StringVar(&f.Tool, "tool", "", "only runs that called this tool")
	flags.StringVar(&f.Model, "model", "", "only runs that used this model, as provider/id or its id alone")
	flags.StringArrayVar(&f.Scores, "score", nil, "only runs with a score that meets this `condition`, such as 'helpful<1'; repeat it for more")
	callerFlags(flags, &f.caller, "only the runs of")
	flags.StringArrayVar(&f.labels, "label", nil, "only runs with this label, as `name=value`; repeat it for more")
}

// isSet reports whether any flag narrows the runs. An empty value does not.
func (f *runFilter) isSet() bool {
	return f.Unknown || cmp.Or(slices.Concat(f.statuses, f.labels, f.Scores, []string{
		f.Agent, f.Session, f.since, f.until, f.Search, f.Skill, f.Tool, f.Model, f.caller.Tenant, f.caller.User,
	})...) != ""
}

func (f *runFilter) parse() error {
	var statusErr, labelErr, sinceErr, untilErr error
	f.Tenant, f.User = f.caller.Tenant, f.caller.User
	f.Labels, labelErr = parseLabels(f.labels)
	f.Statuses, statusErr = listing.ParseStatuses(f.statuses)
	f.Since, sinceErr = text.ParseSince(f.since)
	f.Until, untilErr = listing.ParseUntil(f.until)
	return cmp.Or(
		labelErr, badFlag("status", statusErr), badFlag("since", sinceErr), badFlag("until", untilErr),
		badFlag("search", listing.CheckSearch(f.Search)), badFlag("score", listing.CheckScores(f.Scores)), badFlag("sort", listing.Sort(f.Sort).Check()),
	)
}

// badFlag returns a usage error for a flag's value, or nil if err is.
func badFlag(name string, err error) error {
	if err == nil {
		return nil
	}
	return cli.Usage(fmt.Errorf("--%s %w", name, err))
}
