package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/bus/internal/inproc"
	"github.com/keel-agents/keel/events"
)

// EraseSubject tells the runtime that an erasure of a user or a tenant has been recorded.
const EraseSubject = "keel.erase"

// Holdings is what the streams and the archive hold of some owners.
type Holdings struct {
	// Sessions has each of their sessions, with the runs in it. Those of sub-agents are among them.
	Sessions map[events.Ref][]string
	// Runs counts their runs, queued ones too, and Events the messages of [EventStream] that started some, or wait in a batch.
	Runs, Events int

	bus  *Bus
	owns func(events.Owner) bool
	seen map[string]bool
	// causes is those events, and messages all else but their prompts.
	causes   map[uint64]bool
	messages []heldMsg
	// batched is their events in [BatchStream].
	batched []uint64
}

// backtestStream has each run's results and answers under its agent, session and id. See package kv.
const backtestStream = "KV_KEEL_BACKTESTS"

type heldMsg struct {
	stream, subject string
	seq             uint64
}

// Holdings finds what is stored of the owners that a function accepts. It reads all of the log
// and the archive, and trusts neither an index nor the directory.
func (b *Bus) Holdings(ctx context.Context, owns func(events.Owner) bool) (*Holdings, error) {
	h := &Holdings{Sessions: map[events.Ref][]string{}, bus: b, owns: owns, seen: map[string]bool{}, causes: map[uint64]bool{}}
	// In the order in which things move, so that none is missed on its way.
	if err := h.searchBatches(ctx); err != nil {
		return nil, err
	}
	for q, err := range b.Inbox.Scan(ctx) {
		if err == nil && h.add(q.Ref) {
			err = h.addCause(ctx, q.Prompt.Trigger)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, stream := range []string{LongRunStream, ticketStream, RunStream, sessionStream, ChunkStream, taskStream, damageStream, backtestStream} {
		if err := h.searchStream(ctx, stream); err != nil && !errors.Is(err, ErrNoStreams) {
			return nil, err
		}
	}
	if err := h.searchArchive(ctx); err != nil {
		return nil, err
	}
	h.Runs, h.Events = len(h.seen), len(h.causes)
	return h, nil
}

func (h *Holdings) searchStream(ctx context.Context, stream string) error {
	for msg, err := range h.bus.Streams.Scan(ctx, stream, ">", 0) {
		if err != nil {
			return err
		}
		if !h.add(refOfStored(stream, msg)) {
			continue
		}
		h.messages = append(h.messages, heldMsg{stream, msg.Subject, msg.Seq})
		if err := h.addCauseOf(ctx, msg); err != nil {
			return err
		}
	}
	return nil
}

// searchArchive also reads the records that a sealer has stored and has yet to list.
func (h *Holdings) searchArchive(ctx context.Context) error {
	a := h.bus.Archive
	volumes, err := a.Volumes(ctx)
	if err != nil || len(volumes) == 0 {
		return err
	}
	newest, _ := VolumeNumber(volumes[len(volumes)-1])
	for rec, err := range a.scan(ctx, ">", 0, positionOf(newest+1, 0)) {
		if err != nil {
			return err
		}
		first := Msg{Subject: sessionPrefix + strings.TrimPrefix(rec.Owner, "session.")} // A session's record may have no message.
		if len(rec.Msgs) > 0 {
			first = rec.Msgs[0].unsealed()
		}
		if !h.add(refOfStored(rec.Stream, first)) {
			continue
		}
		h.messages = append(h.messages, heldMsg{stream: volumeName(rec.at.volume()), seq: rec.at.seq()})
		if err := h.addCauseOf(ctx, first); err != nil {
			return err
		}
	}
	return nil
}

// refOfStored returns the run or the session that a stream's message belongs to, or the zero value.
func refOfStored(stream string, msg Msg) events.Ref {
	tokens := append(strings.Split(msg.Subject, "."), "", "", "", "") // A foreign subject may be short.
	switch stream {
	case RunStream, ChunkStream:
		return RefOfTokens(tokens[3], tokens[4], tokens[2])
	case sessionStream, taskStream:
		return RefOfTokens(tokens[2], tokens[3], "")
	case backtestStream:
		return RefOfTokens(tokens[2], tokens[3], tokens[4])
	case ticketStream:
		return ReadTicket(msg)
	case LongRunStream:
		return readLongRun(msg).Ref
	case PromptStream:
		return ReadPrompt(msg).Ref
	case damageStream:
		var report DamageReport
		_ = json.Unmarshal(msg.Data, &report) // Another program's message names no stream.
		return refOfReport(report)
	}
	return events.Ref{}
}

func refOfReport(report DamageReport) events.Ref {
	if report.Stream == damageStream {
		return events.Ref{}
	}
	return refOfStored(report.Stream, Msg{Subject: report.Subject, Data: report.Body})
}

// add notes a run or a session, and reports whether it is one of the owners'.
func (h *Holdings) add(ref events.Ref) bool {
	if ref.Owner == (events.Owner{}) || !h.owns(ref.Owner) {
		return false
	}
	session := events.Ref{Agent: ref.Agent, Session: ref.Session, Owner: ref.Owner}
	runs := h.Sessions[session]
	if ref.Run != "" && !h.seen[ref.Run] {
		h.seen[ref.Run], runs = true, append(runs, ref.Run)
	}
	h.Sessions[session] = runs
	return true
}

// addCauseOf notes the event that started a run, if msg is its run.started.
func (h *Holdings) addCauseOf(ctx context.Context, msg Msg) error {
	if !isType(msg.Subject, events.TypeRunStarted) {
		return nil
	}
	rec, err := h.bus.Runs.Decode(ctx, msg)
	if err != nil && !errors.Is(err, ErrUnreadable) {
		return err
	}
	started, _ := rec.Event.Data.(events.RunStarted)
	return h.addCause(ctx, started.Trigger)
}

// addCause finds an event by its subject and the nanosecond at which it was stored.
func (h *Holdings) addCause(ctx context.Context, cause *events.Cause) error {
	if cause == nil || cause.Subject == "" {
		return nil
	}
	if cause.Batch != nil {
		return h.addBatch(ctx, cause.Batch)
	}
	event, err := h.bus.Streams.NextSince(ctx, EventStream, ">", cause.Time)
	for err == nil && event.Time.Equal(cause.Time) { // A coarse clock gives several the same time.
		if event.Subject == cause.Subject {
			h.causes[event.Seq] = true
		}
		event, err = h.bus.Streams.Next(ctx, EventStream, ">", event.Seq+1)
	}
	if errors.Is(err, ErrNoStreams) {
		return nil
	}
	return ignoreNotFound(err)
}

// RemoveEvents deletes the events that started the runs, and those that wait in batches. Call it before
// the runs are erased, since only they name the events.
func (h *Holdings) RemoveEvents(ctx context.Context) error {
	for seq := range h.causes {
		if err := h.bus.Streams.delete(ctx, EventStream, seq); err != nil {
			return fmt.Errorf("erase an event: %w", err)
		}
	}
	for _, seq := range h.batched { // Second, since only these name their originals.
		if err := h.bus.Streams.delete(ctx, BatchStream, seq); err != nil {
			return fmt.Errorf("erase an event in a batch: %w", err)
		}
	}
	return nil
}

// RemoveRest deletes each message and record that was found, one by one. It is for what is left
// once the sessions have been deleted, such as damage reports and what a kill has orphaned.
func (h *Holdings) RemoveRest(ctx context.Context) error {
	for _, msg := range h.messages {
		var err error
		if msg.stream == sessionStream || msg.stream == backtestStream { // A bucket allows no delete.
			err = h.bus.Streams.Purge(ctx, msg.stream, msg.subject, msg.seq+1)
		} else {
			err = h.bus.Streams.delete(ctx, msg.stream, msg.seq)
		}
		if err != nil && !errors.Is(err, ErrNoStreams) {
			return fmt.Errorf("erase a message of %s: %w", msg.stream, err)
		}
	}
	return nil
}

// EmbeddedElsewhere reports whether the server is embedded in another process, which alone can reach its files.
func (s *Streams) EmbeddedElsewhere() bool {
	return s.embedded == nil && s.nc.ConnectedServerName() == inproc.ServerName
}
