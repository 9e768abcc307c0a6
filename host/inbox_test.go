package host_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// approvingPay has a run that calls pay wait for a person.
const approvingPay = oneAgent + "    approve: [pay]\n"

// shortLived has a run give up its prompt after a second.
const shortLived = "seal_after: 1s\n"

func (r *rig) state(stream string) (messages, written uint64) {
	state := r.stream(stream).CachedInfo().State
	return state.Msgs, state.LastSeq
}

func (r *rig) awaitMessages(stream string, want uint64) {
	r.t.Helper()
	keeltest.Eventually(r.t, fmt.Sprint(want, " messages in ", stream), func() bool {
		messages, _ := r.state(stream)
		return messages == want
	})
}

func TestAPromptWithNoSessionWritesItsHeadOnce(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const count = 20
		r := newRigOn(t, server, echo)
		r.start(2, oneAgent)
		_, before := r.state("KV_KEEL_SESSIONS")
		for range count {
			assert.Len(t, r.session(r.say("", "hi").Session).Turns, 1)
		}
		r.awaitEmptyInbox()
		_, after := r.state("KV_KEEL_SESSIONS")
		// A redelivery, or the check that follows a worker's start, may write a claim.
		assert.Less(t, after-before, uint64(2*count+count/2), "a turn and a head for each")
	})
}

func TestASessionWithNoHeadYetIsShownAndKeptFromAnImport(t *testing.T) {
	released := make(chan struct{})
	r := newRig(t, holding(released))
	r.start(1, oneAgent)
	r.say("old", "hi")
	r.session("old")
	ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "hold"})
	require.NoError(t, err)
	keeltest.Await[events.StepStart](t, r.follow(ref.Run))

	assert.Equal(t, ref.Run, r.session(ref.Session).ActiveRun)
	sessions, err := keeltest.Items(r.client.Sessions(r.ctx, ""))
	require.NoError(t, err)
	require.Len(t, sessions, 2)
	assert.Equal(t, ref.Run, sessions[0].ActiveRun)
	require.ErrorIs(t, kv.New(r.bus()).CreateSession(r.ctx, ref, []kv.Turn{{ID: "t"}}), bus.ErrConflict)
	close(released)
	r.collect(ref.Run)
	assert.Len(t, r.session(ref.Session).Turns, 1)
}

// The second prompt races with every step of the first's run, or comes before it.
func TestAnUnnamedSessionThatIsPromptedByNameKeepsItsOrder(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, callsOrListsPrompts)
		r.start(3, oneAgent)
		var senders sync.WaitGroup
		for i := range 40 {
			senders.Go(func() {
				own := keel.Prompt{ID: fmt.Sprint(i), Text: "own"}
				session := own.Ref("default").Session
				prompts := []keel.Prompt{own, {Session: session, Text: "named"}, own}
				if i%4 == 0 {
					prompts = prompts[1:]
				}
				for _, p := range prompts {
					_, err := r.client.Prompt(r.ctx, "", p)
					assert.NoError(t, err)
					time.Sleep(time.Duration(i/2) * 3 * time.Millisecond) // It spreads the races, and nothing depends on it.
				}
				answer, err := r.client.Ask(r.ctx, "", keel.Prompt{Session: session, Text: "last"})
				assert.NoError(t, err)
				assert.Equal(t, prompts[0].Text+","+prompts[1].Text+",last", answer.Output)
			})
		}
		senders.Wait()
		r.awaitEmptyInbox()
		assert.Len(t, r.model.Requests(), 3*40)
	})
}

func TestAWorkerThatStallsInTheShortcutStartsNothingTwice(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	stalled, resume := make(chan struct{}), make(chan struct{})
	var calls atomic.Int32
	r.startWith(oneAgent, host.Options{Hooks: []agents.Hook{{Before: func(context.Context, events.Ref, *events.Prompt) error {
		if calls.Add(1) == 1 {
			close(stalled)
			<-resume
		}
		return nil
	}}}})
	ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "one"})
	require.NoError(t, err)
	keeltest.Receive(t, "the stall", stalled)
	assert.Equal(t, "one,two", r.say(ref.Session, "two").Output)
	r.awaitEmptyInbox()
	close(resume)
	assert.Equal(t, "one,two,three", r.say(ref.Session, "three").Output)
	assert.Len(t, r.model.Requests(), 3)
}

func TestEveryRepeatOfAPromptWithNoSessionGetsItsAnswer(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const ids = 10
		r := newRigOn(t, server, echo)
		r.start(3, oneAgent)
		for range 2 { // While the first is under way, and once it has been purged.
			var askers sync.WaitGroup
			for i := range 3 * ids {
				id := fmt.Sprint(i / 3)
				askers.Go(func() {
					reply, err := r.nc.RequestWithContext(r.ctx, "keel.ask.default", fmt.Appendf(nil, `{"text":"p%s","id":%[1]q}`, id))
					if assert.NoError(t, err) {
						assert.Contains(t, string(reply.Data), `"output":"p`+id)
					}
					answer, err := r.client.Ask(r.ctx, "", keel.Prompt{ID: id, Text: "changed"})
					assert.NoError(t, err)
					assert.Equal(t, "p"+id, answer.Output)
				})
			}
			askers.Wait()
			r.awaitEmptyInbox()
		}
		assert.Len(t, r.model.Requests(), ids)
		for i := range ids {
			assert.Len(t, r.session(events.RefOf("default", "", fmt.Sprint(i)).Session).Turns, 1)
		}
	})
}

func TestALoneRepeatIsAnsweredWithoutALongWait(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	keeltest.Eventually(t, "a quick answer", func() bool { // A busy machine may delay any one.
		asked := time.Now()
		_, err := r.client.Ask(r.ctx, "", keel.Prompt{ID: "same", Text: "hi"})
		require.NoError(t, err)
		return asked.After(r.runs(keel.Filter{})[0].Ended) && time.Since(asked) < 200*time.Millisecond
	})
}

func TestAPassedPromptThatLingersNeverRunsAgain(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	pay := countingTool("pay", new(atomic.Int32))
	h := r.startWith(approvingPay, host.Options{Tools: pay})
	keeltest.Await[events.ApprovalRequested](t, r.follow(r.prompt(keel.Prompt{Text: "pay {}"}))) // No purge gets past it.
	deleted := r.say("", "deleted").Session
	for _, session := range []string{deleted, r.say("", "expired").Session, r.say("named", "one").Session, r.say("named", "two").Session} {
		r.session(session)
	}
	require.NoError(t, h.Close())

	backlog, err := kv.New(r.bus()).Backlog(r.ctx)
	require.NoError(t, err)
	assert.EqualValues(t, 1, backlog.Prompts["default"])
	assert.Empty(t, r.runs(keel.Filter{Status: events.StatusQueued}))
	require.NoError(t, r.client.DeleteSession(r.ctx, "", deleted))
	erased, err := r.client.Prune(r.ctx, time.Now().Add(time.Hour))
	require.NoError(t, err)
	assert.Equal(t, 3, erased)
	r.awaitMessages(bus.PromptStream, 1)

	require.NoError(t, r.stream(bus.PromptStream).DeleteConsumer(r.ctx, "keel-prompts-default")) // All that is left comes again.
	r.start(2, approvingPay, pay...)
	assert.Equal(t, "one,two,three", r.say("named", "three").Output)
	assert.Len(t, r.model.Requests(), 6)
}

func TestPassedPromptsDoNotCountAgainstTheBacklog(t *testing.T) {
	r := newRig(t, echo)
	r.start(2, oneAgent+"    max_backlog: 2\n")
	for range 10 {
		r.prompt(keel.Prompt{Session: "s", Text: "first"})
		assert.Equal(t, "second", r.say("s", "second").Output)
		r.session("s")
	}
}

func TestAWaitingRunPinsNothingInTheInbox(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, callsOrListsPrompts)
		var paid atomic.Int32
		config := shortLived + approvingPay + "    max_backlog: 2\n"
		r.start(2, config, countingTool("pay", &paid)...)
		unnamed, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "pay {}"})
		require.NoError(t, err)
		named := r.prompt(keel.Prompt{Session: "s", Text: "pay {}"})
		r.prompt(keel.Prompt{Session: "deleted", Text: "pay {}"})
		r.awaitEmptyInbox()
		r.awaitMessages(bus.LongRunStream, 3)
		r.awaitApprovals(3)
		assert.Len(t, r.runs(keel.Filter{Status: events.StatusWaiting}), 3)

		// A prompt that is queued stays, and those behind it go all the same.
		queued := r.prompt(keel.Prompt{Session: "s", Text: "queued"})
		assert.ErrorContains(t, r.say("s", "over").Error, "max_backlog")
		r.say("", "passed")
		r.prompt(keel.Prompt{Text: "pay {}"})
		r.awaitMessages(bus.LongRunStream, 4)
		r.awaitMessages(bus.PromptStream, 1)
		backlog, err := kv.New(r.bus()).Backlog(r.ctx)
		require.NoError(t, err)
		assert.EqualValues(t, 5, backlog.Prompts["default"])

		require.NoError(t, r.client.DeleteSession(r.ctx, "", "deleted"))
		for _, waiting := range r.awaitApprovals(3) {
			require.NoError(t, r.client.Approve(r.ctx, waiting.Run, keel.Verdict{}))
		}
		r.collect(named)
		assert.Equal(t, "pay {},queued", r.collect(queued).Ended().Output)
		assert.Equal(t, "pay {},more", r.say(unnamed.Session, "more").Output)
		r.awaitMessages(bus.LongRunStream, 0)
		r.awaitEmptyInbox()
		assert.EqualValues(t, 3, paid.Load())
	})
}

func TestAnEditOfSealAfterLetsAWaitingRunsPromptGo(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	r.start(1, approvingPay, countingTool("pay", new(atomic.Int32))...)
	began := time.Now()
	keeltest.Await[events.ApprovalRequested](t, r.follow(r.prompt(keel.Prompt{Text: "pay {}"})))
	r.options(shortLived+approvingPay, host.Options{}) // It writes the file.
	r.awaitEmptyInbox()
	assert.Less(t, time.Since(began), time.Minute, "by then it goes in any case")
}

func TestALostTimerIsPutBackForARunWhosePromptHasGone(t *testing.T) {
	keeltest.Heavy(t)
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, callsOrListsPrompts)
		h := r.startWith(shortLived+oneAgent, host.Options{})
		run := r.prompt(keel.Prompt{Text: `sleep {"ms":600000}`})
		r.awaitMessages("KEEL_TIMERS", 1)
		r.awaitEmptyInbox()
		require.NoError(t, h.Close())
		// The server has not restarted, so the record that this epoch was checked must go with the timer.
		require.NoError(t, r.stream("KV_KEEL_AGREED").Purge(r.ctx))
		require.NoError(t, r.stream("KEEL_TIMERS").Purge(r.ctx))
		for range 1000 { // It is no longer among the recent runs.
			_, err := r.nc.Request("keel.log.r_x.default.s.run.ended", nil, keeltest.Patience)
			require.NoError(t, err)
		}

		r.start(1, oneAgent)
		r.awaitDamageReport("had lost a timer")
		require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
		assert.Equal(t, events.StatusCancelled, r.collect(run).Ended().Status)
	})
}

// The store is set as a power cut can leave it: the purge of a prompt is on disk, and the head is not.
func TestARunThatHasLostItsPromptAndItsHeadKeepsItsTurn(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	pay := countingTool("pay", new(atomic.Int32))
	h := r.startWith(approvingPay, host.Options{Tools: pay})
	ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "pay {}"})
	require.NoError(t, err)
	keeltest.Await[events.ApprovalRequested](t, r.follow(ref.Run))
	require.NoError(t, h.Close())
	require.NoError(t, errors.Join(r.stream(bus.PromptStream).Purge(r.ctx), r.stream("KV_KEEL_SESSIONS").Purge(r.ctx)))

	r.start(1, approvingPay, pay...)
	require.NoError(t, r.client.Approve(r.ctx, ref.Run, keel.Verdict{}))
	keeltest.Eventually(t, "the turn", func() bool {
		session, _ := r.client.Session(r.ctx, "", ref.Session)
		return len(session.Turns) == 1
	})
}

// The store is set as a kill would leave it, after the record and before the head.
func TestARecordThatNoHeadNamesIsRemoved(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	_, err := r.bus().Inbox.AddLongRun(r.ctx, bus.Queued{Ref: events.RefOf("default", "s", "1")})
	require.NoError(t, err)
	r.awaitMessages(bus.LongRunStream, 0)
}

// The store is set as a power cut can leave it: a run's end is on disk, and the removal of its record is not.
func TestTheRecordOfALongRunThatHasEndedIsRemovedAtTheNextStart(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, keeltest.Server(t), echo) // One that flushes each write loses nothing, and is not checked.
	h := r.startWith(oneAgent, host.Options{})
	r.collect(r.prompt(keel.Prompt{Session: "s", ID: "1", Text: "hi"}))
	r.awaitEmptyInbox()
	require.NoError(t, h.Close())
	inbox, ended := r.bus().Inbox, bus.Queued{Ref: events.RefOf("default", "s", "1")}
	_, err := inbox.AddLongRun(r.ctx, ended)
	require.NoError(t, err)
	for range 256 { // So it is too old for the sweeper to check.
		seq, err := inbox.AddLongRun(r.ctx, ended)
		require.NoError(t, err)
		require.NoError(t, inbox.RemoveLongRun(r.ctx, ended.Ref.Run, seq))
	}

	r.start(1, oneAgent)
	r.awaitMessages(bus.LongRunStream, 0)
	assert.Len(t, r.session("s").Turns, 1)
}
