package skills

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/robfig/cron/v3"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/expr"
)

// CompiledTrigger is a trigger that is ready to evaluate. What it does not set is nil.
type CompiledTrigger struct {
	Trigger
	Condition   *expr.Expr
	SessionName *expr.Template
	StatePatch  *expr.Document
	Schedule    cron.Schedule
	Zone        *time.Location
	// Since is the time of the oldest event that a new trigger takes, or nil to take only new ones.
	Since *time.Time
}

// Compile prepares a trigger, or says what is wrong with it, and under which of its keys.
func Compile(t Trigger) (compiled *CompiledTrigger, key string, err error) {
	if key, err := checkKeys(t); err != nil {
		return nil, key, err
	}
	c := &CompiledTrigger{Trigger: t}
	c.Agent = cmp.Or(t.Agent, events.DefaultAgent)
	variables := eventVariables()
	for _, step := range []struct {
		key     string
		applies bool
		compile func()
	}{
		{"patterns", t.Type == TriggerIntent, func() { err = checkPhrases(t.Patterns) }},
		{"event", t.Type == TriggerEvent, func() { err = cmp.Or(bus.CheckLookalike(t.Event), bus.CheckPattern(t.Event)) }},
		{"start", t.Start != "", func() { c.Since, err = parseStart(t.Start) }},
		{"filter", t.Filter != "", func() { c.Condition, err = expr.CompileCondition(t.Filter, variables...) }},
		{"timezone", t.Type == TriggerSchedule, func() { c.Zone, err = loadZone(t.Timezone) }},
		{"cron", t.Type == TriggerSchedule, func() { c.Schedule, err = parseCron(t.Cron, c.Zone) }},
		{"agent", true, func() { err = bus.CheckAgent(c.Agent) }},
		{"session", t.Session != "", func() { c.SessionName, err = expr.ParseTemplate(t.Session, variables...) }},
		{"state", hasState(t), func() { c.StatePatch, err = expr.ParseDocument(t.State, variables...) }},
		{"reply", t.Reply != "", func() { err = cmp.Or(bus.CheckLookalike(t.Reply), bus.CheckSubject(t.Reply)) }},
	} {
		if step.applies {
			if step.compile(); err != nil {
				return nil, step.key, err
			}
		}
	}
	return c, "", nil
}

// CompileWait checks the subject of a call of wait_for_event, and returns its filter, which is nil if it has none.
func CompileWait(subject, filter string) (*expr.Expr, error) {
	if err := bus.CheckPattern(subject); err != nil || filter == "" {
		return nil, err
	}
	return expr.CompileCondition(filter, eventVariables()...)
}

func eventVariables() []string { return []string{"data", "subject", "headers", "event"} }

func hasState(t Trigger) bool { return len(t.State) > 0 && string(t.State) != "null" }

// checkKeys refuses a key that the type would ignore, since its author expects it to work.
func checkKeys(t Trigger) (key string, err error) {
	const types = "event, schedule, intent_match or manual"
	if !slices.Contains([]TriggerType{"", TriggerEvent, TriggerSchedule, TriggerIntent, TriggerManual}, t.Type) {
		return "type", fmt.Errorf("%q is not a type of trigger; use %s", t.Type, types)
	}
	event, schedule := t.Type == TriggerEvent, t.Type == TriggerSchedule
	for _, k := range []struct {
		name      string
		set, fits bool
	}{
		{"patterns", len(t.Patterns) > 0, t.Type == TriggerIntent},
		{"event", t.Event != "", event},
		{"start", t.Start != "", event},
		{"filter", t.Filter != "", event},
		{"per_minute", t.PerMinute != 0, event || schedule},
		{"per_cause", t.PerCause != 0, event || schedule},
		{"cron", t.Cron != "", schedule},
		{"timezone", t.Timezone != "", schedule},
		{"session", t.Session != "", event || schedule},
		{"state", hasState(t), event || schedule},
		{"reply", t.Reply != "", event || schedule},
	} {
		switch {
		case k.set && t.Type == "":
			return "type", errors.New("the trigger has no type; use " + types)
		case k.set && !k.fits:
			return k.name, fmt.Errorf("a trigger of type %s has no use for %s", t.Type, k.name)
		}
	}
	switch {
	case t.PerMinute < 0:
		return "per_minute", errors.New("per_minute must be 1 or more")
	case t.PerCause < 0 || t.PerCause > chain.MaxRuns:
		return "per_cause", fmt.Errorf("per_cause must be from 1 to %d", chain.MaxRuns)
	case hasState(t) && !bytes.HasPrefix(bytes.TrimSpace(t.State), []byte("{")):
		return "state", errors.New(`state must be a map, such as {customer: "{{ data.customer }}"}`)
	}
	return "", nil
}

func checkPhrases(patterns []string) error {
	if len(patterns) == 0 || slices.ContainsFunc(patterns, func(p string) bool { return strings.TrimSpace(p) == "" }) {
		return errors.New("patterns must list the phrases to find in a prompt, none of them empty")
	}
	return nil
}

func parseStart(start string) (*time.Time, error) {
	switch start {
	case "new":
		return nil, nil
	case "all":
		return &time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, time.DateOnly} {
		if since, err := time.Parse(layout, start); err == nil {
			return &since, nil
		}
	}
	return nil, fmt.Errorf("%q is not new, all, or a time such as 2026-01-31T09:00:00Z", start)
}
