package bus

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// This file handles a store that is corrupt, has lost messages, or has been written to by
// another program. None of it changes what happens on a healthy store.

const (
	damagePrefix = "keel.aside."
	// maxReportBody is how much of a message a report copies.
	maxReportBody = 16 << 10
)

// ErrLogRestarted means that a run was erased and started again since its log was last read.
var ErrLogRestarted = errors.New("its log has begun again since it was read")

// Damage keeps the reports of what was found corrupt or lost, in the stream KEEL_ASIDE, for a
// week and up to 1,000. A reader skips such a message and leaves it in its stream, so that it
// blocks nothing, and kctl doctor shows the report.
type Damage struct {
	streams *Streams
	// log is nil unless the bus is a worker's.
	log *slog.Logger
}

// DamageReport describes a message that could not be read, or that the store has lost.
type DamageReport struct {
	Stream  string `json:"stream"`
	Seq     uint64 `json:"seq,omitempty"`
	Subject string `json:"subject,omitempty"`
	Reason  string `json:"reason"`
	// Body is the start of the message.
	Body  []byte    `json:"body,omitempty"`
	Found time.Time `json:"found"`
}

func damageConfig(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:        damageStream,
		Description: "Reports of what could not be read, for a week",
		Subjects:    []string{damagePrefix + ">"},
		MaxAge:      7 * 24 * time.Hour,
		MaxMsgs:     1000,
		Replicas:    replicas,
	}
}

// Report logs and stores a report of a message, once however many workers meet it. It does
// nothing on a bus without [WithLogger].
func (d *Damage) Report(ctx context.Context, stream string, msg Msg, why error) {
	if d.log == nil {
		return
	}
	msg.Subject = withoutToken(msg.Subject)
	report := DamageReport{
		Stream: stream, Seq: msg.Seq, Subject: msg.Subject, Reason: text.Line(why.Error(), 1000),
		Body: msg.Data[:min(len(msg.Data), maxReportBody)], Found: time.Now().UTC(),
	}
	body, _ := json.Marshal(report) // All its fields always encode.
	subject := damagePrefix + stream + "." + naming.Digest(msg.Subject, fmt.Sprint(msg.Seq, msg.Time.UnixNano()))
	_, err := d.streams.PublishGuarded(ctx, &nats.Msg{Subject: subject, Data: body}, subject, 0)
	if errors.Is(err, ErrConflict) {
		return // It has been reported before.
	}
	d.log.Error("set aside, since it is damaged or lost; see kctl doctor", "stream", stream, "seq", msg.Seq, "subject", msg.Subject, "reason", report.Reason)
}

// ReportRun reports what a run has lost. Each call makes a report of its own.
func (d *Damage) ReportRun(ctx context.Context, ref events.Ref, what error) {
	d.Report(ctx, RunStream, Msg{Subject: runFilter(ref.Run), Time: time.Now()}, what)
}

// ReportLostMessages reports each stream in whose files the server found messages corrupt or
// cut off. It skips the streams that are never flushed, which lose some in any power cut.
func (d *Damage) ReportLostMessages(ctx context.Context) error {
	names, err := d.streams.Names(ctx)
	for _, name := range names {
		info, failed := d.streams.call(ctx, "STREAM.INFO."+name, nil)
		if lost := info.State.Lost.Msgs; len(lost) > 0 && name != ChunkStream && name != LeaseStream {
			d.Report(ctx, name, Msg{Seq: slices.Min(lost)}, fmt.Errorf("the server found its files damaged, and has lost %d of its messages", len(lost)))
		}
		err = errors.Join(err, failed)
	}
	return err
}

// List returns the reports that are kept, oldest first.
func (d *Damage) List(ctx context.Context) ([]DamageReport, error) {
	var all []DamageReport
	for msg, err := range d.streams.Walk(ctx, damageStream, damagePrefix+">", 0) {
		if err != nil {
			return nil, err
		}
		var report DamageReport
		if err := json.Unmarshal(msg.Data, &report); err == nil {
			all = append(all, report)
		}
	}
	return all, nil
}

// Epoch returns a name that changes whenever the store may have lost writes, or "" if it cannot
// have lost any. It changes with each report, and with each start of the server. But the embedded
// server loses writes only if its machine goes down, and none if it flushes each one.
func (d *Damage) Epoch(ctx context.Context) (string, error) {
	epoch := d.streams.nc.ConnectedServerId()
	if link := d.streams.embedded; link.Committer(RunStream) != nil {
		epoch = ""
	} else if link != nil {
		boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Only Linux has it.
		epoch = cmp.Or(string(boot), epoch)
	}
	newest, err := d.streams.Last(ctx, damageStream, damagePrefix+">")
	if err == nil {
		epoch += newest.Time.String()
	}
	return epoch, ignoreNotFound(err)
}

// Clear removes the reports.
func (d *Damage) Clear(ctx context.Context) error {
	stream, err := d.streams.js.Stream(ctx, damageStream)
	if err != nil {
		return fmt.Errorf("look at the stream %s: %w", damageStream, err)
	}
	return stream.Purge(ctx)
}

// checkNext returns the records that a message adds to a log that ends in last. That is its
// event, unless the store is damaged: then it skips a foreign message, and puts an
// [events.LogDamaged] where events are missing or corrupt. If resumed, last is from an earlier read.
func (r *Runs) checkNext(ctx context.Context, last Record, msg Msg, resumed bool) ([]Record, error) {
	rec, err := r.Decode(ctx, msg)
	got, due := rec.Event.Sequence.Number, last.Event.Sequence.Number+1
	switch {
	case err == nil && got == due:
		return []Record{rec}, nil
	case err == nil && got == 1 && resumed:
		return nil, fmt.Errorf("run %s: %w", rec.Event.Run, ErrLogRestarted)
	case err == nil && got > due:
		err = fmt.Errorf("event %d follows event %d", got, due-1)
		r.damage.Report(ctx, RunStream, msg, err)
		return []Record{damaged(rec.Event, got-1, msg.Seq-1, err), rec}, nil
	case err == nil:
		err = fmt.Errorf("event %d is where %d should be", got, due)
	case !errors.Is(err, ErrUnreadable):
		return nil, err
	}
	r.damage.Report(ctx, RunStream, msg, err)
	if isForeign(msg) || last.Seq > 0 && last.Event.Type() == events.TypeRunEnded {
		return nil, nil
	}
	last.Event.Ref, last.Event.Time = RefOfLogged(msg), msg.Time
	return []Record{damaged(last.Event, due, msg.Seq, err)}, nil
}

// damaged returns the record that takes the place of the events up to a number.
func damaged(like events.Event, number int, seq uint64, why error) Record {
	like.Sequence, like.Data = events.Sequence{Number: number}, events.LogDamaged{Reason: why.Error()}
	return Record{Event: like, Seq: seq}
}

// lastReadable is [Runs.LastEvent] for a log whose last message is not an event.
func (r *Runs) lastReadable(ctx context.Context, run string) (Record, error) {
	last, failed := Record{}, ErrNotFound
	for rec, err := range r.Log(ctx, run, Record{}) {
		last, failed = rec, err
	}
	return last, failed
}

var errForeign = errors.New("it is not an event of Keel's")

// isForeign reports whether a message on a run's subjects is another program's, and no event.
// It is no part of the log, and does the run no harm.
func isForeign(msg Msg) bool {
	if msg.Sealed || msg.Header.Get("Content-Type") == eventContentType {
		return false
	}
	var e events.Event
	return e.UnmarshalJSON(msg.Data) != nil
}

// skipForeign returns the guard for an append after a sequence. That is a later sequence if
// only foreign messages have come since, and otherwise the same.
func (r *Runs) skipForeign(ctx context.Context, run string, after uint64) uint64 {
	last, err := r.streams.Last(ctx, RunStream, runFilter(run))
	if err != nil || !isForeign(last) {
		return after
	}
	seq := after
	for msg, err := range r.messages(ctx, run, after) {
		if err != nil || !isForeign(msg) {
			return after
		}
		r.damage.Report(ctx, RunStream, msg, errForeign)
		seq = msg.Seq
	}
	return seq
}

// markCorruption follows a first write to a subject that met a conflict. When a subject's last
// message fails its checksum, the server tells readers that there is none and writers that
// there is one, for ever. So this writes a marker after it, which readers get and know to be corrupt.
func (s *Streams) markCorruption(ctx context.Context, lost *nats.Msg, filter string, conflict error) {
	var seq uint64
	if refusal, ok := errors.AsType[*jetstream.APIError](conflict); ok {
		_, _ = fmt.Sscanf(refusal.Description, "wrong last sequence: %d", &seq)
	}
	stream, subject := "", lost.Subject
	if rest, ok := strings.CutPrefix(subject, "$KV."); ok {
		bucket, _, _ := strings.Cut(rest, ".")
		stream = "KV_" + bucket
	} else if strings.HasPrefix(subject, logPrefix) {
		stream, subject = RunStream, damagedLogSubject(subject)
	}
	if seq == 0 || stream == "" {
		return
	}
	missing := func() bool {
		_, err := s.get(ctx, stream, getRequest{Seq: seq})
		return errors.Is(err, ErrNotFound)
	}
	if !missing() {
		return
	}
	// The leader may only be behind, so wait for it and look again.
	if err := s.AwaitLeader(ctx, stream, seq); err != nil {
		return
	}
	if !missing() {
		return
	}
	// It may only have been replaced or erased meanwhile, and then this guard fails.
	_, _ = s.PublishGuarded(ctx, corruptionMarker(subject), filter, seq)
}

func corruptionMarker(subject string) *nats.Msg {
	return &nats.Msg{Subject: subject, Header: nats.Header{"Content-Type": {eventContentType}}, Data: []byte("a stored message failed its checksum")}
}

// damagedLogSubject returns the subject for a marker in the log that another subject belongs to.
func damagedLogSubject(subject string) string {
	return logSubject(events.Event{Ref: RefOfLogged(Msg{Subject: subject}), Data: events.LogDamaged{}})
}
