package skills

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // Windows and small containers have no zones of their own.

	"github.com/robfig/cron/v3"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/expr"
)

// TriggerType is the kind of thing that activates a skill.
type TriggerType string

// The types of trigger.
const (
	TriggerEvent    TriggerType = "event"
	TriggerIntent   TriggerType = "intent_match"
	TriggerSchedule TriggerType = "schedule"
	TriggerManual   TriggerType = "manual"
)

// Trigger says what activates a skill. The zero value is no trigger. The tags are its keys in front matter.
type Trigger struct {
	Type TriggerType `json:"type"`
	// Patterns, for an intent, are phrases to find in a prompt.
	Patterns []string `json:"patterns,omitempty"`

	// Event is a NATS subject, perhaps with wildcards.
	Event string `json:"event,omitempty"`
	// Start is where a new trigger begins in an existing stream: new, all, or a time.
	Start string `json:"start,omitempty"`
	// Filter is a CEL condition over data, subject, headers and event.
	Filter string `json:"filter,omitempty"`

	// Cron has five fields, in Timezone or else in UTC.
	Cron     string `json:"cron,omitempty"`
	Timezone string `json:"timezone,omitempty"`

	// Agent is the agent that runs the skill, by default the one named "default".
	Agent string `json:"agent,omitempty"`
	// Session, and the strings in State, are templates over the same variables as Filter.
	Session string          `json:"session,omitempty"`
	State   json.RawMessage `json:"state,omitempty"`
	// Reply is the subject that gets the run's run.ended.
	Reply string `json:"reply,omitempty"`
	// PerMinute caps the runs that the trigger starts. It delays, and never drops.
	PerMinute int `json:"per_minute,omitempty"`
	// PerCause bounds a chain in which runs trigger further runs: it is how many more runs may follow from
	// those that one cause triggered. It is 64 by default, and at most 10,000.
	PerCause int `json:"per_cause,omitempty"`
}

// CompiledTrigger is a trigger that has been checked and is ready to evaluate. A field is nil if the trigger
// does not have the key that it comes from.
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

// CompileTrigger checks a trigger, applies its defaults, and compiles its filter, templates and schedule.
// With an error, key is the front matter key that is at fault.
func CompileTrigger(t Trigger) (compiled *CompiledTrigger, key string, err error) {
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

// CompileWaitFilter checks the arguments of wait_for_event, and compiles its filter, which has the same
// variables as a trigger's. The result is nil if filter is empty.
func CompileWaitFilter(subject, filter string) (*expr.Expr, error) {
	if err := bus.CheckPattern(subject); err != nil {
		return nil, err
	}
	if filter == "" {
		return nil, nil
	}
	return expr.CompileCondition(filter, eventVariables()...)
}

func eventVariables() []string { return []string{"data", "subject", "headers", "event"} }

func hasState(t Trigger) bool { return len(t.State) > 0 && string(t.State) != "null" }

// checkKeys refuses a key that the trigger's type would ignore, since its author expects it to have an
// effect.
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

func loadZone(name string) (*time.Location, error) {
	zone, err := time.LoadLocation(name)
	if err != nil || name == "Local" { // Local could differ between processes.
		return nil, fmt.Errorf("%q is not a time zone, such as Europe/Paris", name)
	}
	return zone, nil
}

// toSeven matches a day of the week that uses 7 for Sunday, which cron allows and the parser does not.
var toSeven = regexp.MustCompile(`^(?:([0-7])-)?7(?:/([1-9]))?$`)

func sundayAsZero(weekdays string) string {
	var days []string
	for part := range strings.SplitSeq(weekdays, ",") {
		m := toSeven.FindStringSubmatch(part)
		if m == nil {
			days = append(days, part)
			continue
		}
		first, _ := strconv.Atoi(cmp.Or(m[1], "7"))
		step, _ := strconv.Atoi(cmp.Or(m[2], "1"))
		for day := first; day <= 7; day += step {
			days = append(days, strconv.Itoa(day%7))
		}
	}
	return strings.Join(days, ",")
}

func parseCron(line string, zone *time.Location) (cron.Schedule, error) {
	fields := strings.Fields(line)
	switch {
	case strings.HasPrefix(line, "@"):
	case len(fields) != 5 || strings.Contains(line, "="):
		return nil, fmt.Errorf(`cron needs five fields (minute, hour, day, month, weekday), such as "0 9 * * 1-5", and not %q`, line)
	default:
		fields[4] = sundayAsZero(fields[4])
	}
	schedule, err := cron.ParseStandard(strings.Join(fields, " "))
	if err != nil {
		return nil, fmt.Errorf("%q is not valid cron: %w", line, err)
	}
	if spec, ok := schedule.(*cron.SpecSchedule); ok {
		const everyHour = 1<<24 - 1
		spec.Location = zone
		if spec.Hour&everyHour != everyHour {
			spec.Location, schedule = time.UTC, wallClock{spec, zone}
		}
	}
	if schedule.Next(time.Now()).IsZero() {
		return nil, fmt.Errorf("%q names a day that never comes", line)
	}
	return schedule, nil
}

// wallClock evaluates a schedule in UTC, and reads the result as a time on a zone's clocks. A time of day
// then fires exactly once on the days when daylight saving changes, where the library fires it twice or
// never.
type wallClock struct {
	utc  cron.Schedule
	zone *time.Location
}

func (w wallClock) Next(after time.Time) time.Time {
	for clock := w.utc.Next(sameClock(after.In(w.zone), time.UTC)); !clock.IsZero(); clock = w.utc.Next(clock) {
		next := sameClock(clock, w.zone)
		// A time that the clocks skip may be placed before the gap. It belongs after.
		next = next.Add(max(0, clock.Sub(sameClock(next, time.UTC))))
		if next.After(after) {
			return next
		}
	}
	return time.Time{}
}

func sameClock(t time.Time, zone *time.Location) time.Time {
	return time.Date(t.Year(), t.Month(), t.Day(), t.Hour(), t.Minute(), t.Second(), 0, zone)
}
