package httpapi_test

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestTheOpenAPIFileHasExactlyTheRoutes(t *testing.T) {
	spec, routes := readSpec(t), httpapi.Routes()
	require.ElementsMatch(t, slices.Collect(maps.Keys(routes)), slices.Collect(maps.Keys(spec.operations)))
	for name, route := range routes {
		assert.ElementsMatch(t, route.Query, spec.query(name), name)
		security, _ := spec.at(spec.operations[name] + "/security")
		assert.Equal(t, route.Public, security.Raw == "[]", name)
	}
}

// The rig holds each answer against the file. This test also holds the file against the answers.
func TestEveryStatusInTheOpenAPIFileIsAnswered(t *testing.T) {
	address := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	stopNATS := startNATS(t, t.TempDir(), address)
	r := newRig(t, host.Options{NATS: address, NATSOptions: []nats.Option{nats.NoReconnect()}}, obey)
	for _, path := range []string{"/", "/healthz", "/readyz", "/openapi.yaml"} {
		r.do(200, "GET "+path, "")
	}
	require.NoError(t, r.stream("/v1/events").Close())
	r.do(400, "GET /v1/events?types=[", "")
	r.tourMetrics()
	r.tourControl()
	r.tourForks()
	r.tourRegistries()
	r.tourDeliveries()
	r.tourSignIn()
	r.do(200, "DELETE /v1/users/ann?dry_run=true", "")
	r.tourScores()
	r.tourBacktests()
	r.tourAnswers()
	r.tourActivity()
	r.tourQuotas()
	operator := r.tourKeys()

	stopNATS()
	require.Error(t, keeltest.Receive(t, "the host to fail", r.host.Failed()))
	r.refused(503, "closed the connection", "GET /healthz", "")
	r.do(503, "GET /readyz", "")
	r.do(503, "GET /v1/runs", "", operator...)
	assert.Empty(t, r.spec.unseen())
}

func (r *rig) tourQuotas() {
	r.do(200, "GET /v1/usage", "")
	r.do(400, "GET /v1/usage?since=soon", "")
	run := r.prompt("fail") // One that completed could not be retried, whatever the quota.
	r.finish(run)
	r.write("keel.yaml", config+"\nquotas: [{per: agent, period: month, runs: 1}]\n")
	keeltest.Eventually(r.t, "the quota to be loaded", func() bool {
		status, _ := r.try("POST /v1/agents/default/runs", `{"text": "hi"}`)
		return status == 429
	})
	r.do(429, "POST /v1/runs/"+run+"/retry", "")
	r.do(429, "POST /v1/runs/"+run+"/fork", `{"at": 1}`)
}

func (r *rig) tourDeliveries() {
	r.do(200, "GET /v1/deliveries", "")
	r.do(400, "GET /v1/deliveries?status=late", "")
	r.do(404, "GET /v1/deliveries?endpoint=none", "")
	r.do(200, "POST /v1/deliveries/retry", "")
	r.do(400, "POST /v1/deliveries/retry", `{"status": "late"}`)
	r.do(404, "POST /v1/deliveries/retry", `{"id": "msg_none"}`)

	r.write("keel.yaml", schemesConfig)
	const challenge = `{"type": "url_verification", "challenge": "c"}`
	keeltest.Eventually(r.t, "Slack's webhook to be loaded", func() bool {
		status, _ := r.try("POST /v1/hooks/slack", challenge, signedBySlack(time.Now().Unix(), challenge)...)
		return status == 200
	})
}

func (r *rig) tourSignIn() {
	body := `{"code": "` + r.do(201, "POST /v1/console/links", "").Get("code").String() + `"}`
	r.do(200, "POST /v1/console/sign-in", body)
	r.refused(401, "kctl console", "POST /v1/console/sign-in", body)
}

func (r *rig) tourMetrics() {
	r.finish(r.prompt("hi"))
	keeltest.Eventually(r.t, "the run to be counted", func() bool {
		resp := r.send("GET /metrics", "")
		defer resp.Body.Close()
		metrics, err := io.ReadAll(resp.Body)
		require.NoError(r.t, err)
		r.spec.check(resp)(metrics)
		return strings.Contains(string(metrics), `keel_runs_total{agent="default",status="completed"} 1`)
	})
}

func (r *rig) tourControl() {
	r.do(400, "POST /v1/agents/default/runs", " ")
	assert.Equal(r.t, "error", r.do(200, "POST /v1/agents/default/runs?wait=true", "fail").Get("status").String())
	waiting := r.do(202, "POST /v1/agents/default/runs?wait=true", "wait")
	assert.Equal(r.t, "event", waiting.Get("waiting_for.0.kind").String())
	r.do(200, "POST /v1/runs/"+waiting.Get("run").String()+"/cancel", "")
	r.do(413, "POST /v1/agents/default/runs", strings.Repeat("x", events.MaxPromptText+1))
	for verb, want := range map[string]events.Status{"approve": events.StatusCompleted, "deny": events.StatusCompleted, "cancel": events.StatusCancelled} {
		run := r.prompt(`{"text": "call", "session": "ann", "state": {"a": 1}, "sections": {"tone": "Short."}}`)
		s, control := r.stream(eventsOf(run)), "POST /v1/runs/"+run+"/"+verb
		s.until(events.TypeApprovalRequested)
		assert.Equal(r.t, "waiting", r.do(200, "GET /v1/runs/"+run, "").Get("status").String())
		assert.Equal(r.t, run, r.do(200, "GET "+sessions+"/ann", "").Get("active_run").String())
		call := r.do(200, "GET /v1/approvals", "").Get("approvals.0.call_id").String()

		r.refused(400, `unknown field "callid"`, control, `{"callid": "x"}`)
		r.refused(400, "by cannot be a JSON number", control, `{"by": 1}`)
		r.do(404, "POST /v1/runs/r_none/"+verb, "")
		r.do(200, control, fmt.Sprintf(`{"call_id": %q, "by": "bob", "reason": "why"}`, call))
		log := logOf(s.rest())
		assert.Equal(r.t, want, log.Ended().Status)
		assert.Equal(r.t, verb == "approve", keeltest.All[events.ToolResult](log)[0].Status == events.ToolOK)
		if verb != "cancel" { // That may be said twice.
			r.do(409, control, "")
			r.do(409, "POST /v1/runs/"+run+"/cancel", "")
		}
		r.do(204, "GET "+eventsOf(run)+"?types=llm.retry", "")
	}
	r.do(400, "GET "+eventsOf("r_none")+"?types=chunk", "")
	r.do(404, "GET "+eventsOf("r_none"), "")
	r.do(404, "GET /v1/runs/r_none", "")
	r.do(200, "GET /v1/runs?limit=1", "")
	r.do(400, "GET /v1/runs?limit=x", "")
	r.do(400, "GET /v1/approvals?limit=x", "")
	r.do(200, "GET "+sessions, "")
	r.do(400, "GET "+sessions+"?cursor=x", "")
	r.do(204, "DELETE "+sessions+"/ann", "")
	r.do(404, "DELETE "+sessions+"/ann", "")
	r.do(404, "GET "+sessions+"/ann", "")
}

func (r *rig) tourForks() {
	run := r.prompt(`{"text": "call", "session": "bob"}`)
	r.stream(eventsOf(run)).until(events.TypeApprovalRequested)
	r.do(200, "POST /v1/runs/"+run+"/approve", "")
	r.finish(run)
	path := "/v1/runs/" + run
	assert.Equal(r.t, `["user","assistant","tool"]`, r.do(200, "GET "+path+"/steps/2/request", "").Get("messages.#.role").Raw)
	for _, step := range []string{"3", "0", "x"} {
		r.do(404, "GET "+path+"/steps/"+step+"/request", "")
	}

	r.do(400, "POST "+path+"/retry", `{"model": "x"}`)
	fork := r.do(202, "POST "+path+"/fork", `{"at": 2, "model": "main/other", "system": "Be brief.", "results": {"cwd": "/elsewhere"}}`).Get("run").String()
	assert.Equal(r.t, "/elsewhere", r.finish(fork).Ended().Output)
	assert.Equal(r.t, run, r.do(200, "GET /v1/runs/"+fork, "").Get("origin.run").String())
	request := r.do(200, "GET /v1/runs/"+fork+"/steps/1/request", "")
	assert.Equal(r.t, "main/other", request.Get("model").String())
	assert.Contains(r.t, request.Get("system").Raw, "Be brief.")
	for _, body := range []string{"", `{"at": 9}`, `{"at": "2"}`, `{"at": 2, "results": {"none": ""}}`} {
		r.do(400, "POST "+path+"/fork", body)
	}
	r.do(409, "POST "+path+"/fork", `{"at": 1, "session": "bob"}`)
	r.do(404, "POST /v1/runs/r_none/fork", `{"at": 1}`)
	r.refused(400, `unknown model "absent"`, "POST "+path+"/fork", `{"at": 1, "model": "absent"}`)
	r.refused(400, "does not name the model", "POST /v1/agents/default/runs", `{"text": "hi", "model": "absent"}`)
	preview := r.do(200, "GET /v1/runs/"+fork+"/fork", "")
	assert.Equal(r.t, "main/other", preview.Get("model").Str)
	assert.Equal(r.t, "Be brief.", preview.Get("system").Str)
	r.do(404, "GET /v1/runs/r_none/fork", "")
	assert.Equal(r.t, fork, r.do(200, "GET /v1/runs?origin="+run, "").Get("runs.0.run").Str)

	failed := r.prompt("fail")
	r.finish(failed)
	retry := r.do(202, "POST /v1/runs/"+failed+"/retry", "").Get("run").String()
	r.finish(retry)
	assert.Equal(r.t, failed, r.do(200, "GET /v1/runs/"+retry, "").Get("origin.run").String())
	r.refused(409, "completed", "POST "+path+"/retry", "")
	r.do(404, "POST /v1/runs/r_none/retry", "")
}

func (r *rig) tourRegistries() {
	assert.Equal(r.t, `["default"]`, r.do(200, "GET /v1/agents", "").Get("agents.#.name").Raw)
	assert.Equal(r.t, `["hooks"]`, r.do(200, "GET /v1/skills?trigger=event", "").Get("skills.#.id").Raw)
	assert.Equal(r.t, `[]`, r.do(200, "GET /v1/skills?tag=none", "").Get("skills").Raw)
	r.do(400, "GET /v1/skills?trigger=x", "")
	assert.Equal(r.t, "Read it.", r.do(200, "GET /v1/skills/hooks", "").Get("body").String())
	r.refused(404, "hooks", "GET /v1/skills/hoks", "")
	for _, verb := range []string{"pause", "resume"} {
		r.do(204, "POST /v1/triggers/hooks/"+verb, "")
		assert.Equal(r.t, verb == "pause", r.do(200, "GET /v1/triggers", "").Get("triggers.0.paused").Bool())
		r.do(404, "POST /v1/triggers/none/"+verb, "")
	}
	r.do(202, "POST /v1/events/shop.shipments.1", "{}")
	r.do(400, "POST /v1/events/shop.shipments.1", "")
	r.do(403, "POST /v1/events/shop.orders", "{}")
	r.do(202, "POST /v1/hooks/github", "{}", gitHub("1", "ping", "{}")...)
	r.do(401, "POST /v1/hooks/github", "{}")
	r.do(404, "POST /v1/hooks/none", "{}")
}
