package agents

import (
	"context"
	"errors"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

// serveRequests subscribes to the requests that every worker answers.
func (w *Worker) serveRequests() ([]*nats.Subscription, error) {
	w.bus.Requests.Reserve(w.isReserved)
	asks, askErr := w.bus.Inbox.ServeAsks(w.life, func(err error) { w.log.Error("an ask was not stored", "error", err) })
	control, controlErr := w.bus.Runs.ServeControl(w.onControl)
	guides, guideErr := w.bus.Requests.Serve(bus.InstructionsSubject(w.config.Host), "", w.onGuide)
	return slices.Concat(asks, control, []*nats.Subscription{guides}), errors.Join(askErr, controlErr, guideErr)
}

// isReserved reports whether a subject is a tool's or a trigger's, in this process or any other.
func (w *Worker) isReserved(ctx context.Context, subject string) (bool, error) {
	covers := func(pattern string) bool { return naming.Within(subject, pattern) }
	if w.config.Skills != nil {
		w.config.Skills.Refresh() // A trigger takes events from when its skill was saved.
	}
	if slices.ContainsFunc(w.reservedHere(), covers) {
		return true, nil
	}
	ads, err := w.peers(false)
	if err != nil {
		return false, err
	}
	if slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return slices.ContainsFunc(ad.Reserved, covers) }) {
		return true, nil
	}

	// A stream keeps a trigger's events while no process that has the trigger is up.
	captured, err := w.bus.Streams.Captures(ctx, subject)
	if !captured {
		return false, err
	}
	stored, err := w.store.Triggers(ctx)
	if errors.Is(err, bus.ErrNoStreams) {
		return false, nil // No process has ever had the triggers role.
	}
	return slices.ContainsFunc(stored, func(t kv.Trigger) bool { return covers(t.Subject) }), err
}

// reservedHere returns the subjects that this process's tools call, that its agents
// may wait on, and that its triggers watch or reply on, whichever roles it has.
func (w *Worker) reservedHere() []string {
	var patterns []string
	for _, tool := range w.config.Catalog.tools.All() {
		patterns = append(patterns, tool.Spec().Subject)
	}
	for _, name := range w.config.Catalog.Names() {
		agent, _ := w.config.Catalog.agent(name)
		patterns = append(patterns, agent.WaitOn...)
	}
	if w.config.Skills != nil {
		for _, skill := range w.config.Skills.Snapshot().Find(skills.Query{}) {
			patterns = append(patterns, skill.Trigger.Event, skill.Trigger.Reply)
		}
	}
	patterns = slices.DeleteFunc(patterns, func(pattern string) bool { return pattern == "" })
	slices.Sort(patterns)
	return slices.Compact(patterns)
}
