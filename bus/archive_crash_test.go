package bus_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// stepped is a context that calls a function just before its holder's nth request to the
// server. It can count them, since each request derives a context with a timeout.
type stepped struct {
	context.Context
	left   atomic.Int64
	action func()
}

func (s *stepped) Done() <-chan struct{} {
	if s.left.Add(-1) == 0 {
		s.action()
	}
	return s.Context.Done()
}

// frozenAt has other work happen while ctx's holder is at its nth step.
func frozenAt(ctx context.Context, n int, meanwhile func()) *stepped {
	s := &stepped{Context: ctx, action: meanwhile}
	s.left.Store(int64(n))
	return s
}

// killedAt fails all that its holder does from its nth step on.
func killedAt(ctx context.Context, n int) *stepped {
	ctx, kill := context.WithCancel(ctx)
	return frozenAt(ctx, n, kill)
}

func (s *stepped) reached() bool { return s.left.Load() <= 0 }

// atEveryStep calls play with 1, 2 and so on, until the work ends before that step.
func atEveryStep(t *testing.T, play func(n int) *stepped) {
	n := 1
	for ; !t.Failed(); n++ {
		if ctx := play(n); !ctx.reached() {
			break
		}
	}
	assert.Greater(t, n, 3, "steps")
}

func loneArchive(t *testing.T) archived { return withArchive(t, provisioned(t, keeltest.Server(t)), 1) }

func sessionNamed(n int) events.Ref { return events.Ref{Agent: "a", Session: fmt.Sprint("s", n)} }

// addTurn reads through a store of its own, which has cached nothing.
func (a archived) addTurn(session events.Ref) kv.Head {
	store := kv.New(a.Bus)
	head, err := store.Head(a.t.Context(), session)
	require.NoError(a.t, err)
	turn := kv.Turn{ID: fmt.Sprint("t", head.Turns), After: head.Last, Run: "r", Standing: events.Standing{Turns: head.Turns + 1}}
	require.NoError(a.t, store.SaveHead(a.t.Context(), session, &head, turn))
	return head
}

// turns counts a session's turns that are not lost.
func (a archived) turns(session events.Ref) (whole int) {
	store := kv.New(a.Bus)
	head, err := store.Head(a.t.Context(), session)
	require.NoError(a.t, err)
	turns, err := store.Turns(a.t.Context(), session, head.Last)
	require.NoError(a.t, err)
	for _, turn := range turns {
		if turn.Run != "" {
			whole++
		}
	}
	return whole
}

// history counts the messages that were ever logged, and not erased.
func (a archived) history() int {
	all, err := keeltest.Items(a.Runs.History(a.t.Context(), bus.Msg{}))
	require.NoError(a.t, err)
	return len(all)
}

func TestASealerMayBeKilledAtEveryStep(t *testing.T) {
	a := embeddedArchive(t)
	a.LimitVolumes(1)
	logged := 0
	atEveryStep(t, func(n int) *stepped {
		w := a.writer(fmt.Sprint("r", n))
		w.append(events.RunStarted{}, events.StepStart{})
		a.addTurn(sessionNamed(n))
		a.pass() // So the next one trims, begins a volume, and seals.
		w.append(events.RunEnded{})
		a.addTurn(sessionNamed(n))
		ctx := killedAt(t.Context(), n)
		_, _ = a.sealer.Pass(ctx, bus.SealPolicy{})
		assert.Len(t, a.log(w.run), 3, "after a kill at step %d", n)

		a.sealer = a.NewSealer()
		a.sealAll()
		logged += 3
		assert.Len(t, a.log(w.run), 3, "step %d", n)
		assert.Equal(t, 2, a.turns(sessionNamed(n)), "step %d", n)
		return ctx
	})
	assert.Equal(t, logged, a.history())
	assert.Empty(t, a.reports())
}

// The rival finds the record's page written and its source gone, so it deletes the record. It saves no checkpoint.
func TestASealerThatThawsSkipsNothingThatItsRivalDeleted(t *testing.T) {
	a := loneArchive(t)
	store := kv.New(a.Bus)
	atEveryStep(t, func(n int) *stepped {
		session := sessionNamed(n)
		session.Run = "r"
		require.NoError(t, store.HoldAnswer(t.Context(), session, 1, "unchecked"))
		a.addTurn(session)
		ctx := frozenAt(t.Context(), n, func() {
			require.NoError(t, store.RemoveHeldAnswers(t.Context(), session))
			require.NoError(t, a.Sessions.Erase(t.Context(), session, 1)) // It removes nothing, and writes the page.
			require.NoError(t, a.Archive.Realign(t.Context()))
		})
		if _, err := a.sealer.Pass(ctx, bus.SealPolicy{}); !errors.Is(err, bus.ErrConflict) {
			require.NoError(t, err)
		}
		a.sealAll()
		assert.Equal(t, 1, a.turns(session), "step %d", n)
		return ctx
	})
}

func TestOfAFrozenWriterAndItsRivalOneWins(t *testing.T) {
	a := loneArchive(t)
	for name, before := range map[string][]events.Data{"start": nil, "resume": {events.RunStarted{}, events.StepStart{}}} {
		atEveryStep(t, func(n int) *stepped {
			w := a.writer(fmt.Sprint(name, n))
			var data events.Data = events.RunStarted{}
			if before != nil {
				w.append(before...)
				a.sealAll()
				data = events.LLMRetry{}
			}
			stored := 0
			write := func(ctx context.Context) {
				_, err := a.Runs.Append(ctx, following(w.last, w.run, data), w.last.Seq)
				if !errors.Is(err, bus.ErrConflict) {
					require.NoError(t, err)
					stored++
				}
			}
			ctx := frozenAt(t.Context(), n, func() { write(t.Context()); a.sealAll() })
			write(ctx)
			assert.Equal(t, 1, stored, "writers that may act, of a %s frozen at step %d", name, n)
			assert.Len(t, a.log(w.run), len(before)+1)
			return ctx
		})
	}
}

func TestWhatIsErasedAtAnyStepOfSealingStaysErased(t *testing.T) {
	a := loneArchive(t)
	for _, fate := range []string{"thaws", "dies"} {
		atEveryStep(t, func(n int) *stepped {
			a.writer("r").append(events.RunStarted{}, events.RunEnded{})
			alive, kill := context.WithCancel(t.Context())
			defer kill()
			erase := func() { require.NoError(t, a.Runs.Erase(t.Context(), "r", 0)) }
			ctx := frozenAt(alive, n, func() {
				erase()
				if fate == "dies" {
					kill()
				}
			})
			_, _ = a.sealer.Pass(ctx, bus.SealPolicy{})
			if !ctx.reached() {
				erase()
			}
			a.sealAll()
			assert.Empty(t, a.log("r"), "the sealer %s at step %d", fate, n)
			assert.Empty(t, a.starts("", ""), "the sealer %s at step %d", fate, n)
			return ctx
		})
	}
}

func TestAnErasureThatIsKilledCanBeRepeated(t *testing.T) {
	a := loneArchive(t)
	atEveryStep(t, func(n int) *stepped {
		w := a.writer("r") // Each time, so it must be able to start again.
		for _, data := range []events.Data{events.RunStarted{}, events.StepStart{}} {
			w.append(data)
			a.sealAll()
		}
		w.append(events.RunEnded{})
		ctx := killedAt(t.Context(), n)
		_ = a.Runs.Erase(ctx, "r", 0)
		a.sealAll()
		unended, err := a.Runs.Unended(t.Context())
		require.NoError(t, err)
		assert.Empty(t, unended, "what is left at step %d must not look like a run that has yet to go on", n)

		require.NoError(t, a.Runs.Erase(t.Context(), "r", 0))
		assert.Zero(t, a.history(), "step %d", n)
		return ctx
	})
}

// Retention finds a run by its end, so it cannot repeat an erasure that got as far as to delete that.
func TestARunMayStartAgainOnceAKilledErasureHasTakenItsRecord(t *testing.T) {
	lone := keeltest.Server(t)
	a := withArchive(t, provisioned(t, lone), 1)
	require.NoError(t, a.Store.ProvisionErasures(t.Context(), 1))
	atEveryStep(t, func(n int) *stepped {
		run := fmt.Sprint("r", n)
		a.writer(run).append(events.RunStarted{}, events.RunEnded{})
		a.sealAll()
		ctx := killedAt(t.Context(), n)
		_ = a.Runs.Erase(ctx, run, 0)
		restarted := withArchive(t, provisioned(t, lone), 1) // It has not cached the record.
		if len(restarted.log(run)) == 0 {
			restarted.writer(run).append(events.RunStarted{}, events.StepStart{}, events.RunEnded{})
			a.sealAll()
			assert.Len(t, restarted.log(run), 3, "step %d", n)
		}
		return ctx
	})
}

func TestASessionExpiresThoughALaterValueWasSealedWithIt(t *testing.T) {
	server := keeltest.Server(t)
	a, other := withArchive(t, provisioned(t, server), 1), withArchive(t, provisioned(t, server), 1)
	head := a.addTurn(theSession)
	require.NoError(t, kv.New(a.Bus).SaveSnapshot(t.Context(), theSession, kv.Snapshot{Name: "s", Tip: head.Tip}))
	a.sealAll()
	require.Equal(t, 1, other.turns(theSession))

	require.NoError(t, kv.New(a.Bus).ExpireSession(t.Context(), theSession, head))
	assert.Zero(t, a.turns(theSession))
	assert.Zero(t, other.turns(theSession), "in a process that had cached its record")
}

func TestAWatcherGetsNoVoidEvent(t *testing.T) {
	a := loneArchive(t)
	next, stop := iter.Pull2(a.Runs.Watch(keeltest.Context(t)))
	defer stop()
	again, err := following(bus.Record{}, "r", events.RunStarted{}).MarshalJSON()
	require.NoError(t, err)
	expect := func(run string) {
		a.writer(run).append(events.RunStarted{})
		e, err, _ := next()
		require.NoError(t, err)
		assert.Equal(t, run, e.Run)
	}
	expect("r")
	for _, run := range []string{"second", "third"} {
		a.sealAll()
		a.storeLate("keel.log.r.a.s=201.run.started", "keel.log.r.>", again)
		expect(run)
	}
}

// timingOut fails its holder's nth request alone, as a change of leader would.
type timingOut struct{ *stepped }

func (c timingOut) Done() <-chan struct{} {
	done := c.stepped.Done()
	if c.left.Load() != 0 {
		return done
	}
	closed := make(chan struct{})
	close(closed)
	return closed
}

func (c timingOut) Err() error {
	if c.left.Load() == 0 {
		return context.DeadlineExceeded
	}
	return c.Context.Err()
}

func TestAWatcherRepeatsNothingIfAReadOfTheArchiveFails(t *testing.T) {
	a := loneArchive(t)
	ctx := frozenAt(keeltest.Context(t), 0, func() {})
	watched := a.Runs.Watch(timingOut{ctx})
	a.writer("sealed").append(events.RunStarted{}, events.RunEnded{})
	a.sealAll()
	a.writer("live").append(events.RunStarted{})

	var got []string
	for e, err := range watched {
		require.NoError(t, err)
		got = append(got, e.Run)
		if len(got) == 1 {
			ctx.left.Store(1)
		}
		if e.Run == "live" {
			break
		}
	}
	assert.True(t, ctx.reached())
	assert.Equal(t, []string{"sealed", "sealed", "live"}, got)
}

func TestAQueueDeliversNoVoidEvent(t *testing.T) {
	a := loneArchive(t)
	a.writer("r").append(events.RunStarted{})
	a.sealAll()
	again, err := following(bus.Record{}, "r", events.RunStarted{}).MarshalJSON()
	require.NoError(t, err)
	void := a.storeLate("keel.log.r.a.s=201.run.started", "keel.log.r.>", again)

	var handled atomic.Int32
	consumer, err := a.Queues.Consumer(t.Context(), bus.Handoffs(), slog.New(slog.DiscardHandler), func(bus.Delivery) error {
		handled.Add(1)
		return nil
	})
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { consumer.Run(t.Context()) })
	keeltest.Eventually(t, "it to be acknowledged", func() bool {
		acked, err := a.Queues.Watermark(t.Context(), bus.Handoffs())
		return err == nil && acked >= void.Seq
	})
	assert.Zero(t, handled.Load())
}

// The store fills up at each step of a pass, and so refuses the page that an erasure writes too.
func TestWhatIsErasedInAFullStoreStaysErased(t *testing.T) {
	s, err := server.NewServer(&server.Options{JetStream: true, StoreDir: keeltest.StoreDir(t), Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, NoLog: true})
	require.NoError(t, err)
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	require.True(t, s.ReadyForConnections(keeltest.Patience))
	limit := func(bytes int64) {
		limits := server.JetStreamAccountLimits{MaxMemory: -1, MaxStore: bytes, MaxStreams: -1, MaxConsumers: -1}
		require.NoError(t, s.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{"": limits}))
	}
	a := withArchive(t, provisioned(t, keeltest.NATS{URL: s.ClientURL(), Replicas: 1}), 1)

	atEveryStep(t, func(n int) *stepped {
		run := fmt.Sprint("r", n)
		a.writer(run).append(events.RunStarted{}, events.RunEnded{})
		ctx := frozenAt(t.Context(), n, func() { limit(1) })
		_, _ = a.sealer.Pass(ctx, bus.SealPolicy{})
		require.NoError(t, a.Runs.Erase(t.Context(), run, 0))
		limit(-1)
		a.sealAll()
		assert.Empty(t, a.log(run), "full from step %d", n)
		return ctx
	})
}

func TestHistoryMissesNothingThatAReplicaTrimmedFirst(t *testing.T) {
	a := loneArchive(t)
	a.writer("first").append(events.RunStarted{})
	a.pass()
	a.writer("second").append(events.RunStarted{})
	second := a.lastOf(bus.RunStream, ">")

	// The test answers for the replica, and the leader trims only by its second answer.
	log, err := a.Streams.Info(t.Context(), bus.RunStream)
	require.NoError(t, err)
	log.Config.AllowDirect = false
	_, err = a.JetStream().UpdateStream(t.Context(), log.Config)
	require.NoError(t, err)
	answers := 0
	_, err = a.JetStream().Conn().Subscribe("$JS.API.DIRECT.GET."+bus.RunStream, func(request *nats.Msg) {
		answers++
		if answers == 2 {
			assert.NoError(t, a.Streams.Purge(t.Context(), bus.RunStream, "", second.Seq))
		}
		assert.NoError(t, request.RespondMsg(&nats.Msg{Data: second.Data, Header: nats.Header{
			jetstream.StreamHeader: {bus.RunStream}, jetstream.SubjectHeader: {second.Subject}, jetstream.SequenceHeader: {fmt.Sprint(second.Seq)},
			jetstream.TimeStampHeaer: {second.Time.Format(time.RFC3339Nano)}, jetstream.LastSequenceHeader: {"0"},
		}}))
		assert.NoError(t, request.Respond(nil)) // The end of the batch.
	})
	require.NoError(t, err)
	assert.Equal(t, 2, a.history())
}
