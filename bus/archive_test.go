package bus_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

const sessionStream = "KV_KEEL_SESSIONS"

var theSession = events.Ref{Agent: "a", Session: "s 1"}

// archived is a store with a sealer that seals everything at once.
type archived struct {
	*bus.Bus
	t      *testing.T
	sealer *bus.Sealer
}

func withArchive(t *testing.T, b *bus.Bus, replicas int) archived {
	require.NoError(t, kv.New(b).Provision(keeltest.Context(t), replicas))
	return archived{b, t, b.NewSealer()}
}

func embeddedArchive(t *testing.T) archived {
	a := openStore(t, keeltest.StoreDir(t))
	require.NoError(t, a.Store.EnableGroupCommit(t.Context()))
	return a
}

// onEveryServer runs a test in the process of its server, beside one, and on a cluster.
func onEveryServer(t *testing.T, test func(*testing.T, archived)) {
	t.Run("embedded", func(t *testing.T) { test(t, embeddedArchive(t)) })
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		test(t, withArchive(t, provisioned(t, server), server.Replicas))
	})
}

func (a archived) pass() bus.SealProgress {
	progress, err := a.sealer.Pass(a.t.Context(), bus.SealPolicy{})
	require.NoError(a.t, err)
	return progress
}

func (a archived) held(stream string) uint64 {
	info, err := a.Streams.Info(a.t.Context(), stream)
	require.NoError(a.t, err)
	return info.State.Msgs
}

// sealAll returns once the log and the sessions' bucket are empty.
func (a archived) sealAll() {
	keeltest.Eventually(a.t, "all to be trimmed", func() bool {
		a.pass()
		return a.held(bus.RunStream)+a.held(sessionStream) == 0
	})
}

func (a archived) writer(run string) *writer { return &writer{t: a.t, bus: a.Bus, run: run} }

func (a archived) log(run string) []bus.Record {
	log, err := keeltest.Items(a.Runs.Log(a.t.Context(), run, bus.Record{}))
	require.NoError(a.t, err)
	return log
}

func (a archived) starts(agent, session string) (runs []string) {
	for start, err := range a.Runs.Starts(a.t.Context(), agent, session, time.Time{}) {
		require.NoError(a.t, err)
		runs = append(runs, start.Event.Run)
	}
	return runs
}

func TestASealedRunReadsAsItDid(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		var noise strings.Builder // Three of these do not fit one record, however they are compressed.
		for noise.Len() < 200<<10 {
			noise.WriteString(rand.Text())
		}
		long := events.LLMResponse{Text: noise.String()}
		a.writer("short").append(events.RunStarted{Input: "hello"}, events.RunEnded{Output: "bye"})
		a.writer("long").append(events.RunStarted{}, long, long, long, long, long, long, events.RunEnded{})
		a.writer("open").append(events.RunStarted{}, events.StepStart{})
		before := [][]bus.Record{a.log("short"), a.log("long"), a.log("open")}

		assert.Equal(t, 2, a.pass().Runs)
		assert.Equal(t, []string{"open", "long", "short"}, a.starts("", ""), "what is in both places is listed once")
		a.sealAll()

		assert.Equal(t, before, [][]bus.Record{a.log("short"), a.log("long"), a.log("open")})
		rest, err := keeltest.Items(a.Runs.Log(t.Context(), "long", before[1][4]))
		require.NoError(t, err)
		assert.Equal(t, before[1][5:], rest)
		last, err := a.Runs.LastEvent(t.Context(), "short")
		require.NoError(t, err)
		assert.Equal(t, before[0][1], last)

		assert.Equal(t, []string{"open", "long", "short"}, a.starts("", ""))
		assert.Equal(t, []string{"open", "long", "short"}, a.starts("a", "s 1"))
		assert.Empty(t, a.starts("a", "another"))
		unended, err := a.Runs.Unended(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []string{"open"}, unended)
		ends, err := keeltest.Items(a.Runs.EndsBefore(t.Context(), time.Now()))
		require.NoError(t, err)
		assert.Equal(t, []bus.Record{before[0][1], before[1][7]}, ends)

		_, err = a.Runs.Append(t.Context(), following(bus.Record{}, "short", events.RunStarted{}), 0)
		require.ErrorIs(t, err, bus.ErrConflict)
		assert.Zero(t, a.held(bus.RunStream), "a repeated start is not even stored")
	})
}

func TestARunGoesOnAfterItWasTrimmed(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		w := a.writer("r")
		w.append(events.RunStarted{}, events.StepStart{})
		stale := w.last
		for range 3 {
			a.sealAll()
			w.append(events.LLMRetry{}, events.LLMRetry{})
		}
		a.sealAll()

		_, err := a.Runs.Append(t.Context(), following(stale, "r", events.StepEnd{}), stale.Seq)
		require.ErrorIs(t, err, bus.ErrConflict)
		w.append(events.RunEnded{})
		for _, where := range []string{"in both", "sealed"} {
			log := a.log("r")
			require.Len(t, log, 9, where)
			for i, rec := range log {
				assert.Equal(t, i+1, rec.Event.Sequence.Number)
				assert.NotEqual(t, events.TypeLogDamaged, rec.Event.Type())
			}
			unended, err := a.Runs.Unended(t.Context())
			require.NoError(t, err)
			assert.Empty(t, unended, where)
			a.sealAll()
		}
	})
}

// storeLate does what a writer would that was frozen after it had asked the archive.
func (a archived) storeLate(subject, filter string, data []byte) bus.Msg {
	msg := &nats.Msg{Subject: subject, Data: data}
	seq, err := a.Streams.PublishGuarded(a.t.Context(), msg, filter, 0)
	require.NoError(a.t, err)
	return bus.Msg{Subject: subject, Seq: seq, Header: msg.Header}
}

func TestAFrozenWritersEventIsVoid(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		w := a.writer("r")
		w.append(events.RunStarted{Input: "first"}, events.StepStart{})
		a.sealAll()
		before := a.log("r")
		again, err := following(bus.Record{}, "r", events.RunStarted{Input: "again"}).MarshalJSON()
		require.NoError(t, err)
		storeVoid := func() bus.Msg { return a.storeLate("keel.log.r.a.s=201.run.started", "keel.log.r.>", again) }

		void, err := a.Runs.IsVoid(t.Context(), storeVoid())
		require.NoError(t, err)
		assert.True(t, void)
		assert.Equal(t, before, a.log("r"))
		last, err := a.Runs.LastEvent(t.Context(), "r")
		require.NoError(t, err)
		assert.Equal(t, w.last, last)
		a.sealAll()
		assert.Equal(t, before, a.log("r"), "it is not sealed")

		storeVoid()
		w.append(events.RunEnded{})
		assert.Equal(t, append(before, w.last), a.log("r"), "nor does it hold up the run")
		resumed, err := a.Streams.Last(t.Context(), bus.RunStream, ">")
		require.NoError(t, err)
		void, err = a.Runs.IsVoid(t.Context(), resumed)
		require.NoError(t, err)
		assert.False(t, void)
	})
}

func TestASealedSessionGoesOn(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		ctx, store := t.Context(), kv.New(a.Bus)
		var stale kv.Head
		for i := range 3 {
			head, err := store.Head(ctx, theSession)
			require.NoError(t, err)
			require.Equal(t, i, head.Turns)
			stale = head
			turn := kv.Turn{ID: fmt.Sprint("t", i), After: head.Last, Standing: events.Standing{Turns: i + 1}}
			require.NoError(t, store.SaveHead(ctx, theSession, &head, turn))
			require.NoError(t, store.SaveSnapshot(ctx, theSession, kv.Snapshot{Name: fmt.Sprint("s", i%2), Tip: head.Tip}))
			a.sealAll()
		}
		require.ErrorIs(t, store.SaveHead(ctx, theSession, &stale), bus.ErrConflict)
		require.ErrorIs(t, store.SaveHead(ctx, theSession, &kv.Head{}), bus.ErrConflict)
		const subject = "$KV.KEEL_SESSIONS.a.s=201.head"
		a.storeLate(subject, subject, []byte("void"))

		head, err := kv.New(a.Bus).Head(ctx, theSession)
		require.NoError(t, err)
		turns, err := kv.New(a.Bus).Turns(ctx, theSession, head.Last)
		require.NoError(t, err)
		assert.Len(t, turns, 3)
		snapshots, err := store.Snapshots(ctx, theSession)
		require.NoError(t, err)
		require.Len(t, snapshots, 2)
		assert.Equal(t, []string{"t1", "t2"}, []string{snapshots[0].Last, snapshots[1].Last})
		require.NoError(t, store.SaveHead(ctx, theSession, &head))
		a.sealAll()
		sessions, err := keeltest.Items(store.Sessions(ctx, ""))
		require.NoError(t, err)
		require.Len(t, sessions, 1)
		assert.Equal(t, 3, sessions[0].Head.Turns)

		require.NoError(t, store.EraseSession(ctx, theSession, head))
		head, err = store.Head(ctx, theSession)
		require.NoError(t, err)
		assert.False(t, head.Exists())
		assert.Zero(t, a.held(bus.ArchiveStream))
	})
}

func TestTrimmingWaitsForConsumers(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		ctx := keeltest.Context(t)
		_, err := a.JetStream().CreateConsumer(ctx, bus.RunStream, jetstream.ConsumerConfig{Durable: "idle", FilterSubject: "keel.log.*.*.*.timer.set"})
		require.NoError(t, err)
		slow, err := a.JetStream().CreateConsumer(ctx, bus.RunStream, jetstream.ConsumerConfig{Durable: "slow"})
		require.NoError(t, err)
		a.writer("r").append(events.RunStarted{}, events.StepStart{}, events.RunEnded{})
		keeltest.Eventually(t, "the consumer to count them", func() bool {
			info, err := slow.Info(ctx)
			return err == nil && info.NumPending == 3
		})
		for left := uint64(3); left > 0; left-- {
			keeltest.Eventually(t, "what was acknowledged to go", func() bool { a.pass(); return a.held(bus.RunStream) == left })
			a.pass()
			holders, err := a.Archive.Holders(ctx)
			require.NoError(t, err)
			require.Len(t, holders, 1)
			assert.Equal(t, "slow", holders[0].Name)
			msg, err := slow.Next()
			require.NoError(t, err)
			a.pass()
			assert.Equal(t, left, a.held(bus.RunStream), "a delivery is not enough")
			require.NoError(t, msg.DoubleAck(ctx))
		}
		a.sealAll()
	})
}

func TestSealingFollowsItsPolicy(t *testing.T) {
	a := embeddedArchive(t)
	for i := range 10 {
		a.writer(fmt.Sprint("r", i)).append(events.RunStarted{}, events.RunEnded{})
	}
	for _, step := range []struct {
		policy bus.SealPolicy
		held   uint64
	}{
		{bus.SealPolicy{After: time.Hour}, 20},
		{bus.SealPolicy{Settle: time.Hour, MaxMessages: 6}, 20},
		{bus.SealPolicy{After: time.Hour, MaxMessages: 6}, 6},
		{bus.SealPolicy{After: time.Hour, MaxBytes: 1}, 0},
	} {
		for range 2 {
			_, err := a.sealer.Pass(t.Context(), step.policy)
			require.NoError(t, err)
		}
		assert.Equal(t, step.held, a.held(bus.RunStream), "%+v", step.policy)
	}
}

func TestHistorySpansVolumesAndTheLog(t *testing.T) {
	a := embeddedArchive(t)
	a.LimitVolumes(1)
	watched := a.Runs.Watch(keeltest.Context(t))
	var runs []string
	for i := range 4 {
		a.sealAll()
		runs = append(runs, fmt.Sprint("r", i))
		a.writer(runs[i]).append(events.RunStarted{}, events.RunEnded{})
	}
	assert.NotZero(t, a.held(bus.ArchiveStream+"_2"))

	all, err := keeltest.Items(a.Runs.History(t.Context(), bus.Msg{}))
	require.NoError(t, err)
	require.Len(t, all, 8)
	for i, msg := range all {
		assert.EqualValues(t, i+1, msg.Seq)
		assert.Equal(t, i < 6, msg.Sealed)
		rest, err := keeltest.Items(a.Runs.History(t.Context(), msg))
		require.NoError(t, err)
		assert.Len(t, rest, 7-i)
	}
	slices.Reverse(runs)
	assert.Equal(t, runs, a.starts("", ""))

	seen := 0
	for _, err := range watched {
		require.NoError(t, err)
		if seen++; seen == len(all) {
			break // A watcher that fell behind the trimming has missed nothing.
		}
	}
}

func TestALogThatIsMadeAnewIsNumberedPastTheArchive(t *testing.T) {
	a := embeddedArchive(t)
	a.writer("old").append(events.RunStarted{}, events.StepStart{}, events.RunEnded{})
	a.sealAll()
	require.NoError(t, a.JetStream().DeleteStream(t.Context(), bus.RunStream))
	require.NoError(t, a.Store.Provision(t.Context(), 1))
	require.NoError(t, kv.New(a.Bus).Provision(t.Context(), 1))

	a.writer("new").append(events.RunStarted{}, events.RunEnded{})
	a.sealAll()
	assert.Len(t, a.log("old"), 3)
	assert.Len(t, a.log("new"), 2)
}

// Writers race for each run's events, while two sealers are cut short at random and runs are erased.
func TestSealingRacesWithWritersAndErasers(t *testing.T) {
	const runs, length = 24, 5
	onEveryServer(t, func(t *testing.T, a archived) {
		ctx := keeltest.Context(t)
		sealing, stop := context.WithCancel(ctx)
		var sealers, writers sync.WaitGroup
		for seed := range uint64(2) {
			sealers.Go(func() {
				random, sealer := mathrand.New(mathrand.NewPCG(seed, 1)), a.NewSealer()
				for sealing.Err() == nil {
					pass, cancel := context.WithTimeout(sealing, time.Duration(random.IntN(40_000))*time.Microsecond)
					_, _ = sealer.Pass(pass, bus.SealPolicy{})
					cancel()
				}
			})
		}
		var stored [runs][length + 1]atomic.Int32
		for range 3 {
			writers.Go(func() {
				for i := range runs * length { // Round the runs, so that each is trimmed between its events.
					n, run := i%runs, fmt.Sprint("r", i%runs)
					last, err := a.Runs.LastEvent(ctx, run)
					var data events.Data = events.LLMRetry{}
					switch {
					case errors.Is(err, bus.ErrNotFound):
						data = events.RunStarted{}
					case !assert.NoError(t, err), last.Event.Sequence.Number > i/runs:
						continue
					}
					rec, err := a.Runs.Append(ctx, following(last, run, data), last.Seq)
					if !errors.Is(err, bus.ErrConflict) && assert.NoError(t, err) {
						stored[n][rec.Event.Sequence.Number].Add(1)
					}
				}
			})
		}
		writers.Go(func() {
			for i := range runs {
				run := fmt.Sprint("erased", i)
				_, err := a.Runs.Append(ctx, following(bus.Record{}, run, events.RunStarted{}), 0)
				assert.NoError(t, err)
				assert.NoError(t, a.Runs.Erase(ctx, fmt.Sprint("erased", max(i-i%3, 1)-1), 0))
			}
			for i := range runs {
				assert.NoError(t, a.Runs.Erase(ctx, fmt.Sprint("erased", i), 0))
			}
		})
		writers.Wait()
		stop()
		sealers.Wait()
		keeltest.Eventually(t, "the last write of a sealer that was cut short", func() bool {
			_, err := a.sealer.Pass(ctx, bus.SealPolicy{})
			return err == nil
		})
		a.sealAll()

		for n := range runs {
			log := a.log(fmt.Sprint("r", n))
			require.Len(t, log, length, "run %d", n)
			for i, rec := range log {
				assert.NotEqual(t, events.TypeLogDamaged, rec.Event.Type())
				assert.EqualValues(t, 1, stored[n][i+1].Load(), "writers of event %d of run %d", i+1, n)
			}
			assert.Empty(t, a.log(fmt.Sprint("erased", n)))
		}
		history, err := keeltest.Items(a.Runs.History(ctx, bus.Msg{}))
		require.NoError(t, err)
		assert.Len(t, history, runs*length, "the archive has each event once, and none that was erased")
		assert.Len(t, a.starts("a", "s 1"), runs)
	})
}
