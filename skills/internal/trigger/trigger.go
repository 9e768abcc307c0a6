// Package trigger checks a skill's trigger, and compiles its filter, templates and schedule. Package skills
// uses it to refuse a bad one, and package triggers to run a good one. Begin with [Compile].
package trigger

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // Windows and small containers have no zones of their own.

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
)

const (
	typeEvent    = "event"
	typeIntent   = "intent_match"
	typeSchedule = "schedule"
	typeManual   = "manual"
)

// Spec has the fields of skills.Trigger, which documents them, and which converts to it. T stands for
// skills.TriggerType, since this package cannot import the one that imports it.
type Spec[T ~string] struct {
	Type                 T
	Patterns             []string
	Event, Start, Filter string
	Batch                *events.Batching
	Cron, Timezone       string
	Agent, Session       string
	State                json.RawMessage
	Caller               events.Caller
	Reply, Notify        string
	PerMinute, PerCause  int
}

// Compiled is a trigger that has been checked and is ready to evaluate. A field is nil if the trigger
// does not have the key that it comes from.
type Compiled struct {
	Agent, Reply, Notify string
	PerMinute, PerCause  int

	Condition    *expr.Expr
	Batch        *Batch
	SessionName  *expr.Template
	StatePatch   *expr.Document
	Tenant, User *expr.Template
	Schedule     Schedule
	Zone         *time.Location
	// Since is the time of the oldest event that a new trigger takes, or nil to take only new ones.
	Since *time.Time
}

// Compile checks a trigger, applies its defaults, and compiles its filter, templates and schedule.
// With an error, key is the front matter key that is at fault.
func Compile[T ~string](t Spec[T]) (compiled *Compiled, key string, err error) {
	if key, err := checkKeys(t); err != nil {
		return nil, key, err
	}
	c := &Compiled{Agent: cmp.Or(t.Agent, events.DefaultAgent), Reply: t.Reply, Notify: t.Notify, PerMinute: t.PerMinute, PerCause: t.PerCause}
	variables := eventVariables()
	for _, step := range []struct {
		key     string
		applies bool
		compile func()
	}{
		{"patterns", t.Type == typeIntent, func() { err = checkPhrases(t.Patterns) }},
		{"event", t.Type == typeEvent, func() { err = cmp.Or(bus.CheckLookalike(t.Event), bus.CheckPattern(t.Event)) }},
		{"start", t.Start != "", func() { c.Since, err = parseStart(t.Start) }},
		{"filter", t.Filter != "", func() { c.Condition, err = expr.CompileCondition(t.Filter, variables...) }},
		{"batch", t.Batch != nil, func() { c.Batch, err = compileBatch(*t.Batch) }},
		{"timezone", t.Type == typeSchedule, func() { c.Zone, err = loadZone(t.Timezone) }},
		{"cron", t.Type == typeSchedule, func() { c.Schedule, err = parseCron(t.Cron, c.Zone) }},
		{"agent", true, func() { err = bus.CheckAgent(c.Agent) }},
		{"session", t.Session != "", func() { c.SessionName, err = expr.ParseTemplate(t.Session, variables...) }},
		{"state", hasState(t), func() { c.StatePatch, err = expr.ParseDocument(t.State, variables...) }},
		{"caller", t.Caller.Tenant != "", func() { c.Tenant, err = expr.ParseTemplate(t.Caller.Tenant, variables...) }},
		{"caller", t.Caller.User != "", func() { c.User, err = expr.ParseTemplate(t.Caller.User, variables...) }},
		{"reply", t.Reply != "", func() { err = cmp.Or(bus.CheckLookalike(t.Reply), bus.CheckSubject(t.Reply)) }},
		{"notify", t.Notify != "", func() { err = checkEndpoint(t.Notify) }},
	} {
		if !step.applies {
			continue
		}
		step.compile()
		if err != nil {
			return nil, step.key, err
		}
	}
	return c, "", nil
}

// Caller returns whose run an event starts. It fails if a template gives no usable name, so that the
// run goes neither to the operator nor to a tenant that all such events would share.
func (c *Compiled) Caller(event expr.Input) (events.Caller, error) {
	tenant, tenantErr := renderName(c.Tenant, event)
	user, userErr := renderName(c.User, event)
	caller := events.Caller{Tenant: tenant, User: user}
	return caller, cmp.Or(tenantErr, userErr, caller.Check())
}

func renderName(name *expr.Template, event expr.Input) (string, error) {
	if name == nil {
		return "", nil
	}
	return name.Render(event, func(_, value string) (string, error) {
		if value == "" || value == "null" || strings.HasPrefix(value, "{") || strings.HasPrefix(value, "[") {
			return "", errors.New("it is empty, null, a list or an object, and so names nobody")
		}
		return value, nil
	})
}

// CompileWait checks the arguments of wait_for_event, and compiles its filter, which has the same
// variables as a trigger's. The result is nil if filter is empty.
func CompileWait(subject, filter string) (*expr.Expr, error) {
	if err := bus.CheckPattern(subject); err != nil {
		return nil, err
	}
	if filter == "" {
		return nil, nil
	}
	return expr.CompileCondition(filter, eventVariables()...)
}

// CompileWaitOn is [CompileWait] for an entry of wait_on, whose filter may also read the run's variables.
func CompileWaitOn(entry events.WaitOn) (*expr.Expr, error) {
	if err := bus.CheckPattern(entry.Subject); err != nil || entry.Filter == "" {
		return nil, err
	}
	return expr.CompileCondition(entry.Filter, append(eventVariables(), "caller", "state", "session")...)
}

func eventVariables() []string { return []string{"data", "subject", "headers", "event"} }

func hasState[T ~string](t Spec[T]) bool { return len(t.State) > 0 && string(t.State) != "null" }

// checkKeys refuses a key that the trigger's type would ignore, since its author expects it to have an
// effect.
func checkKeys[T ~string](t Spec[T]) (key string, err error) {
	const types = "event, schedule, intent_match or manual"
	if !slices.Contains([]T{"", typeEvent, typeSchedule, typeIntent, typeManual}, t.Type) {
		return "type", fmt.Errorf("%q is not a type of trigger; use %s", t.Type, types)
	}
	event, schedule := t.Type == typeEvent, t.Type == typeSchedule
	for _, k := range []struct {
		name      string
		set, fits bool
	}{
		{"patterns", len(t.Patterns) > 0, t.Type == typeIntent},
		{"event", t.Event != "", event},
		{"start", t.Start != "", event},
		{"filter", t.Filter != "", event},
		{"batch", t.Batch != nil, event},
		{"per_minute", t.PerMinute != 0, event || schedule},
		{"per_cause", t.PerCause != 0, event || schedule},
		{"cron", t.Cron != "", schedule},
		{"timezone", t.Timezone != "", schedule},
		{"session", t.Session != "", event || schedule},
		{"state", hasState(t), event || schedule},
		{"caller", t.Caller != events.Caller{}, event || schedule},
		{"reply", t.Reply != "", event || schedule},
		{"notify", t.Notify != "", event || schedule},
	} {
		switch {
		case k.set && t.Type == "":
			return "type", errors.New("the trigger has no type; use " + types)
		case k.set && !k.fits:
			return k.name, fmt.Errorf("a trigger of type %s has no use for %s", t.Type, k.name)
		}
	}
	switch {
	case t.Caller.Role != "":
		return "caller", errors.New("a trigger's caller has a tenant and a user, and no role")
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

// checkEndpoint does not quote the value, which may be a URL with a secret in it.
func checkEndpoint(name string) error {
	if naming.Escape(name) != name {
		return errors.New("notify takes the name of an entry under notify in keel.yaml, and the URL goes there")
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

func loadZone(name string) (*time.Location, error) {
	zone, err := time.LoadLocation(name)
	if err != nil || name == "Local" { // Local could differ between processes.
		return nil, fmt.Errorf("%q is not a time zone, such as Europe/Paris", name)
	}
	return zone, nil
}
