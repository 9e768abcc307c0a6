package triggers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/internal/trigger"
	"github.com/keel-agents/keel/skills/triggers/internal/batch"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
)

// A report names this many errors, and this many events for each. It counts all.
const (
	maxFailures     = 50
	maxFailedEvents = 100
)

// Report is what a trigger would have done with past events.
type Report struct {
	Skill string `json:"skill"`
	// Subject and Stream are empty for a schedule, whose events are its ticks.
	Subject string `json:"subject,omitempty"`
	Stream  string `json:"stream,omitempty"`
	// First is when the first of the Events was stored. The stream may no longer hold earlier ones.
	First  time.Time `json:"first,omitzero"`
	Events int       `json:"events"`
	// Filtered, Errors and Repeats count the events that would have been in no run.
	Filtered int `json:"filtered"`
	Errors   int `json:"errors"`
	Repeats  int `json:"repeats"`
	Runs     int `json:"runs"`
	// Pending is how many of the Runs would still be waiting for their batch or the rate.
	Pending int `json:"pending"`
	// Hours has those with an event or a run, in order.
	Hours []Hour `json:"hours"`
	// Failures has the first 50 errors, the most frequent first.
	Failures []Failure `json:"failures"`
}

// Hour counts the events that were stored in one hour, and the runs that would have started in it.
type Hour struct {
	Start  time.Time `json:"start"`
	Events int       `json:"events"`
	Runs   int       `json:"runs"`
}

// Failure is an error of a trigger's expressions, and the first 100 of the events that give it.
type Failure struct {
	Error  string        `json:"error"`
	Count  int           `json:"count"`
	Events []FailedEvent `json:"events"`
}

// FailedEvent names an event. ID is a CloudEvent's, or else its stream and sequence.
type FailedEvent struct {
	ID       string    `json:"id"`
	Subject  string    `json:"subject,omitempty"`
	Sequence uint64    `json:"sequence,omitempty"`
	Time     time.Time `json:"time"`
}

// Backtest puts the events that were stored from since to until through a skill's trigger, with the
// code that a [Runner] uses. A zero since is the oldest event, and a zero until is the present. The
// trigger's start is not applied, and only its own runs count against per_cause.
//
// It only reads, and from another process than the server's it creates no consumer. It fails if the
// skill has no trigger on events or on a schedule, or if no stream holds its subject.
func Backtest(ctx context.Context, b *bus.Bus, skill skills.Skill, since, until time.Time) (Report, error) {
	if kind := skill.Trigger.Type; kind != skills.TriggerEvent && kind != skills.TriggerSchedule {
		return Report{}, fmt.Errorf("the skill %s has no trigger of type event or schedule", skill.ID)
	}
	compiled, key, err := trigger.Compile(trigger.Spec[skills.TriggerType](skill.Trigger))
	if err != nil {
		return Report{}, fmt.Errorf("trigger.%s: %w", key, err)
	}
	compiled.Since = nil
	f := &firer{bus: b, skill: skill.ID, trigger: compiled, rate: rateOf(compiled.PerMinute)}
	s := &simulation{
		firer: f, report: Report{Skill: skill.ID, Subject: skill.Trigger.Event, Failures: []Failure{}}, until: until,
		hours: map[time.Time]Hour{}, ran: map[string]bool{}, chains: map[string]kv.Chain{},
		groups: batch.NewGrouper(f.batchRule()), waiting: map[*batch.Batch][]string{}, seen: map[string]seenUntil{},
	}
	if compiled.Schedule != nil {
		err = s.readTicks(ctx, since)
	} else {
		err = s.readEvents(ctx, since)
	}
	if err != nil {
		return Report{}, err
	}
	return s.finish(), nil
}

// simulation is a trigger whose clock is its events' times, and which counts its runs and starts none.
type simulation struct {
	*firer
	report Report
	until  time.Time
	hours  map[time.Time]Hour

	// lastRun is when the latest run started, and spent is the state of the rate.
	lastRun, spent time.Time
	// ran has the CloudEvents that had a run of their own.
	ran map[string]bool
	// chains has the runs that follow from each cause, by the chain's id.
	chains map[string]kv.Chain

	groups *batch.Grouper
	// waiting has the identities of each batch's events.
	waiting map[*batch.Batch][]string
	seen    map[string]seenUntil
}

type seenUntil struct {
	events batch.Seen
	until  time.Time
}

func (s *simulation) readEvents(ctx context.Context, since time.Time) error {
	src, err := source.Find(ctx, s.bus, s.report.Subject)
	if errors.Is(err, bus.ErrNotFound) {
		return fmt.Errorf("no stream holds %s, so it has no past events; create a stream for it, and try again when that has some", s.report.Subject)
	}
	if err != nil {
		return err
	}
	s.report.Stream, s.until = src.End.Stream, cmp.Or(s.until, src.End.Time)
	for msg, err := range src.Since(ctx, since) {
		if err != nil {
			return fmt.Errorf("read the stream %s: %w", src.End.Stream, err)
		}
		if msg.Seq > src.End.Seq || msg.Time.After(s.until) {
			break
		}
		s.add(readEvent(src.End.Stream, msg))
	}
	return nil
}

func (s *simulation) readTicks(ctx context.Context, since time.Time) error {
	if since.IsZero() {
		return fmt.Errorf("the skill %s runs on a schedule; say since when to count its ticks", s.skill)
	}
	s.until = cmp.Or(s.until, time.Now())
	for at := s.trigger.Schedule.Next(since); !at.IsZero() && !at.After(s.until) && ctx.Err() == nil; at = s.trigger.Schedule.Next(at) {
		tick := tickEvent(s.skill, at, s.trigger.Zone)
		tick.Time = at
		s.add(tick)
	}
	return ctx.Err()
}

// add is what [firer.take] or [batcher.take] does with an event.
func (s *simulation) add(e *event) {
	s.report.Events++
	s.report.First = cmp.Or(s.report.First, e.Time.UTC())
	s.count(e.Time, Hour{Events: 1})
	add := s.addAlone
	if s.trigger.Batch != nil {
		add = s.addToBatch
	}
	wanted, err := add(e)
	switch {
	case err != nil:
		s.fail(e, err)
	case !wanted:
		s.report.Filtered++
	}
}

func (s *simulation) addAlone(e *event) (wanted bool, err error) {
	prompt, wanted, err := s.prompt(e)
	if !wanted {
		return false, err
	}
	key := prompt.Ref(s.trigger.Agent).Run
	if err := s.countInChain(*prompt.Trigger, key); err != nil {
		return false, err
	}
	if s.ran[key] {
		s.report.Repeats++
		return true, nil
	}
	if e.attribute("id") != "" { // No other message can come again.
		s.ran[key] = true
	}
	s.run(e.Time)
	return true, nil
}

func (s *simulation) addToBatch(e *event) (wanted bool, err error) {
	entry, wanted, err := s.entry(e)
	if !wanted {
		return false, err
	}
	id := s.groups.MakeRoom(entry.Event)
	s.runClosed()
	if entry.Size > s.batchRule().MaxBytes {
		return s.addAlone(e)
	}
	if err := s.countInChain(entry.Cause, id); err != nil {
		return false, err
	}
	b := s.groups.Add(entry.Event)
	s.waiting[b] = append(s.waiting[b], entry.Identity)
	s.runClosed()
	return true, nil
}

// countInChain is [firer.joinChain] in memory.
func (s *simulation) countInChain(cause events.Cause, run string) error {
	link := chain.NewLink(cause.Chain, cause.Depth)
	if link.Depth <= 1 { // Such a run is not counted, and most events have a chain of their own.
		return nil
	}
	c := s.chains[link.ID]
	_, err := c.Join(link.Depth, run, s.trigger.PerCause)
	s.chains[link.ID] = c
	return err
}

func (s *simulation) runClosed() {
	for ; len(s.groups.Closed()) > 0; s.groups.Pop() {
		b := s.groups.Closed()[0]
		before := s.seen[b.Group]
		if b.ClosedAt.After(before.until) {
			before.events = nil
		}
		fresh, seen := batch.Unseen(before.events, s.waiting[b], func(identity string) string { return identity })
		delete(s.waiting, b)
		s.report.Repeats += b.Events - len(fresh)
		if len(fresh) > 0 {
			s.seen[b.Group] = seenUntil{seen, b.ClosedAt.Add(batch.KeepSeen)}
			s.run(b.ClosedAt)
		}
	}
}

// run counts a run that is ready at a time, in the hour in which the rate lets it start.
func (s *simulation) run(ready time.Time) {
	if ready.After(s.lastRun) {
		s.lastRun = ready
	}
	spent, delay := s.rate.spend(s.spent, s.lastRun)
	s.spent, s.lastRun = spent, s.lastRun.Add(max(delay, 0))
	s.report.Runs++
	if s.lastRun.After(s.until) {
		s.report.Pending++
	}
	s.count(s.lastRun, Hour{Runs: 1})
}

func (s *simulation) count(at time.Time, more Hour) {
	start := at.UTC().Truncate(time.Hour)
	hour := s.hours[start]
	s.hours[start] = Hour{Start: start, Events: hour.Events + more.Events, Runs: hour.Runs + more.Runs}
}

func (s *simulation) fail(e *event, err error) {
	s.report.Errors++
	why := text.Line(err.Error(), 500)
	i := slices.IndexFunc(s.report.Failures, func(f Failure) bool { return f.Error == why })
	if i < 0 {
		if len(s.report.Failures) == maxFailures {
			return
		}
		i, s.report.Failures = len(s.report.Failures), append(s.report.Failures, Failure{Error: why})
	}
	failure := &s.report.Failures[i]
	failure.Count++
	if len(failure.Events) < maxFailedEvents {
		failure.Events = append(failure.Events, FailedEvent{ID: text.Line(e.id(), 1024), Subject: e.Subject, Sequence: e.Seq, Time: e.Time.UTC()})
	}
}

// finish lets the open batches close, as they would if no more events came.
func (s *simulation) finish() Report {
	for due := s.groups.NextDue(); !due.IsZero(); due = s.groups.NextDue() {
		s.groups.CloseDue(due)
		s.runClosed()
	}
	s.report.Hours = slices.AppendSeq([]Hour{}, maps.Values(s.hours))
	slices.SortFunc(s.report.Hours, func(a, b Hour) int { return a.Start.Compare(b.Start) })
	slices.SortStableFunc(s.report.Failures, func(a, b Failure) int { return cmp.Compare(b.Count, a.Count) })
	return s.report
}
