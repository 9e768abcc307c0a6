package host_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

const refundAgents = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default: &agent
    model: main/m
    permissions: {tools: {allow: ["*"]}, subagents: {allow: [helper]}}
    auto_approve: ["*"]
    approve: [{tool: refund, when: args.amount > 100}]
  helper: *agent
`

// refundRig has a model that makes the calls in its system prompt if it has one, and otherwise those in its prompt.
type refundRig struct {
	*rig
	refunds atomic.Int32
	// down fails the model's next calls, and hang holds those that follow a result.
	down, hang atomic.Bool
}

func newRefundRig(t *testing.T) *refundRig {
	r := &refundRig{}
	r.rig = newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch {
		case r.down.Load():
			reply.Fail(http.StatusServiceUnavailable, "down")
		case r.hang.Load() && req.Results() != nil:
			<-reply.Done()
		case len(req.System) > 0 && req.Results() == nil:
			name, arguments, _ := strings.Cut(req.System[0], " ")
			reply.Call(name, arguments)
		case len(req.Results()) == 1 && strings.Contains(req.Results()[0], "did not finish"):
			name, arguments, _ := strings.Cut(req.Prompt(), " ")
			reply.Call(name, arguments)
		default:
			callsFromPrompt(req, reply)
		}
	})
	refund := tools.Func("refund", "", func(context.Context, tools.Call, struct {
		Amount int `json:"amount"`
	}) (string, error) {
		r.refunds.Add(1)
		return "refunded", nil
	})
	r.start(2, refundAgents, refund, echoTool("look", tools.Idempotent()))
	return r
}

func (r *rig) startFork(run string, f keel.Fork) string {
	ref, err := r.client.Fork(r.ctx, run, f)
	require.NoError(r.t, err)
	return ref.Run
}

// denyFork forks a run at its first step, denies the call that waits, and returns its reason.
func (r *rig) denyFork(run string, f keel.Fork) (fork, reason string) {
	f.At = 1
	fork = r.startFork(run, f)
	request := r.answer(false)
	assert.Len(r.t, request.Warnings, 1)
	r.collect(fork)
	return fork, request.Reason
}

const (
	refund70       = `refund {"amount":70}`
	helperRefund70 = `agent__helper {"task":"refund {\"amount\":70}"}`
)

func TestAForkAsksBeforeACallThatIsNotIdempotent(t *testing.T) {
	r := newRefundRig(t)
	original := r.run(keel.Prompt{Session: "s", Text: refund70 + "\nlook {}\ntodo {}"})[0].Run

	fork, reason := r.denyFork(original, keel.Fork{})
	assert.Equal(t, "this is a fork, and the original already made this call ("+original+" id0)", reason)
	assert.Equal(t, events.ToolOK, statuses(r.collect(fork))["look"])

	_, reason = r.denyFork(fork, keel.Fork{})
	assert.Contains(t, reason, "already made this call ("+original, "a fork of a fork looks back to the first run")

	_, reason = r.denyFork(original, keel.Fork{System: new(`refund {"amount":700}`)})
	assert.Regexp(t, `did not make this call; it called refund with other arguments, such as {"amount":70} .*; args.amount > 100$`, reason)

	_, reason = r.denyFork(r.run(keel.Prompt{Text: "look {}"})[0].Run, keel.Fork{System: new(refund70)})
	assert.Equal(t, "this is a fork, and the original did not make this call", reason)
	assert.EqualValues(t, 1, r.refunds.Load())

	approved := r.startFork(original, keel.Fork{At: 1})
	r.answer(true)
	r.collect(approved)
	live := r.fork(fork, keel.Fork{At: 1, Live: true})
	assert.EqualValues(t, 3, r.refunds.Load())
	r.denyFork(live[0].Run, keel.Fork{})

	require.NoError(t, r.client.DeleteSession(r.ctx, "", "s"))
	_, reason = r.denyFork(fork, keel.Fork{})
	assert.Contains(t, reason, "may have made this call")
	assert.EqualValues(t, 3, r.refunds.Load())
}

func TestAForkSaysThatItsOriginalMayYetMakeACall(t *testing.T) {
	r := newRefundRig(t)
	original := r.prompt(keel.Prompt{Text: `refund {"amount":700}`})
	r.awaitApprovals(1)
	fork := r.startFork(original, keel.Fork{At: 1})
	assert.Contains(t, keeltest.Await[events.ApprovalRequested](t, r.follow(fork)).Reason, "has not made this call so far, but has not ended")
}

func TestAForksSubAgentsAndRetriesAskToo(t *testing.T) {
	r := newRefundRig(t)
	log := r.run(keel.Prompt{Text: helperRefund70})
	original, child := log[0].Run, keeltest.All[events.ToolCall](log)[0].ChildRun
	made := "already made this call (" + child

	_, reason := r.denyFork(original, keel.Fork{})
	assert.Contains(t, reason, made)
	_, reason = r.denyFork(child, keel.Fork{})
	assert.Contains(t, reason, made)

	r.down.Store(true)
	held, live := r.fork(original, keel.Fork{At: 1}), r.fork(original, keel.Fork{At: 1, Live: true})
	r.retry(held[0].Run)
	r.down.Store(false)
	retry, err := r.client.Retry(r.ctx, held[0].Run)
	require.NoError(t, err)
	assert.Contains(t, r.answer(false).Reason, made)
	r.collect(retry.Run)
	assert.EqualValues(t, 1, r.refunds.Load())

	r.retry(live[0].Run)
	assert.EqualValues(t, 2, r.refunds.Load())
}

func TestAForkKnowsWhatTheOriginalsRetryDid(t *testing.T) {
	r := newRefundRig(t)
	r.down.Store(true)
	failed := r.run(keel.Prompt{Text: refund70})[0].Run
	r.down.Store(false)
	retry := r.retry(failed)[0].Run
	_, reason := r.denyFork(failed, keel.Fork{})
	assert.Contains(t, reason, "already made this call ("+retry)
}

func TestARetryAsksBeforeItRepeatsAnUnfinishedSubAgentsCall(t *testing.T) {
	r := newRefundRig(t)
	r.hang.Store(true)
	run := r.prompt(keel.Prompt{Text: helperRefund70})
	keeltest.Eventually(t, "the sub-agent's second step", func() bool { return len(r.model.Requests()) == 3 })
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	r.collect(run)
	r.hang.Store(false)

	retry, err := r.client.Retry(r.ctx, run)
	require.NoError(t, err)
	assert.Contains(t, r.answer(false).Reason, "this is a retry, and a sub-agent that did not finish already made this call")
	r.collect(retry.Run)
	assert.EqualValues(t, 1, r.refunds.Load())
}

func TestAForksLogDoesNotVerifyWithoutItsApproval(t *testing.T) {
	r := newRefundRig(t)
	original := r.run(keel.Prompt{Text: refund70})[0].Run
	recording := r.record(r.fork(original, keel.Fork{At: 1, Live: true})[0].Run)
	started := recording[0].Data.(events.RunStarted)

	started.Lineage = &events.Lineage{ForkOf: original}
	recording[0].Data = started
	assert.ErrorContains(t, recording.Verify(), "the loop writes approval.requested here")

	started.Lineage = nil
	recording[0].Data = started
	assert.NoError(t, recording.Verify(), "a fork that was stored with no lineage asked nobody")
}

func TestAForkWithAnIDIsMadeOnce(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	first := r.run(keel.Prompt{Session: "s", Text: "first"})[0].Run
	second := r.run(keel.Prompt{Session: "s", Text: "second"})[0].Run
	require.NoError(t, h.Close())

	type request struct {
		run  string
		fork keel.Fork
	}
	made := map[string]request{}
	for _, req := range []request{
		{first, keel.Fork{At: 1, ID: "a"}}, {second, keel.Fork{At: 1, ID: "a"}}, {second, keel.Fork{At: 1, ID: "b"}},
		{second, keel.Fork{At: 1, ID: "a", Session: "named"}},
	} {
		runs := make([]string, 6)
		var racers sync.WaitGroup
		for i := range runs {
			racers.Go(func() {
				ref, err := r.client.Fork(r.ctx, req.run, req.fork)
				assert.NoError(t, err)
				runs[i] = ref.Run
			})
		}
		racers.Wait()
		require.Len(t, slices.Compact(runs), 1)
		made[runs[0]] = req
	}
	require.Len(t, made, 4)

	r.start(1, oneAgent)
	for run, req := range made {
		r.collect(run)
		assert.Equal(t, run, r.startFork(req.run, req.fork))
	}
	assert.Len(t, r.model.Requests(), 2+len(made))
	for _, other := range []request{{second, keel.Fork{At: 1, ID: "b", Session: "named"}}, {first, keel.Fork{At: 1, ID: "a", Session: "named"}}} {
		_, err := r.client.Fork(r.ctx, other.run, other.fork)
		assert.ErrorIs(t, err, keel.ErrSessionExists)
	}
}
