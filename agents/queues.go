package agents

import (
	"context"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

// consume joins a queue, and handles its messages until ctx ends.
func (w *Worker) consume(ctx context.Context, queue bus.Queue, handle bus.Handler) error {
	consumer, err := w.bus.Consumer(ctx, queue, w.log, handle)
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
	wanted, err := w.wantedTools()
	if err != nil {
		return err
	}
	for name, leave := range w.toolQueues {
		if !slices.Contains(wanted, name) {
			leave()
			delete(w.toolQueues, name)
		}
	}
	for _, name := range wanted {
		if w.toolQueues[name] != nil {
			continue
		}
		ctx, leave := context.WithCancel(w.taking)
		if err := w.consume(ctx, bus.ToolCalls(name), w.onToolCall); err != nil {
			leave()
			return err
		}
		w.toolQueues[name] = leave
	}
	return w.advertise(w.taking, false)
}

// wantedTools returns the tools that this process runs, and those whose calls
// would wait for ever because no process has them any more.
func (w *Worker) wantedTools() ([]string, error) {
	var wanted []string
	if w.config.Tools {
		for _, tool := range w.config.Catalog.tools.All() {
			wanted = append(wanted, tool.Spec().Name)
		}
	}
	if !w.config.Agents {
		return wanted, nil
	}
	awaited, err := w.bus.AwaitedTools(w.taking)
	if err != nil {
		return nil, err
	}
	for _, name := range awaited {
		if _, known := w.config.Catalog.tools.Get(name); known {
			continue // Even without the role, a process with this config will come for it.
		}
		served, err := w.servedElsewhere(name)
		if err != nil {
			return nil, err
		}
		if !served {
			wanted = append(wanted, name)
		}
	}
	return wanted, nil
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
