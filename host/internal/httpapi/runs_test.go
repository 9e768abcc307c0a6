package httpapi_test

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAnIdempotencyKeyIsThePromptsID(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	const post, trace = "POST /v1/agents/default/runs", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	first := r.do(202, post, "hi", "Idempotency-Key", "k1", "traceparent", trace)
	log := r.finish(first.Get("run").String())
	assert.Equal(t, "k1", keeltest.All[events.RunStarted](log)[0].PromptID)
	assert.Contains(t, log[0].TraceParent, trace[:35])

	assert.Equal(t, first, r.do(202, post, "hi", "Idempotency-Key", `"k1"`))
	assert.Equal(t, first, r.do(202, post, "\uFEFF"+`{"text": "hi", "id": "k1"}`, "Content-Type", "application/json; charset=utf-8"))
	r.refused(400, "only one", post, `{"text": "hi", "id": "k2"}`, "Idempotency-Key", "k1")
	r.refused(400, "shorter", post, "hi", "Idempotency-Key", strings.Repeat("k", 2000))
	r.refused(400, "not JSON", post, `{"text": "hi",}`, "Content-Type", "application/json")
	r.refused(400, "empty", post, "")
	assert.Len(t, r.awaitRuns(1), 1)
	assert.Len(t, r.model.Requests(), 1)

	stray := r.do(202, "POST /v1/agents/nobody/runs", "hi").Get("run").String()
	assert.Contains(t, logOf(r.stream(eventsOf(stray)).rest()).Ended().Error.Message, "unknown agent")
}

// pages follows a list's cursors, and calls between after each page.
func (r *rig) pages(path, field string, between func(page []string)) (all []string) {
	for cursor := ""; ; {
		answer := r.do(200, "GET "+path+"&cursor="+url.QueryEscape(cursor), "")
		var page []string
		for _, item := range answer.Get(field).Array() {
			page = append(page, item.String())
		}
		all, cursor = append(all, page...), answer.Get("next").String()
		if cursor == "" {
			return all
		}
		between(page)
	}
}

func TestRunsArePagedWhileMoreArrive(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	var runs, failed []string
	for i := range 7 {
		run := r.prompt(fmt.Sprintf(`{"text": %q, "session": "s%d"}`, []string{"fail", strings.Repeat("é", 2000)}[i%2], i%3))
		runs = slices.Insert(runs, 0, run)
		if r.finish(run).Ended().Error != nil {
			failed = slices.Insert(failed, 0, run)
		}
	}
	assert.Equal(t, runs, r.pages("/v1/runs?limit=2", "runs.#.run", func([]string) { r.finish(r.prompt("newer")) }))
	assert.Equal(t, failed, r.pages("/v1/runs?limit=1&status=error&since=1h&agent=default", "runs.#.run", func([]string) {}))
	assert.Equal(t, []string{runs[2], runs[5]}, r.pages("/v1/runs?session=s1", "runs.#.run", nil))
	assert.Len(t, r.do(200, "GET /v1/runs?session=s1", "").Get("runs.1.input").String(), 1000)
	assert.Len(t, r.do(200, "GET /v1/runs/"+runs[5], "").Get("input").String(), 4000)
	for _, none := range []string{"unknown", "unknown=true", "agent=*", "agent=other", "since=2999-01-01"} {
		assert.Empty(t, r.pages("/v1/runs?"+none, "runs.#.run", nil), none)
	}
	for query, says := range map[string]string{
		"staus=error": `did you mean "status"`, "status=eror": `did you mean "error"`, "since=soon": "2h", "unknown=maybe": "true or false",
		"limit=0": "1000", "limit=1001": "1000", "cursor=e30": "next", "session=100%": "percent-encode",
	} {
		r.refused(400, says, "GET /v1/runs?"+query, "")
	}
}

func TestRunsAreSearchedSortedAndPaged(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	var runs []string
	for _, prompt := range []string{`"我想退款"`, `"fail"`, `"Refund it", "labels": {"plan": "pro"}, "caller": {"tenant": "acme", "user": "ann"}`} {
		runs = append(runs, r.prompt(`{"text": `+prompt+`}`))
		r.finish(runs[len(runs)-1])
	}
	runs = append(runs, r.prompt(`{"text": "call", "labels": {"plan": "free"}}`))
	r.stream(eventsOf(runs[3])).until(events.TypeApprovalRequested)
	tool := r.do(200, "GET /v1/approvals?label=plan=free", "").Get("approvals.0.name").String()
	require.NotEmpty(t, tool)
	assert.Empty(t, r.pages("/v1/approvals?tenant=acme", "approvals.#.run", nil))

	for query, want := range map[string][]string{
		"search=退款": {runs[0]}, "search=REFUND+it": {runs[2]}, "search=%22": nil, "tool=" + tool: {runs[3]}, "skill=none": nil, "model=none": nil,
		"status=error,waiting": {runs[3], runs[1]}, "status=error&status=waiting": {runs[3], runs[1]}, "until=2020-01-01": nil,
		"tenant=acme&user=ann&label=plan=pro": {runs[2]}, "user=bob": nil,
	} {
		assert.Equal(t, want, r.pages("/v1/runs?limit=1&"+query, "runs.#.run", func([]string) {}), query)
	}
	for _, sort := range []string{"cost", "time"} {
		whole := r.pages("/v1/runs?sort="+sort, "runs.#.run", nil)
		assert.ElementsMatch(t, runs, whole)
		assert.Equal(t, whole, r.pages("/v1/runs?limit=1&sort="+sort, "runs.#.run", func([]string) {}))
	}
	assert.Equal(t, runs[3], r.do(200, "GET /v1/runs?sort=time", "").Get("runs.3.run").String(), "it has not ended")
	for query, says := range map[string]string{
		"sort=costs": `did you mean "cost"`, "until=soon": "2h", "label=plan": "NAME=VALUE", "user=": "empty", "search=" + strings.Repeat("x", 257): "256",
	} {
		r.refused(400, says, "GET /v1/runs?"+query, "")
	}
}

func TestAnyRunIDOrPathIsAnsweredClearly(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.finish(r.prompt("hi"))
	for _, id := range []string{"*", "%3E", "a.b", "a%20b", "a%0D%0Ab", "%FF", "a%2Fb", "%2E%2E", strings.Repeat("r", 9000)} {
		for _, request := range []string{"GET /v1/runs/%s", "GET /v1/runs/%s/events", "POST /v1/runs/%s/cancel"} {
			r.refused(404, "no such run", fmt.Sprintf(request, id), "")
		}
		r.do(404, "GET /v1/skills/"+id, "")
		r.do(404, "POST /v1/triggers/"+id+"/pause", "")
		r.refused(400, "agent name", "POST /v1/agents/"+id+"/runs", "hi")
	}
	for _, request := range []string{"GET /v1", "GET /v1/", "GET /v1/nope", "GET /v1/runs/", "POST /nope", "GET /nope.txt"} {
		r.refused(404, "/openapi.yaml", request, "")
	}
	for _, request := range []string{"GET /v1/runs//events", "GET /v1/runs/x/../y", "GET //"} {
		r.refused(400, "%2F", request, "")
	}
	r.refused(405, "takes POST", "GET /v1/runs/x/cancel", "")
	resp := r.send("PUT /v1/runs", "")
	require.NoError(t, resp.Body.Close())
	assert.Equal(t, "GET, HEAD", resp.Header.Get("Allow"))
}
