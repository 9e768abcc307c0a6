package httpapi_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAKeyAnswersItsAgentsSubagentsAndCannotPromptThem(t *testing.T) {
	r := newDesk(t, "")
	ann, approver := r.key("acme/ann", events.CallerUser, "default"), r.key("acme/pat", events.CallerApprover, "default")
	operator, bob := r.key("acme/op", events.CallerOperator, "default"), r.key("acme/bob", events.CallerUser, "default")
	feed := r.stream("/v1/events?types=approval.requested", ann...)

	// The same user's run, through an agent that these keys are not for.
	direct := r.do(202, "POST /v1/agents/billing/runs", `{"text": "tell ledger close", "caller": {"tenant": "acme", "user": "ann"}}`, root...).Get("run").String()
	hidden := keeltest.Await[events.ToolCall](t, r.host.Client().Follow(r.ctx, direct)).ChildRun
	keeltest.Eventually(t, "its call to wait", func() bool { return len(r.listed(root, "/v1/approvals", "approvals.#.run")) == 1 })
	for _, who := range []as{ann, approver} {
		r.do(404, "GET /v1/runs/"+hidden, "", who...)
		r.do(404, "POST /v1/runs/"+hidden+"/approve", "", who...)
	}

	for tool, who := range map[string]as{"close": ann, "refund": approver} {
		run := r.promptAs(ann, "", "tell billing tell ledger "+tool)
		waiting := feed.until(events.TypeApprovalRequested)[0].event
		assert.NotEqual(t, hidden, waiting.Run)
		assert.Equal(t, []string{waiting.Run}, r.listed(who, "/v1/approvals", "approvals.#.run"))
		assert.Empty(t, r.listed(bob, "/v1/approvals", "approvals.#.run"))
		r.do(404, "POST /v1/runs/"+waiting.Run+"/approve", "", bob...)
		r.do(200, "POST /v1/runs/"+waiting.Run+"/approve", "", who...)
		assert.Equal(t, events.StatusCompleted, r.finish(run).Ended().Status)

		seen := r.raw(ann, eventsOf(waiting.Run))
		assert.Contains(t, seen, `"status":"ok"`)
		assert.NotContains(t, seen, "HIDDEN")
		r.refused(403, "not for the agent", "POST /v1/runs/"+waiting.Run+"/fork", `{"at": 1}`, operator...)
	}
	r.refused(403, "not for the agent", "POST /v1/agents/ledger/runs", "close", ann...)
	r.refused(403, "not for the agent", "GET /v1/agents/ledger/sessions", "", ann...)
}

func TestAUserIsToldRoughlyWhyARunFailed(t *testing.T) {
	r := newDesk(t, "")
	ann := r.addKey(keel.Key{Name: "web", Tenant: "acme", Role: events.CallerUser, ForUsers: true})
	busy := r.do(202, "POST /v1/agents/ledger/runs", `{"text": "close", "session": "busy"}`, ann...).Get("run").String()
	keeltest.Await[events.ApprovalRequested](t, r.host.Client().Follow(r.ctx, busy))

	for _, c := range []struct{ agent, body, want string }{
		{"ledgr", "hi", "there is no such agent"},
		{"ledger", `{"text": "hi", "session": "busy"}`, "the session is busy"},
		{"default", "finish length", "the answer was cut off"},
		{"default", "finish content_filter", "filtered or refused"},
		{"default", `{"text": "hi", "skill": "HIDDEN"}`, "the agent has no such skill"},
		{"default", `{"text": "hi", "model": "HIDDEN"}`, "there is no such model"},
		{"default", `{"text": "hi", "output_schema": {"type": "HIDDEN"}}`, "not a valid JSON Schema"},
		{"default", `{"text": "hi", "output_schema": {"const": "HIDDEN"}}`, "the answer is not valid against"},
		{"default", "fail", "the model gave no answer"},
	} {
		run := r.do(202, "POST /v1/agents/"+c.agent+"/runs", c.body, ann...).Get("run").String()
		r.finish(run)
		for _, path := range []string{eventsOf(run), "/v1/runs/" + run} {
			seen := r.raw(ann, path)
			assert.Contains(t, seen, c.want)
			assert.NotContains(t, seen, "HIDDEN")
		}
	}
}

func TestAUsersPromptCannotPassForAForkOrARetry(t *testing.T) {
	const post = "POST /v1/agents/ledger/runs"
	r := newDesk(t, "")
	ann := r.key("acme/ann", events.CallerUser)
	for _, id := range []string{"fork:1", "retry:1"} {
		r.refused(400, "forks and retries", post, `{"text": "hi", "id": "`+id+`"}`, ann...)
		r.refused(400, "forks and retries", post, "hi", ann.with("Idempotency-Key", id)...)
	}
	r.do(202, post, `{"text": "hi", "id": "retry-1"}`, ann...)
}
