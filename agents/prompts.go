package agents

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// startOrRefuse starts the run of a prompt whose turn has come. If its run.started can never be
// stored, the prompt is refused, since it would otherwise block its session.
func (w *Worker) startOrRefuse(q bus.Queued, after kv.Tip, ticket uint64) error {
	err := w.startRun(q, after, ticket)
	if !bus.Permanent(err) {
		return err
	}
	q.Refused = "the prompt cannot run, since " + reasonOf(err)
	return asTransient(w.startRun(q, after, ticket))
}

// startRun appends run.started after the session's last turn, or returns [bus.ErrConflict] if the run has one.
func (w *Worker) startRun(q bus.Queued, after kv.Tip, ticket uint64) error {
	return w.startAs(q, func(started *events.RunStarted) error {
		started.Ticket, started.Turns = ticket, after.Turns
		return w.attachToSession(q.Ref, started, after.Last)
	})
}

// startAs appends a prompt's run.started, as edit leaves it.
func (w *Worker) startAs(q bus.Queued, edit func(*events.RunStarted) error) error {
	started, err := w.newRunStarted(q)
	if err == nil {
		err = edit(&started)
	}
	if started.Busy || started.Cancelled != nil {
		started.History = nil // It has not been compared with the session, so a retry would repeat its turns.
	}
	if err == nil {
		err = w.applyQuotas(q.Ref, &started)
	}
	if err != nil {
		return err
	}
	return w.run(q.Ref.Run).start(w.lifetime, firstEvent(q, started))
}

func firstEvent(q bus.Queued, started events.RunStarted) events.Event {
	link := linkOf(started.Trigger)
	return events.Event{Ref: q.Ref, TraceParent: q.Prompt.TraceParent, TriggerDepth: link.Depth, TriggerChain: link.ID, Data: started}
}

// applyQuotas counts a run that is about to start, or marks it as refused. One that will take no step is not counted.
func (w *Worker) applyQuotas(ref events.Ref, started *events.RunStarted) (err error) {
	if started.Refused != "" || started.Cancelled != nil {
		return w.config.Quotas.Release(w.lifetime, ref, started.PromptSeq)
	}
	started.Quota, err = w.config.Quotas.Start(w.lifetime, ref, started.PromptSeq)
	if started.Quota != nil {
		started.Refused = started.Quota.Error()
	}
	return err
}

// startCancelled starts a queued run out of turn, marked so that it takes no step. Its session
// skips it when it gets there.
func (w *Worker) startCancelled(r *run, agent string, request events.CancelRequested) error {
	q, err := w.bus.Inbox.Find(w.lifetime, agent, r.id)
	if err == nil {
		err = w.startAs(q, func(started *events.RunStarted) error {
			started.Cancelled = &request
			return nil
		})
	}
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrConflict) {
		return nil // It may have started meanwhile.
	}
	return err
}

// refusedInput is how much of a refused prompt's text is kept, to know it by.
const refusedInput = 1024

// newRunStarted makes a run's first event from its prompt, the stored plan if it is a fork or a
// retry, and the hooks. A prompt that may not run still gets one, with Refused set.
func (w *Worker) newRunStarted(q bus.Queued) (events.RunStarted, error) {
	q, err := w.bus.Inbox.Authenticate(w.lifetime, q)
	if err != nil {
		return events.RunStarted{}, err
	}
	p := q.Prompt
	started := events.RunStarted{PromptID: p.ID, PromptSeq: q.Seq, PromptTime: q.Accepted, Reply: q.Reply, Refused: q.Refused}
	if loop.IsForkOrRetry(p) {
		plan, err := w.store.PendingStart(w.lifetime, q.Ref)
		switch {
		case err == nil:
			p.Text, p.Model, p.PromptOptions = plan.Input, plan.PromptModel, plan.PromptOptions
			started.Origin, started.Lineage, started.After, started.Replaces = plan.Origin, plan.Lineage, plan.After, plan.Replaces
		case !errors.Is(err, bus.ErrNotFound):
			return started, err
		}
	}
	started.Trigger, started.Caller = p.Trigger, p.Caller
	if events.CheckLabels(p.Labels) == nil {
		started.Labels = maps.Clone(p.Labels) // A prompt that is refused can be found by them too.
	}
	refused, err := w.joinChain(q.Ref.Run, started)
	if err != nil {
		return started, err
	}
	started.Refused = cmp.Or(refused, started.Refused)
	sent := p.Text
	if started.Refused == "" {
		err := w.runBeforeHooks(q.Ref, &p, started.Origin != nil)
		if w.accepting.Err() != nil {
			return started, bus.ErrElsewhere
		}
		if err != nil {
			started.Refused = "the prompt was refused: " + text.Cut(err.Error(), 4000)
		}
	}
	if started.Refused != "" {
		started.Input = text.Prefix(p.Text, refusedInput)
		return started, nil
	}
	p.Trigger, p.Caller = started.Trigger, started.Caller // No hook changes where a run came from.
	started.Input, started.PromptOptions, started.PromptModel = p.Text, p.PromptOptions, p.Model
	if p.Text != sent {
		started.Sent = promptDigests(nil, sent)
	}
	started.Model = w.firstModel(q.Ref.Agent, chosenModel(started))
	err = w.checkInstructions(q.Ref, &started)
	return started, err
}

// runBeforeHooks passes a prompt through the hooks, and checks what they make of it as it would
// any prompt. A fork's or a retry's has been through them, so with again they get only a copy to refuse.
func (w *Worker) runBeforeHooks(ref events.Ref, p *events.Prompt, again bool) (err error) {
	if len(w.config.Hooks) == 0 {
		return nil
	}
	if again {
		body, _ := json.Marshal(p) // It was stored as JSON.
		p = &events.Prompt{}
		if err := json.Unmarshal(body, p); err != nil {
			return err
		}
	}
	defer w.recoverPanic("hook", &err)
	for _, hook := range w.config.Hooks {
		if hook.Before == nil {
			continue
		}
		if err := hook.Before(w.accepting, ref, p); err != nil {
			return err
		}
	}
	body, err := json.Marshal(p)
	if err == nil {
		_, err = events.ParsePrompt(body)
	}
	return err
}

// firstModel returns "" if there is none to be had. The loop then ends the run with the reason.
func (w *Worker) firstModel(agent, chosen string) string {
	a, _ := w.config.Catalog.agent(agent)
	models, err := w.config.Catalog.modelsOf(a, chosen)
	if err != nil {
		return ""
	}
	return models[0].Name()
}

// attachToSession says which turn a run that is about to start follows, given the session's last.
// A retry also takes the place of the turn that failed.
func (w *Worker) attachToSession(ref events.Ref, started *events.RunStarted, last string) error {
	origin := started.Origin
	switch {
	case origin == nil && started.Follows != "":
		return w.followRun(ref, started, last)
	case origin == nil && started.History != nil:
		return w.followHistory(ref, started, last)
	case origin == nil, origin.Kind == events.OriginFork:
		started.After = last
	case origin.Turn != "" && origin.Turn == last:
		failed, err := w.store.Turn(w.lifetime, ref, last)
		started.After, started.Replaces = failed.After, failed.Replaces // As if it had never failed.
		return err
	case started.After != last:
		// The session has gone on, so the failed turn moves to its end, unless a restore has taken it out.
		turns, err := w.store.Turns(w.lifetime, ref, last)
		started.After, started.Replaces, origin.Compacted = last, "", nil
		if slices.ContainsFunc(turns, func(t kv.Turn) bool { return t.ID == origin.Turn }) {
			started.Replaces = origin.Turn
		}
		return err
	}
	return nil
}

// inChain returns a context for a run's tools and hooks. The events and prompts that they send
// with it stay in the run's chain of triggers, so that a cycle through them is bounded too.
func inChain(ctx context.Context, first events.Event) context.Context {
	return chain.With(ctx, chain.NewLink(first.TriggerChain, first.TriggerDepth))
}

// linkOf is a run's position in its chain of triggers. The cause may be nil.
func linkOf(cause *events.Cause) chain.Link {
	if cause == nil {
		return chain.Link{}
	}
	return chain.NewLink(cmp.Or(cause.Chain, cause.EventID), min(max(cause.Depth, 1), events.MaxTriggerDepth+1))
}

// joinChain counts a run against its chain's limits, or says why it may not run.
func (w *Worker) joinChain(run string, started events.RunStarted) (refused string, err error) {
	link := linkOf(started.Trigger)
	switch {
	case link.Depth > events.MaxTriggerDepth:
		return fmt.Sprintf("skills have triggered each other to a depth of %d, which is the limit; narrow a trigger's subject or filter", events.MaxTriggerDepth), nil
	case link.Depth == 0, started.Origin != nil:
		return "", nil // A person asked for it.
	case started.Trigger.Subject != "":
		return "", nil // Its trigger has counted it.
	}
	err = w.store.JoinChain(w.lifetime, link.ID, link.Depth, run, 0)
	if errors.Is(err, kv.ErrChainFull) {
		return err.Error(), nil
	}
	return "", err
}
