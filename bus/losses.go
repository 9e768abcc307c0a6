package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

// PromptStream names the inbox in a report.
const PromptStream = promptStream

// ReportCuts sets aside a report for each stream in which the server found messages damaged or cut off.
func (st Store) ReportCuts(ctx context.Context) error {
	// nats.go leaves this out of a stream's state.
	type info struct {
		State struct {
			Lost struct{ Msgs []uint64 }
		}
	}
	names, err := st.Streams(ctx)
	for _, name := range names {
		found, failed := exchange[info](ctx, st.bus, jetstream.DefaultAPIPrefix+"STREAM.INFO."+name, nil, requestTimeout)
		if lost := found.State.Lost.Msgs; len(lost) > 0 && name != chunkStream && name != "KV_KEEL_LEASES" {
			st.SetAside(ctx, name, Msg{Seq: slices.Min(lost)}, fmt.Errorf("the server found its files damaged, and has lost %d of its messages", len(lost)))
		}
		err = errors.Join(err, failed)
	}
	return err
}

// ReportDamage sets aside a report of what a run has lost.
func (r Runs) ReportDamage(ctx context.Context, ref events.Ref, what error) {
	r.bus.Store.SetAside(ctx, runStream, Msg{Subject: runFilter(ref.Run), Time: time.Now()}, what)
}

// LastStart returns the newest run.started, or [ErrNotFound].
func (r Runs) LastStart(ctx context.Context) (Record, error) {
	for start, err := range r.Starts(ctx, "", "") {
		return start, err
	}
	return Record{}, ErrNotFound
}

// Scheduled reports whether a timer is set, or is due and not yet seen to.
func (qs Queues) Scheduled(ctx context.Context, t Timer) (bool, error) {
	return qs.bus.has(ctx, timerStream, fmt.Sprintf("keel.timer.*.%s.%d", t.Run, t.Number))
}

// InLine reports whether a run has a ticket.
func (qs Queues) InLine(ctx context.Context, ref events.Ref) (bool, error) {
	return qs.bus.has(ctx, ticketStream, ticketPrefix+Escape(ref.Agent)+"."+Escape(ref.Session)+"."+ref.Run)
}

func (b *Bus) has(ctx context.Context, stream, filter string) (bool, error) {
	_, err := b.Last(ctx, stream, filter)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}
