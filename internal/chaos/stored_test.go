//go:build linux

package chaos

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// storedRun is a run as the stream holds it, and where it begins and ends there.
type storedRun struct {
	keeltest.Log
	first, last uint64
}

func (r *storedRun) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s in %s, at %d to %d", r.Log[0].Run, r.Log[0].Session, r.first, r.last)
	for _, e := range r.Log {
		raw, _ := events.Encode(e.Data) // It was decoded.
		fmt.Fprintf(&out, "\n    %s %2d %-18s %.200s", e.Time.Local().Format(clock), e.Sequence.Number, e.Type(), raw.JSON)
	}
	return out.String()
}

func (r *storedRun) started() events.RunStarted {
	started, _ := r.Log[0].Data.(events.RunStarted)
	return started
}

// readLog reads KEEL_RUNS with none of Keel's own readers. Leaders may still be changing.
func (u *users) readLog() map[string]*storedRun {
	runs, read := map[string]*storedRun{}, uint64(0)
	for giveUp := time.Now().Add(keeltest.Patience); ; time.Sleep(200 * time.Millisecond) {
		err := u.readOn(read, func(e events.Event, seq uint64) {
			if runs[e.Run] == nil {
				runs[e.Run] = &storedRun{first: seq}
			}
			runs[e.Run].Log, runs[e.Run].last = append(runs[e.Run].Log, e), seq
			read, giveUp = seq, time.Now().Add(keeltest.Patience)
		})
		if err == nil {
			return runs
		}
		require.True(u.t, time.Now().Before(giveUp), "the log cannot be read: %v", err)
	}
}

func (u *users) readOn(after uint64, take func(events.Event, uint64)) error {
	stream, err := u.js.Stream(u.ctx, "KEEL_RUNS")
	if err != nil {
		return err
	}
	consumer, err := stream.OrderedConsumer(u.ctx, jetstream.OrderedConsumerConfig{DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: after + 1})
	if err != nil {
		return err
	}
	msgs, err := consumer.Messages()
	if err != nil {
		return err
	}
	defer msgs.Stop()
	for after < stream.CachedInfo().State.LastSeq {
		msg, err := msgs.Next(jetstream.NextMaxWait(faultLasts))
		if err != nil {
			return err
		}
		meta, err := msg.Metadata()
		require.NoError(u.t, err)
		var e events.Event
		require.NoError(u.t, e.UnmarshalJSON(msg.Data()))
		after = meta.Sequence.Stream
		take(e, after)
	}
	return nil
}

// verify has the loop decide each run again, as kctl replay --verify does.
func (u *users) verify(runs map[string]*storedRun) {
	var verifying sync.WaitGroup
	places := make(chan struct{}, 16)
	for id, run := range runs {
		if run.Check() != nil {
			continue // That has been found.
		}
		places <- struct{}{}
		verifying.Go(func() {
			defer func() { <-places }()
			ctx, cancel := context.WithTimeout(u.ctx, keeltest.Patience)
			defer cancel()
			var recording keel.Recording
			var err error
			if u.insist(ctx, func(context.Context) error { recording, err = u.client.Record(ctx, id); return err }) {
				err = recording.Verify()
			}
			if err != nil {
				u.find(unverified, "%v: %s", err, run)
			}
		})
	}
	verifying.Wait()
}
