package doors_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

const promptAndWait = "POST /v1/agents/default/runs?wait=true"

func awaited(t *testing.T, resp doortest.Response, status int) gjson.Result {
	t.Helper()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Equal(t, status, resp.StatusCode, "%s", body)
	assert.NotContains(t, string(body), "HIDDEN")
	return gjson.ParseBytes(body)
}

func TestAPromptCanWaitForItsRun(t *testing.T) {
	t.Parallel()
	r := doortest.New(t)
	ann := r.Key(events.CallerUser, "ann")

	t.Run("to its end", func(t *testing.T) {
		for prompt, want := range map[string]string{"hello there": "hello there", "call lookup": "Done.", "delegate call lookup": "Done."} {
			resp := r.Send(ann, promptAndWait, fmt.Sprintf(`{"text": %q}`, prompt))
			end := awaited(t, resp, http.StatusOK)
			assert.Equal(t, []string{"completed", want}, []string{end.Get("status").Str, end.Get("output").Str})
			assert.Equal(t, "/v1/runs/"+end.Get("run").Str, resp.Header.Get("Location"))
		}
		assert.Equal(t, "provider", awaited(t, r.Send(ann, promptAndWait, `{"text": "fail"}`), http.StatusOK).Get("error.source").Str)
	})
	t.Run("until it waits, and then again", func(t *testing.T) {
		for prompt, kind := range map[string]string{"call close": "approval", "delegate call close": "approval", "call ask_user": "question", "call locate": "client"} {
			body := fmt.Sprintf(`{"text": %q, "id": "once", "session": %[1]q}`, prompt)
			paused := awaited(t, r.Send(ann, promptAndWait, body), http.StatusAccepted)
			wait := paused.Get("waiting_for.0")
			require.Equal(t, []string{"waiting", kind}, []string{paused.Get("status").Str, wait.Get("kind").Str}, paused.Raw)

			verb, reply := "answer", fmt.Sprintf(`{"call_id": %s, "output": "red"}`, wait.Get("call_id").Raw)
			if kind == "approval" {
				verb, reply = "approve", fmt.Sprintf(`{"call_id": %s}`, wait.Get("call_id").Raw)
			}
			awaited(t, r.Send(ann, "POST /v1/runs/"+wait.Get("run").Str+"/"+verb, reply), http.StatusOK)
			assert.Equal(t, paused.Get("run").Str, awaited(t, r.Send(ann, promptAndWait, body), http.StatusOK).Get("run").Str)
		}
	})
	t.Run("behind a run that waits", func(t *testing.T) {
		first := awaited(t, r.Send(ann, promptAndWait, `{"text": "call refund", "session": "s"}`), http.StatusAccepted)
		second := awaited(t, r.Send(ann, promptAndWait, `{"text": "hi", "session": "s"}`), http.StatusAccepted)
		assert.Equal(t, "queued", second.Get("status").Str)
		assert.JSONEq(t, fmt.Sprintf(`[{"kind": "run", "run": %s}]`, first.Get("run").Raw), second.Get("waiting_for").Raw)
	})
	t.Run("only if it says true", func(t *testing.T) {
		assert.False(t, awaited(t, r.Send(ann, "POST /v1/agents/default/runs?wait=false", `{"text": "hi"}`), http.StatusAccepted).Get("status").Exists())
		assert.Contains(t, awaited(t, r.Send(ann, "POST /v1/agents/default/runs?wait=30", `{"text": "hi"}`), http.StatusBadRequest).Raw, "true or false")
	})
}

func TestAWaitReportsASubagentsSleep(t *testing.T) {
	t.Parallel()
	r := doortest.New(t, doortest.Options{
		Config: "  boss: {model: main/m, permissions: {subagents: {allow: [sleeper]}}}\n  sleeper: {model: main/m, permissions: {tools: {allow: [sleep]}}}\n",
		Model: func(req keeltest.Request, reply *keeltest.Reply) {
			if req.Prompt() == "rest" {
				reply.Call("sleep", `{"ms": 3600000}`)
			} else {
				reply.Call("agent__sleeper", `{"task": "rest"}`)
			}
		},
	})
	paused := awaited(t, r.Send(r.Token, "POST /v1/agents/boss/runs?wait=true", `{"text": "hi"}`), http.StatusAccepted)
	assert.Equal(t, "time", paused.Get("waiting_for.0.kind").Str)
	assert.NotEqual(t, paused.Get("run").Str, paused.Get("waiting_for.0.run").Str)
}

func TestAWaitThatAStopCutsShortNamesItsRun(t *testing.T) {
	t.Parallel()
	r := doortest.New(t)
	req, answer := httptest.NewRequest(http.MethodPost, "/v1/agents/default/runs?wait=true", strings.NewReader("hang")), httptest.NewRecorder()
	req.Header.Set("Authorization", "Bearer "+r.Token)
	answered, api := make(chan struct{}), r.Host.Handler()
	go func() { api.ServeHTTP(answer, req); close(answered) }()
	keeltest.Eventually(t, "the model's call", func() bool { return len(r.Model.Requests()) > 0 })
	r.Restart()
	keeltest.Receive(t, "the answer", answered)
	run := awaited(t, doortest.Response{StatusCode: answer.Code, Header: answer.Header(), Body: io.NopCloser(answer.Body)}, http.StatusAccepted).Get("run").Str
	r.Release()
	assert.Equal(t, "Wait no more.", r.Finish(run).Ended().Output)
}

func TestAWaitReportsALongJob(t *testing.T) {
	t.Parallel()
	build := tools.Func("build", "Builds.", func(context.Context, tools.Call, struct {
		Amount int `json:"amount"`
	}) (string, error) {
		return "", nil
	}, tools.Async())
	r := doortest.New(t, doortest.Options{
		Config: "  builder: {model: main/m, permissions: {tools: {allow: [build]}}}\n", Host: host.Options{Tools: []tools.Tool{build}},
	})
	paused := awaited(t, r.Send(r.Key(events.CallerUser, "ann"), "POST /v1/agents/builder/runs?wait=true", `{"text": "call build"}`), http.StatusAccepted)
	assert.Equal(t, []string{"job", "build"}, []string{paused.Get("waiting_for.0.kind").Str, paused.Get("waiting_for.0.name").Str})
}
