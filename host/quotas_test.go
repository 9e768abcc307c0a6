package host_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// callTokens is what each of the test model's answers consumes.
const callTokens = 110

func (r *rig) usage(by keel.UsageBy) (lines []string) {
	totals, err := r.client.Usage(r.ctx, keel.UsageFilter{By: by})
	require.NoError(r.t, err)
	for _, t := range totals {
		lines = append(lines, fmt.Sprintf("%s/%s%s%s: %d runs, %d calls", t.Tenant, t.User, t.Agent, t.Model, t.Runs, t.Tokens/callTokens))
	}
	return lines
}

func (r *rig) verified(log keeltest.Log) events.RunEnded {
	recording, err := r.client.Record(r.ctx, log[0].Run)
	require.NoError(r.t, err)
	require.NoError(r.t, recording.Verify())
	return log.Ended()
}

func withSubagents(config string) string {
	return strings.Replace(config, "{tools:", `{subagents: {allow: ["*"]}, tools:`, 1)
}

func TestUsageCountsEachCallOnceAndOutlivesItsRun(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(2, withSubagents(oneAgent))
	ann := r.as(acmeAnn)
	parent := ann.run(keel.Prompt{Session: "s", Text: `agent__default {"task":"sleep {\"ms\":1}"}`})
	require.Equal(t, 4*callTokens, parent.Ended().Usage.Input+parent.Ended().Usage.Output)
	first := r.as(globexAnn).run(keel.Prompt{Text: `sleep {"ms":1}`})
	r.collect(r.startFork(first[0].Run, keel.Fork{At: 2}))
	r.run(keel.Prompt{}) // It is refused.

	want := []string{"acme/ann: 2 runs, 4 calls", "globex/ann: 2 runs, 3 calls"}
	assert.Equal(t, want, r.usage(keel.ByUser))
	require.NoError(t, ann.client.DeleteSession(r.ctx, "", "s"))
	assert.Equal(t, want, r.usage(keel.ByUser))
	r.as(acmeBob).run(keel.Prompt{Text: `sleep {"ms":1}`})
	erased, err := r.client.Prune(r.ctx, time.Now())
	require.NoError(t, err)
	require.Positive(t, erased)
	assert.Equal(t, []string{"/main/m: 5 runs, 9 calls"}, r.usage(keel.ByModel))

	require.NoError(t, kv.New(r.bus()).ForgetUsage(r.ctx, acmeAnn.Owner()))
	assert.Equal(t, []string{"acme/: 2 runs, 4 calls", "acme/bob: 1 runs, 2 calls", want[1]}, r.usage(keel.ByUser))
}

func TestABurstStaysWithinAQuotaOfRuns(t *testing.T) {
	r := newRig(t, echo)
	r.start(2, oneAgent+"quotas: [{per: user, period: month, runs: 3}, {per: tenant, period: month, runs: 5}]\n")
	burst := func(caller events.Caller) (completed []string, refused string) {
		var runs []string
		for i := range 12 {
			runs = append(runs, r.as(caller).prompt(keel.Prompt{ID: fmt.Sprint(i), Text: "hi"}))
		}
		for i, run := range runs {
			ended := r.verified(r.collect(run))
			if ended.Status == events.StatusCompleted {
				completed = append(completed, fmt.Sprint(i))
				continue
			}
			refused = run
			assert.Equal(t, events.StatusOverBudget, ended.Status)
			assert.Equal(t, "runs", ended.Spent)
			assert.True(t, ended.Quota.Resets.After(time.Now()))
		}
		return completed, refused
	}
	anns, refused := burst(acmeAnn)
	require.Len(t, anns, 3)
	bobs, _ := burst(acmeBob)
	assert.Len(t, bobs, 2, "what is left of the tenant's, which ann's refused prompts did not take")
	operators, _ := burst(noCaller)
	assert.Len(t, operators, 12)
	assert.Equal(t, events.StatusCompleted, r.as(acmeAnn).run(keel.Prompt{ID: anns[0], Text: "hi"}).Ended().Status, "a repeat")
	assert.Equal(t, []string{"/: 12 runs, 12 calls", "acme/: 5 runs, 5 calls"}, r.usage(keel.ByTenant))

	r.write("keel.yaml", strings.ReplaceAll(oneAgent, "$MODEL", r.model.URL)+"quotas: [{per: user, period: month, runs: 4}]\n")
	retry, err := r.client.Retry(r.ctx, refused)
	require.NoError(t, err)
	assert.Equal(t, "hi", r.collect(retry.Run).Ended().Output, "the quota was raised")
	assert.Equal(t, events.StatusOverBudget, r.as(acmeAnn).run(keel.Prompt{Text: "hi"}).Ended().Status)
}

func TestAPromptThatIsSentAgainAfterADeleteCounts(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent+"quotas: [{per: user, period: month, runs: 2}]\n")
	ann := r.as(acmeAnn)
	for _, want := range []events.Status{events.StatusCompleted, events.StatusCompleted, events.StatusOverBudget} {
		assert.Equal(t, want, ann.run(keel.Prompt{Session: "s", ID: "1", Text: "hi"}).Ended().Status)
		require.NoError(t, ann.client.DeleteSession(r.ctx, "", "s"))
	}
}

func TestARunUnderWayEndsAtAQuotaOfTokens(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Call("work", "{}") })
	config := oneAgent + "quotas: [{per: user, period: month, tokens: 300}]\n"
	opts := host.Options{Tools: []tools.Tool{echoTool("work")}}
	first, ann := r.startWith(config, opts), r.as(acmeAnn)
	ended := r.verified(ann.run(keel.Prompt{Session: "s", Text: "go"}))
	assert.Equal(t, events.StatusOverBudget, ended.Status)
	assert.Equal(t, "tokens", ended.Quota.Limit)
	assert.Len(t, r.model.Requests(), 3)

	require.NoError(t, ann.client.DeleteSession(r.ctx, "", "s"))
	require.NoError(t, first.Close())
	r.startWith(config, opts)
	assert.Equal(t, events.StatusOverBudget, ann.run(keel.Prompt{Text: "go"}).Ended().Status)
	assert.Len(t, r.model.Requests(), 3, "neither the delete nor the restart gave anything back")
}

func TestAnAgentsQuotaCountsItsSubagents(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "go" {
			reply.Call("agent__other", `{"task":"help"}`)
		} else {
			reply.Say("ok")
		}
	})
	r.start(2, withSubagents(oneAgent)+"  other: {model: main/m}\nquotas: [{per: agent, period: month, tokens: 200}]\n")
	assert.Equal(t, events.StatusOverBudget, r.verified(r.run(keel.Prompt{Text: "go"})).Status)
	assert.Equal(t, []string{"/default: 1 runs, 1 calls", "/other: 1 runs, 1 calls"}, r.usage(keel.ByAgent))
}

func TestAQuotaInDollarsNeedsAPrice(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent+"models: {dear: {provider: main, id: dear, price: {input: 10000, output: 0}}}\nquotas: [{per: tenant, period: month, dollars: 1}]\n")
	ann := r.as(acmeAnn)
	assert.Contains(t, r.verified(ann.run(keel.Prompt{Text: "hi"})).Error.Message, "needs the price of main/m")
	assert.Equal(t, events.StatusCompleted, ann.run(keel.Prompt{Text: "hi", Model: "dear"}).Ended().Status)
	assert.Equal(t, "dollars", ann.run(keel.Prompt{Text: "hi", Model: "dear"}).Ended().Spent)
	assert.Len(t, r.model.Requests(), 1)
}

func TestAnotherTenantHasTheNextFreeSlot(t *testing.T) {
	keeltest.Heavy(t)
	r := newRig(t, calling("work", "{}"))
	working, release := make(chan string), make(chan struct{})
	var over atomic.Bool
	work := tool("work", func(_ context.Context, call tools.Call) (string, error) {
		if !over.Load() {
			working <- call.Session
			<-release
		}
		return "done", nil
	})
	r.start(2, oneAgent+"    max_running: 1\n", work)
	queue := func(caller events.Caller, session string) {
		ref, err := r.client.For(caller).Prompt(r.ctx, "", keel.Prompt{Session: session, Text: "go"})
		require.NoError(t, err)
		keeltest.Eventually(t, "its ticket", func() bool {
			has, err := r.bus().Queues.HasTicket(r.ctx, ref)
			return has && err == nil
		})
	}
	for i := range 4 {
		queue(acmeAnn, fmt.Sprint("a", i))
	}
	order := []string{keeltest.Receive(t, "the first run", working)}
	for range 2000 {
		r.as(acmeBob).prompt(keel.Prompt{Text: "go"})
	}
	queue(globexAnn, "g0")
	queue(globexAnn, "g1")
	for range 5 {
		release <- struct{}{}
		order = append(order, keeltest.Receive(t, "the next run", working))
	}
	over.Store(true)
	close(release)
	assert.Equal(t, []string{"a0", "g0", "a1", "g1", "a2", "a3"}, order)
}

func TestAnotherTenantOvertakesABurstThatNamesItsSessions(t *testing.T) {
	keeltest.Heavy(t)
	r := newRig(t, echo)
	r.start(1, oneAgent+"    max_running: 1\n")
	const burst = 3000
	publish := func(tenant, session, id string) {
		require.NoError(t, r.nc.Publish("keel.prompt.default", fmt.Appendf(nil, `{"id": %q, "text": "hi", "session": %q, "caller": {"tenant": %q}}`, id, session, tenant)))
	}
	ended := r.subscribe("keel.run.default.globex=FF=FFs.*.run.ended")
	for i := range burst {
		publish("acme", fmt.Sprint("s", i), "1")
		if i%1000 == 0 {
			require.NoError(t, r.nc.Flush())
		}
	}
	publish("globex", "s", "1")
	ended()
	unrouted := 0
	for _, err := range r.bus().Streams.Scan(r.ctx, bus.PromptStream, "keel.prompt.default", 0) {
		require.NoError(t, err)
		unrouted++
	}
	assert.Positive(t, unrouted, "it waited for the whole burst")
}
