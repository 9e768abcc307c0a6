package httpapi_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// jobConfig returns a config with a long job, and the result URLs that the job is given.
func jobConfig(t testing.TB) (config string, urls <-chan string) {
	given := make(chan string, 1)
	builder := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		given <- r.Header.Get("Keel-Result-Url")
		fmt.Fprint(w, r.Header)
	}))
	t.Cleanup(builder.Close)
	return fmt.Sprintf(`
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
tools:
  build: {async: true, http: {url: %q}, bind: {account: '"HIDDEN"'}}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: [build, ask_user]}}
`, builder.URL), given
}

// awaitRequests waits until a run has requested n answers.
func (r *rig) awaitRequests(run string, n int) {
	r.t.Helper()
	keeltest.Eventually(r.t, "the calls to wait", func() bool {
		waiting := r.listed(root, "/v1/unanswered", `calls.#(run=="`+run+`")#.call_id`)
		return len(waiting) == n
	})
}

func TestWhoMayAnswerWhat(t *testing.T) {
	config, urls := jobConfig(t)
	r := newRigWith(t, config, host.Options{HTTPToken: operatorToken}, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Results() != nil {
			reply.Say("Done.")
			return
		}
		reply.Call("ask_user", `{"question": "Now?"}`, "paste", `{"n": 1}`, "build", "{}")
	})
	ann, bob := r.key("acme/ann", events.CallerUser), r.key("acme/bob", events.CallerUser)
	viewer, approver := r.key("acme/viewer", events.CallerViewer), r.key("acme/approver", events.CallerApprover)
	r.refused(403, "attended", "POST /v1/agents/default/runs", `{"text": "go", "attended": true}`, ann...)
	run := r.do(202, "POST /v1/agents/default/runs", `{"text": "go", "client_tools": [{"name": "paste"}]}`, ann...).Get("run").String()
	r.awaitRequests(run, 3)
	url := <-urls
	assert.Empty(t, r.listed(bob, "/v1/unanswered", "calls.#.run"))
	assert.Equal(t, []string{"paste"}, r.listed(ann, "/v1/unanswered?kind=client", "calls.#.name"))
	r.refused(400, "question, client or job", "GET /v1/unanswered?kind=x", "", ann...)
	own := r.do(200, "GET /v1/unanswered", "", ann...)
	assert.Equal(t, "Now?", own.Get(`calls.#(kind=="question").question`).String())
	assert.JSONEq(t, `{"n": 1}`, own.Get(`calls.#(kind=="client").arguments`).Raw)
	assert.NotContains(t, own.Raw, "HIDDEN")
	assert.NotContains(t, r.raw(viewer, "/v1/unanswered"), path.Base(url))

	post := "POST /v1/runs/" + run + "/answer"
	body := func(kind string) string {
		return fmt.Sprintf(`{"call_id": %q, "output": "for the %s"}`, own.Get(`calls.#(kind=="`+kind+`").call_id`).String(), kind)
	}
	r.do(404, post, body("question"), bob...)
	r.do(403, post, body("question"), viewer...)
	r.do(403, post, body("job"), ann...)
	r.do(403, post, body("job"), approver...)
	r.do(403, post, body("client"), approver...)
	r.refused(400, "name one", post, `{"output": "x"}`, ann...)
	r.refused(400, "token", post, `{"token": "x", "output": "x"}`, ann...)
	r.do(200, post, body("question"), ann...)
	r.do(409, post, body("question"), ann...)
	r.do(200, post, `{"output": "for the client"}`, ann...)
	r.do(403, post, `{"output": "the only call left is the job"}`, ann...)
	r.do(200, "POST "+strings.TrimPrefix(url, r.url), "HIDDEN result")
	r.finish(run)

	seen := r.raw(ann, eventsOf(run))
	assert.Contains(t, seen, "for the client")
	assert.NotContains(t, seen, "HIDDEN")
	assert.NotContains(t, r.raw(viewer, eventsOf(run)), path.Base(url))
}

// tourAnswers leaves the rig with its usual config.
func (r *rig) tourAnswers() {
	withJob, urls := jobConfig(r.t)
	r.write("keel.yaml", withJob)
	defer r.write("keel.yaml", config)
	run := r.prompt("build")
	result := "POST " + strings.TrimPrefix(keeltest.Receive(r.t, "the job", urls), r.url)
	r.do(404, result+"x", "built")
	r.do(200, result, "built")
	r.do(409, result, "built")
	r.finish(run)

	run = r.prompt("ask")
	r.awaitRequests(run, 1)
	r.do(400, "GET /v1/unanswered?limit=x", "")
	answer := "POST /v1/runs/" + run + "/answer"
	r.refused(400, `needs "output"`, answer, "{}")
	r.refused(400, "not both", answer, `{"output": "a", "error": "b"}`)
	r.do(404, "POST /v1/runs/r_none/answer", `{"output": "yes"}`)
	r.do(200, answer, `{"output": "yes"}`)
	r.refused(409, "not waiting for an answer", answer, `{"output": "no"}`)
	r.finish(run)
}
