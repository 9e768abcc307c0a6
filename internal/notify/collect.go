package notify

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

// checkpointEvery is how long a pass reads before it saves its position, which bounds what a kill repeats.
const checkpointEvery = 5 * time.Second

// collectLoop stores a delivery for each new event that the endpoint gets, until ctx ends or the store fails.
func (w *worker) collectLoop(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := w.collect(ctx); err != nil {
			return err
		}
		_ = bus.Pause(ctx, pollEvery) // The loop's condition sees that ctx has ended.
	}
	return nil
}

// collect makes one pass over the log, from the endpoint's position.
func (w *worker) collect(ctx context.Context) error {
	record, err := w.store.Endpoint(ctx, w.name)
	if err != nil {
		return err
	}
	log, err := w.opts.Bus.Streams.Info(ctx, bus.RunStream)
	if err != nil {
		return err
	}
	before := record
	record.Removed = time.Time{}
	if log.State.LastSeq != record.Seq || log.State.LastTime.After(record.Time) {
		if err := w.readLog(ctx, &record, log.State.LastSeq); err != nil {
			return err
		}
	}
	if record == before {
		return nil
	}
	return ignoreConflict(w.store.SaveEndpoint(ctx, record)) // The next pass reads what another process wrote.
}

// readLog moves a position towards the sequence end, and stores the deliveries of what it passes.
func (w *worker) readLog(ctx context.Context, at *kv.Endpoint, end uint64) error {
	if err := w.store.Realign(ctx, at, end); err != nil {
		return err
	}
	began := time.Now()
	for msg, err := range w.opts.Bus.Runs.History(ctx, bus.Msg{Seq: at.Seq, Time: at.Time}) {
		if err != nil {
			return err
		}
		if err := w.consider(ctx, msg, at.Restored); err != nil {
			return err
		}
		if msg.Seq > at.Seq {
			at.Seq, at.Time = msg.Seq, msg.Time
		}
		if !msg.Sealed && time.Since(began) > checkpointEvery { // The archive is not in order of sequence.
			return nil
		}
	}
	at.Seq = max(at.Seq, end) // The log's last messages may have been erased.
	return nil
}

// consider stores the delivery of a logged message, if the endpoint gets it. One that is no later
// than the time restored is stored as failed, so that it goes only if a person says so.
func (w *worker) consider(ctx context.Context, msg bus.Msg, restored time.Time) error {
	wanted, err := w.wants(ctx, msg)
	if !wanted || err != nil {
		return err
	}
	run, kind := bus.Logged(msg)
	// The time tells it from the same event of a run that was erased, or lost with a power cut, and ran again.
	id := "msg_" + naming.Digest(w.name, run, strconv.FormatUint(msg.Seq, 10), strconv.FormatInt(msg.Time.UnixNano(), 10))
	delivery := kv.Outgoing{ID: id, Endpoint: w.name, Run: run, Type: kind, Seq: msg.Seq, Time: msg.Time}
	delivery.Schedule(time.Now())
	if !msg.Time.After(restored) {
		delivery.Fail(kv.RestoredError)
	}
	if err := w.store.SaveOutgoing(ctx, delivery); err != nil {
		return ignoreConflict(err) // A pass that was cut short has stored it.
	}
	select {
	case w.collected <- struct{}{}:
	default:
	}
	return nil
}

// wants reports whether the endpoint gets a logged message, by its own config or by a trigger's.
func (w *worker) wants(ctx context.Context, msg bus.Msg) (bool, error) {
	endpoint, runs := w.endpoint.Load(), w.opts.Bus.Runs
	if _, kind := bus.Logged(msg); !endpoint.takes(kind) && kind != events.TypeRunEnded {
		return false, nil
	}
	if !msg.Sealed {
		if void, err := runs.IsVoid(ctx, msg); void || err != nil {
			return false, err
		}
	}
	rec, err := runs.Decode(ctx, msg)
	if errors.Is(err, bus.ErrUnreadable) {
		return false, nil // The run's own readers report it.
	}
	if err != nil {
		return false, err
	}
	matched, err := endpoint.matches(rec.Event)
	if err != nil && w.warnedOf != endpoint {
		w.warnedOf = endpoint
		w.log.Warn("an endpoint's filter cannot evaluate some events, which are not posted; test an optional field with has()",
			"run", rec.Event.Run, "type", rec.Event.Type(), "error", err)
	}
	if matched {
		return true, nil
	}
	return w.endsTriggeredRun(ctx, rec.Event)
}

// endsTriggeredRun reports whether an event is the end of a run whose trigger names the endpoint.
func (w *worker) endsTriggeredRun(ctx context.Context, e events.Event) (bool, error) {
	if e.Type() != events.TypeRunEnded || e.TriggerDepth == 0 || e.ParentRun != "" {
		return false, nil
	}
	for first, err := range w.opts.Bus.Runs.Log(ctx, e.Run, bus.Record{}) {
		started, _ := first.Event.Data.(events.RunStarted)
		return started.Trigger != nil && started.Trigger.Notify == w.name, err
	}
	return false, nil // The run has been erased.
}
