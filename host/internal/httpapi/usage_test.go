package httpapi_test

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAPromptPastAQuotaGets429(t *testing.T) {
	r := newRigWith(t, config+"\nquotas: [{per: tenant, period: month, runs: 2}]\n", host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("ok") })
	const post = "POST /v1/agents/default/runs"
	ann, bob, other := r.key("acme/ann", events.CallerUser), r.key("acme/bob", events.CallerUser), r.key("globex/cy", events.CallerUser)
	first := r.do(202, post, `{"text": "hi", "id": "1"}`, ann...).Get("run").Str
	second := r.promptAs(bob, "", "hi")
	refused := r.send(post, `{"text": "hi"}`, ann...)
	defer refused.Body.Close()
	assert.Equal(t, 429, refused.StatusCode, "whether or not the others have started")
	wait, err := strconv.Atoi(refused.Header.Get("Retry-After"))
	require.NoError(t, err)
	assert.Equal(t, 1, time.Now().Add(time.Duration(wait)*time.Second).UTC().Day())
	for _, run := range []string{first, second, r.promptAs(other, "", "hi")} {
		assert.Equal(t, events.StatusCompleted, r.finish(run).Ended().Status)
	}
	assert.Equal(t, first, r.do(202, post, `{"text": "hi", "id": "1"}`, ann...).Get("run").Str, "a repeat")
	r.refused(429, "tenant's quota of runs", "POST /v1/runs/"+first+"/fork", `{"at": 1}`, r.key("acme/op", events.CallerOperator)...)

	viewer := r.key("acme/vi", events.CallerViewer)
	assert.Equal(t, []string{"ann"}, r.listed(ann, "/v1/usage?by=user", "usage.#.user"))
	assert.Equal(t, []string{"ann", "bob"}, r.listed(viewer, "/v1/usage?by=user&since=1d", "usage.#.user"))
	assert.Empty(t, r.listed(viewer, "/v1/usage?tenant=globex", "usage.#.agent"))
	assert.EqualValues(t, 220, r.do(200, "GET /v1/usage?by=day", "", viewer...).Get("usage.0.tokens").Int())
	r.refused(403, "by model", "GET /v1/usage?by=model", "", ann...)
	r.refused(400, "tenant, user, agent", "GET /v1/usage?by=team", "", viewer...)
}

func TestOnlyARepeatedForkOrRetryPassesAQuota(t *testing.T) {
	r := newRigWith(t, config+"\nquotas: [{per: tenant, period: month, runs: 4}]\n", host.Options{}, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "fail" {
			reply.Fail(400, "no")
		} else {
			reply.Say("ok")
		}
	})
	op := r.key("acme/op", events.CallerOperator)
	withKey := func(key string) []string { return slices.Concat(op, []string{"Idempotency-Key", key}) }
	start := func(request, body, key string) string {
		run := r.do(202, request, body, withKey(key)...).Get("run").Str
		r.finish(run)
		return run
	}
	const post = "POST /v1/agents/default/runs"
	first := start(post, `{"text": "hi"}`, "1")
	fork := "POST /v1/runs/" + first + "/fork"
	retry := "POST /v1/runs/" + start(post, `{"text": "fail"}`, "2") + "/retry"
	retried := start(retry, "", "r") // It fails too.
	forked := start(fork, `{"at": 1}`, "f")

	r.refused(429, "quota of runs", fork, `{"at": 1}`, withKey("new")...)
	r.refused(429, "quota of runs", retry, "", withKey("new")...)
	assert.Equal(t, forked, start(fork, `{"at": 1}`, "f"))
	assert.Equal(t, retried, start(retry, "", "r"))
}

func TestDeletingASessionDoesNotMakeItsPromptFree(t *testing.T) {
	r := newRigWith(t, config+"\nquotas: [{per: user, period: month, runs: 2}]\n", host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("ok") })
	const post, prompt = "POST /v1/agents/default/runs", `{"text": "hi", "session": "s", "id": "1"}`
	ann := r.key("acme/ann", events.CallerUser)
	for range 2 {
		assert.Equal(t, events.StatusCompleted, r.finish(r.do(202, post, prompt, ann...).Get("run").Str).Ended().Status)
		r.do(204, "DELETE /v1/agents/default/sessions/s", "", ann...)
	}
	r.refused(429, "quota of runs", post, prompt, ann...)
}
