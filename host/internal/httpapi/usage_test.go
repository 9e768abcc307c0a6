package httpapi_test

import (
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
