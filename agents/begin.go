package agents

import (
	"cmp"
	"encoding/json"
	"errors"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// refusedInput is how much of a refused prompt's text is kept, to know it by.
const refusedInput = 1024

// begin starts the run of a prompt whose turn has come, or returns [bus.ErrConflict] if it has started.
func (w *Worker) begin(q bus.Queued, after kv.Tip, ticket uint64) error {
	return w.startAs(q, func(started *events.RunStarted) error {
		started.Ticket, started.Turns = ticket, after.Turns
		return w.follow(q.Ref, started, after.Last)
	})
}

// startAs appends a prompt's run.started, as settle leaves it.
func (w *Worker) startAs(q bus.Queued, settle func(*events.RunStarted) error) error {
	started, err := w.startOf(q)
	if err == nil {
		err = settle(&started)
	}
	if err != nil {
		return err
	}
	link := linkOf(started.Trigger)
	first := events.Event{Ref: q.Ref, TraceParent: q.Prompt.TraceParent, TriggerDepth: link.Depth, TriggerChain: link.ID, Data: started}
	return w.run(q.Ref.Run).start(w.life, first)
}

// startOf is what a prompt, the order behind it and the hooks make of a run's first event.
func (w *Worker) startOf(q bus.Queued) (events.RunStarted, error) {
	q, err := w.bus.Inbox.Authenticate(w.life, q)
	if err != nil {
		return events.RunStarted{}, err
	}
	p := q.Prompt
	started := events.RunStarted{PromptID: p.ID, PromptSeq: q.Seq, PromptTime: q.Accepted, Reply: q.Reply, Refused: q.Refused}
	if isOrdered(p) {
		switch order, err := w.store.PendingStart(w.life, q.Ref); {
		case err == nil:
			p.Text, p.Model, p.PromptOptions = order.Input, order.PromptModel, order.PromptOptions
			started.Origin, started.Lineage, started.After, started.Replaces = order.Origin, order.Lineage, order.After, order.Replaces
		case !errors.Is(err, bus.ErrNotFound):
			return started, err
		}
	}
	started.Trigger = p.Trigger
	refused, err := w.joinChain(q.Ref.Run, started)
	if err != nil {
		return started, err
	}
	started.Refused = cmp.Or(refused, started.Refused)
	if started.Refused == "" {
		if err := w.before(q.Ref, &p, started.Origin != nil); w.taking.Err() != nil {
			return started, bus.ErrElsewhere
		} else if err != nil {
			started.Refused = "the prompt was refused: " + text.Cut(err.Error(), 4000)
		}
	}
	if started.Refused != "" {
		started.Input = text.Prefix(p.Text, refusedInput)
		return started, nil
	}
	p.Trigger = started.Trigger
	started.Input, started.PromptOptions, started.PromptModel = p.Text, p.PromptOptions, p.Model
	started.Model = w.firstModel(q.Ref.Agent, chosenModel(started))
	return started, nil
}

// before passes a prompt through the hooks, and holds what they make of it to the rules for any other.
// One that is taken up again has been through them, so they get a copy, which they can only refuse.
func (w *Worker) before(ref events.Ref, p *events.Prompt, again bool) (err error) {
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
	defer w.survive("hook", &err)
	for _, hook := range w.config.Hooks {
		if hook.Before == nil {
			continue
		}
		if err := hook.Before(w.taking, ref, p); err != nil {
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
