package agents

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// consume joins a queue, and handles its messages until ctx ends.
func (w *Worker) consume(ctx context.Context, queue bus.Queue, handle bus.Handler) error {
	consumer, err := w.bus.Queues.Consumer(ctx, queue, w.log, handle)
	if err == nil {
		w.running.Go(func() { consumer.Run(ctx) })
	}
	return err
}

// Refresh brings the worker's queues and its advertisement in step with its
// catalog now. It also does that by itself, shortly after any change.
func (w *Worker) Refresh() error {
	w.refreshing.Lock()
	defer w.refreshing.Unlock()
	if err := w.taking.Err(); err != nil {
		return err
	}
	// Queues first, since an advertisement promises that they exist. One that
	// cannot be joined must not make the whole worker look dead.
	return errors.Join(w.joinQueues(), w.advertise(w.taking, false))
}

func (w *Worker) joinQueues() error {
	wanted, err := w.wantedQueues()
	if err != nil {
		return err
	}
	for name, leave := range w.queues {
		if _, ok := wanted[name]; !ok {
			leave()
			delete(w.queues, name)
		}
	}
	for name, q := range wanted {
		if w.queues[name] != nil {
			continue
		}
		ctx, leave := context.WithCancel(w.taking)
		if err := w.consume(ctx, q.queue, q.handle); err != nil {
			leave()
			return err
		}
		w.queues[name] = leave
	}
	return nil
}

// queueSet is queues and their handlers, by the queue's name.
type queueSet map[string]handledQueue

type handledQueue struct {
	queue  bus.Queue
	handle bus.Handler
}

func (set queueSet) add(queue bus.Queue, handle bus.Handler) {
	set[queue.String()] = handledQueue{queue, handle}
}

func (w *Worker) wantedQueues() (queueSet, error) {
	set := queueSet{}
	if w.config.Tools {
		for _, tool := range w.config.Catalog.tools.All() {
			set.add(bus.ToolCalls(tool.Spec().Name), w.orGiveUp(w.onToolCall))
		}
	}
	if !w.config.Agents {
		return set, nil
	}
	ads, err := w.peers(false)
	if err != nil {
		return nil, err
	}
	for _, name := range w.config.Catalog.Names() {
		set.add(bus.Prompts(name), w.withinBacklog(w.onPrompt))
		set.add(bus.Tickets(name, w.maxRunning(name, ads)), w.onTicket)
	}
	if !w.link.settled() {
		return set, nil
	}
	return set, w.addOrphans(set)
}

// addOrphans adds the queues of tools and agents that no process has any more.
// Their messages would wait for ever; this way they end in an error that says why.
func (w *Worker) addOrphans(set queueSet) error {
	tools, agents, err := w.bus.Queues.Pending(w.taking)
	if err != nil {
		return err
	}
	for _, name := range tools {
		if _, known := w.config.Catalog.tools.Get(name); known {
			continue // Even without the role, a process with this config will come for it.
		}
		if !w.mayBeServed(name, "") {
			set.add(bus.ToolCalls(name), w.orGiveUp(w.onToolCall))
		}
	}
	for _, name := range agents {
		if _, known := w.config.Catalog.agent(name); !known && w.advertisedElsewhere(name) == nil {
			set.add(bus.Prompts(name), w.onPrompt)
			set.add(bus.Tickets(name, 0).JoinOnly(), w.onTicket)
		}
	}
	return nil
}

func (w *Worker) keepRefreshing(changed <-chan struct{}) {
	for {
		select {
		case <-w.taking.Done():
			return
		case <-changed:
		case <-time.After(kv.AdvertiseEvery):
		}
		changed = w.config.Catalog.tools.Changed()
		if err := w.Refresh(); err != nil && w.taking.Err() == nil {
			w.log.Warn("cannot advertise this worker", "error", err)
		}
	}
}
