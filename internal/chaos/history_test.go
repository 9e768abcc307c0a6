//go:build linux

package chaos

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// This file checks that sealing loses nothing. A user's durable consumer gets each event as it is
// stored, and once all is sealed and trimmed, the judge holds that against what the archive gives.

const (
	// trimmedWithin is about the longest that a trial which seals takes to trim an event, if nothing is wrong.
	trimmedWithin = 5 * time.Second

	sessionStream = "KV_KEEL_SESSIONS"
)

// seal has the trial's workers seal everything after a second. Those that are running reload their config.
func (tr *trial) seal() *trial {
	tr.seals = true
	tr.writeConfig()
	return tr
}

// auditor is a user's durable consumer of KEEL_RUNS.
type auditor struct {
	// rests says that it stops now and then, for long enough that only its consumer holds the trimming back.
	rests atomic.Bool
	// flushed is set if a power cut may take a delivered event back. It reports whether one is past that.
	flushed func(seq uint64) bool

	mu  sync.Mutex
	got map[uint64]bus.Msg
}

// audit creates the auditor's consumer, and reads it until the test ends.
func (u *users) audit() {
	var consumer jetstream.Consumer
	created := u.retry(keeltest.Context(u.t), func(ctx context.Context) (err error) {
		consumer, err = u.js.CreateConsumer(ctx, bus.RunStream, jetstream.ConsumerConfig{Durable: "auditor", AckWait: bus.AckWait, MaxAckPending: -1})
		return err
	})
	require.True(u.t, created, "the auditor's consumer")
	u.auditor.got = map[uint64]bus.Msg{}
	var reading sync.WaitGroup
	u.t.Cleanup(reading.Wait)
	reading.Go(func() {
		for rested := time.Now(); u.ctx.Err() == nil; {
			if u.auditor.rests.Load() && time.Since(rested) > 2*trimmedWithin {
				_ = bus.Pause(u.ctx, trimmedWithin)
				rested = time.Now()
			}
			if err := u.auditor.fetch(u.ctx, consumer); err != nil {
				_ = bus.Pause(u.ctx, 100*time.Millisecond)
			}
		}
	})
}

func (a *auditor) fetch(ctx context.Context, consumer jetstream.Consumer) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	batch, err := consumer.Fetch(500, jetstream.FetchContext(ctx))
	if err != nil {
		return err
	}
	for msg := range batch.Messages() {
		meta, err := msg.Metadata()
		if err != nil {
			return err
		}
		seq := meta.Sequence.Stream
		a.mu.Lock()
		a.got[seq] = bus.Msg{Subject: msg.Subject(), Seq: seq, Header: msg.Headers(), Data: msg.Data()}
		a.mu.Unlock()
		if a.flushed == nil || a.flushed(seq) {
			_ = msg.Ack() // If that is lost, the event comes again.
		} else {
			_ = msg.NakWithDelay(100 * time.Millisecond)
		}
	}
	return batch.Error()
}

// resumed counts, by type, the events that followed one which had been trimmed.
func (a *auditor) resumed() map[string]int {
	a.mu.Lock()
	defer a.mu.Unlock()
	types := map[string]int{}
	for _, msg := range a.got {
		var e events.Event
		if err := e.UnmarshalJSON(msg.Data); err == nil && msg.Header.Get("Keel-Follows") != "" {
			types[string(e.Type())]++
		}
	}
	return types
}

var errNotYet = errors.New("not yet")

// isTrimmed returns nil if a stream has no message that matches a filter.
func (u *users) isTrimmed(ctx context.Context, stream, filter string) error {
	_, err := u.bus.Streams.Next(ctx, stream, filter, 1)
	return except(cmp.Or(err, errNotYet), bus.ErrNotFound)
}

// awaitTrimmed reports whether all that matches a filter left a stream before ctx ended. If the trial
// does not seal, there is nothing to wait for.
func (u *users) awaitTrimmed(ctx context.Context, stream, filter string) bool {
	return !u.seals || u.retry(ctx, func(ctx context.Context) error { return u.isTrimmed(ctx, stream, filter) })
}

func logFilter(run string) string { return "keel.log." + run + ".>" }

// awaitAllTrimmed finds it if sealing has stalled, or never began.
func (u *users) awaitAllTrimmed() {
	ctx, cancel := context.WithTimeout(u.ctx, keeltest.Patience)
	defer cancel()
	for _, stream := range []string{bus.RunStream, sessionStream} {
		if trimmed := u.awaitTrimmed(ctx, stream, ">"); !trimmed {
			u.find(unsealed, "%s still has messages", stream)
		}
	}
}

// readHistory returns all that was logged, sealed or not, in order. Leaders may still be changing.
func (u *users) readHistory() (history []bus.Msg) {
	ctx := keeltest.Context(u.t)
	var err error
	read := u.retry(ctx, func(context.Context) error {
		history, err = keeltest.Items(u.bus.Runs.History(ctx, bus.Msg{}))
		return err
	})
	require.True(u.t, read, "the log cannot be read: %v", err)
	slices.SortFunc(history, func(a, b bus.Msg) int { return cmp.Compare(a.Seq, b.Seq) })
	return history
}

// judgeAudit checks that the auditor got every event of the history, and nothing that it lacks.
func (u *users) judgeAudit(history []bus.Msg) {
	a := &u.auditor
	missing := func(msg bus.Msg) bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		return a.got[msg.Seq].Seq == 0
	}
	// What has been trimmed cannot come any more.
	u.retry(keeltest.Context(u.t), func(context.Context) error {
		if slices.ContainsFunc(history, func(msg bus.Msg) bool { return !msg.Sealed && missing(msg) }) {
			return errNotYet
		}
		return nil
	})
	kept := map[uint64][]byte{}
	for _, msg := range history {
		kept[msg.Seq] = msg.Data
		if missing(msg) {
			u.find(missed, "%s, at %d", msg.Subject, msg.Seq)
		}
	}
	if a.flushed != nil {
		return // It may have got what a power cut took back. [users.readFlushed] has not, and is judged too.
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for seq, msg := range a.got {
		if bytes.Equal(kept[seq], msg.Data) {
			continue
		}
		if void, err := u.bus.Runs.IsVoid(u.ctx, msg); !void {
			u.find(lost, "%s, at %d (%v)", msg.Subject, seq, err)
		}
	}
}
