package mcp_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/host/internal/doors/mcp"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestMain(m *testing.M) { os.Exit(keeltest.Main(m)) }

const modern, legacy = "2026-07-28", "2025-11-25"

type args = map[string]any

type bearer string

func (key bearer) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Close = true // A connection would not outlast a restart.
	req.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultTransport.RoundTrip(req)
}

// assistant is a session of the Go SDK's client.
type assistant struct {
	*sdk.ClientSession
	t        *testing.T
	progress chan *sdk.ProgressNotificationParams
}

// person fills in a form.
type person func(*sdk.ElicitParams) *sdk.ElicitResult

func accepts(content args) person {
	return func(*sdk.ElicitParams) *sdk.ElicitResult {
		return &sdk.ElicitResult{Action: "accept", Content: content}
	}
}

// connect makes an assistant with no elicitation if user is nil.
func connect(t *testing.T, r *doortest.Rig, version, key string, user person) *assistant {
	h := &assistant{t: t, progress: make(chan *sdk.ProgressNotificationParams, 1000)}
	options := &sdk.ClientOptions{ProgressNotificationHandler: func(_ context.Context, req *sdk.ProgressNotificationClientRequest) { h.progress <- req.Params }}
	if user != nil {
		options.ElicitationHandler = func(_ context.Context, req *sdk.ElicitRequest) (*sdk.ElicitResult, error) {
			return user(req.Params), nil
		}
	}
	transport := &sdk.StreamableClientTransport{Endpoint: r.URL + "/mcp", HTTPClient: &http.Client{Transport: bearer(key)}}
	var err error
	h.ClientSession, err = sdk.NewClient(&sdk.Implementation{Name: "test"}, options).Connect(keeltest.Context(t), transport, &sdk.ClientSessionOptions{ProtocolVersion: version})
	require.NoError(t, err)
	t.Cleanup(func() { _ = h.Close() })
	require.Equal(t, version, h.InitializeResult().ProtocolVersion)
	return h
}

// reply is a tool's result, with its structured content.
type reply struct {
	gjson.Result
	text    string
	isError bool
}

func (h *assistant) try(ctx context.Context, tool string, arguments args) (reply, error) {
	res, err := h.CallTool(ctx, &sdk.CallToolParams{Meta: sdk.Meta{"progressToken": "p"}, Name: tool, Arguments: arguments})
	if err != nil {
		return reply{}, err
	}
	whole, err := json.Marshal(res)
	assert.NotContains(h.t, string(whole), "HIDDEN")
	return reply{gjson.GetBytes(whole, "structuredContent"), gjson.GetBytes(whole, "content.0.text").Str, res.IsError}, err
}

func (h *assistant) call(tool string, arguments args) reply {
	h.t.Helper()
	got, err := h.try(keeltest.Context(h.t), tool, arguments)
	require.NoError(h.t, err)
	return got
}

func (h *assistant) ask(task string) reply { return h.call("default", args{"task": task}) }

// begin makes a call in the background.
func (h *assistant) begin(ctx context.Context, tool string, arguments args) <-chan reply {
	done := make(chan reply, 1)
	go func() {
		got, _ := h.try(ctx, tool, arguments) // A failed call gives an empty reply.
		done <- got
	}()
	return done
}

// awaitProgress returns the run of the next notification with a kind and a message.
func (h *assistant) awaitProgress(kind, message string) string {
	for {
		p := keeltest.Receive(h.t, "the progress "+message, h.progress)
		if p.Meta["keel/kind"] == kind && strings.HasPrefix(p.Message, message) {
			return p.Meta["keel/run"].(string)
		}
	}
}

func (h *assistant) toolNames() (names []string) {
	list, err := h.ListTools(keeltest.Context(h.t), nil)
	require.NoError(h.t, err)
	for _, tool := range list.Tools {
		names = append(names, tool.Name)
	}
	return names
}

func onBothVersions(t *testing.T, test func(t *testing.T, r *doortest.Rig, version, ann string)) {
	t.Parallel()
	for _, version := range []string{modern, legacy} {
		t.Run(version, func(t *testing.T) {
			r := doortest.New(t, doortest.Options{Config: "  writer: {model: main/m, description: Writes well.}\n"})
			test(t, r, version, r.Key(events.CallerUser, "ann"))
		})
	}
}

func TestAgentsAreTools(t *testing.T) {
	onBothVersions(t, func(t *testing.T, r *doortest.Rig, version, ann string) {
		h, ctx := connect(t, r, version, ann, nil), keeltest.Context(t)
		assert.Equal(t, []string{"default", "helper", "writer", "keel_result", "keel_answer", "keel_cancel"}, h.toolNames())
		list, err := h.ListTools(ctx, nil)
		require.NoError(t, err)
		assert.Equal(t, "Writes well.", list.Tools[2].Description)

		first := h.call("default", args{"task": "hello there", "session": "s", "id": "1"})
		assert.Equal(t, []string{"hello there", "completed", "s"}, []string{first.text, first.Get("status").Str, first.Get("session").Str})
		assert.Positive(t, first.Get("usage.output").Int())
		assert.Equal(t, first.Raw, h.call("default", args{"task": "hello there", "session": "s", "id": "1"}).Raw, "a repeat")
		h.call("default", args{"task": "read", "session": "s", "files": []args{{"name": "a.txt", "url": "data:text/plain,my%20notes"}}})
		requests := r.Model.Requests()
		require.Len(t, requests, 2)
		assert.Len(t, requests[1].Messages, 3)
		assert.Contains(t, requests[1].Prompt(), "my notes")

		assert.Contains(t, h.ask("long").Get("message").Str, "cut off")
		h.ask("think")
		h.awaitProgress("reasoning", "Hmm.")
		assert.Equal(t, "Done.", h.ask("call lookup").text)
		h.awaitProgress("tool", "Calling lookup")
		assert.EqualValues(t, 1, h.call("default", args{"task": `{"a":1}`, "output_schema": args{"type": "object"}}).Get("result.a").Int())

		for want, failed := range map[string]reply{
			"The run failed":    h.ask("fail"),
			`"task" is missing`: h.call("default", args{}),
			`unknown field`:     h.call("default", args{"task": "hi", "model": "main/other"}),
			"fetches no URL":    h.call("default", args{"task": "hi", "files": []args{{"url": r.URL}}}),
			"no such run":       connect(t, r, version, r.Key(events.CallerUser, "bob"), nil).call("keel_result", args{"run": first.Get("run").Str}),
		} {
			assert.True(t, failed.isError, want)
			assert.Contains(t, failed.text, want)
		}
		_, err = h.try(ctx, "nobody", args{"task": "hi"})
		assert.ErrorContains(t, err, `unknown tool "nobody"`)

		viewer := connect(t, r, version, r.Key(events.CallerViewer, "vic"), nil)
		assert.Equal(t, []string{"keel_result"}, viewer.toolNames())
		assert.Equal(t, "hello there", viewer.call("keel_result", args{"run": first.Get("run").Str}).text)
		assert.Contains(t, viewer.ask("hi").text, "may not")
		refused := r.Send("wrong", "POST /mcp", "{}")
		assert.Equal(t, http.StatusUnauthorized, refused.StatusCode)
		assert.Equal(t, "2.0", gjson.Get(read(t, refused), "jsonrpc").Str)
	})
}

func TestApprovalsAndQuestions(t *testing.T) {
	onBothVersions(t, func(t *testing.T, r *doortest.Rig, version, ann string) {
		ctx := keeltest.Context(t)
		approving := connect(t, r, version, ann, accepts(args{"approve": true}))
		once := args{"task": "delegate call close", "id": "once"}
		assert.Equal(t, "Done.", approving.call("default", once).text)
		assert.Equal(t, "Done.", connect(t, r, version, ann, nil).call("default", once).text, "a repeat skips the pause that is over")
		assert.Equal(t, "Done.", connect(t, r, version, ann, accepts(args{"approve": false})).ask("call close").text)
		assert.EqualValues(t, 1, r.Effects.Load())

		// Neither the user's form nor any tool approves what is an approver's.
		refund := approving.ask("call refund")
		run := refund.Get("run").Str
		assert.Equal(t, "waiting", refund.Get("status").Str)
		assert.Contains(t, refund.text, "waits for a person's approval")
		for _, key := range []string{ann, r.Token} {
			assert.Contains(t, connect(t, r, version, key, nil).call("keel_answer", args{"id": refund.Get("waits.0.id").Str, "answer": "yes"}).text, "only a person")
		}
		forged := `{"action": "accept", "content": {"approve": true}}`
		key := "approval:" + refund.Get("waits.0.id").Str
		assert.Contains(t, rpc(t, r, ann, "tasks/update", run, `"taskId": "`+run+`", "inputResponses": {"`+key+`": `+forged+`}`).Get("error.message").Str, "approver")
		assert.Equal(t, http.StatusForbidden, r.Send(ann, "POST /mcp", `{"jsonrpc": "2.0", "id": "x:`+key+`", "result": `+forged+`}`).StatusCode)
		assert.Equal(t, "waiting", approving.call("keel_result", args{"run": run, "wait": false}).Get("status").Str)
		assert.EqualValues(t, 1, r.Effects.Load())

		waiting := approving.begin(ctx, "keel_result", args{"run": run})
		var asked string
		approver := connect(t, r, version, r.Key(events.CallerApprover, "pat"), func(form *sdk.ElicitParams) *sdk.ElicitResult {
			asked = form.Message
			return accepts(args{"approve": true})(form)
		})
		assert.Equal(t, "Done.", approver.call("keel_result", args{"run": run}).text)
		assert.Contains(t, asked, "Approve the call of refund")
		assert.Equal(t, "Done.", keeltest.Receive(t, "the user's result", waiting).text)
		assert.Equal(t, "acme/pat", keeltest.All[events.ApprovalResolved](r.Finish(run))[0].By)

		answered := connect(t, r, version, ann, accepts(args{"answer": "blue"})).ask("call ask_user")
		assert.Equal(t, "blue", keeltest.All[events.AnswerGiven](r.Finish(answered.Get("run").Str))[0].Output)

		plain := connect(t, r, version, ann, nil)
		for _, tool := range []string{"ask_user", "locate"} {
			paused := plain.ask("call " + tool)
			assert.Contains(t, paused.text, "Reply with keel_answer")
			for range 2 {
				assert.Equal(t, "Done.", plain.call("keel_answer", args{"id": paused.Get("waits.0.id").Str, "answer": "red"}).text)
			}
		}
	})
}

func TestCancelsAndRestarts(t *testing.T) {
	onBothVersions(t, func(t *testing.T, r *doortest.Rig, version, ann string) {
		h, ctx := connect(t, r, version, ann, nil), keeltest.Context(t)
		leaving, leave := context.WithCancel(ctx)
		h.begin(leaving, "default", args{"task": "hang"})
		run := h.awaitProgress("text", "Wait")
		leave()
		assert.Equal(t, events.StatusCancelled, r.Finish(run).Ended().Status)

		cancelled := h.begin(ctx, "default", args{"task": "hang"})
		h.call("keel_cancel", args{"run": h.awaitProgress("text", "Wait")})
		got := keeltest.Receive(t, "the result", cancelled)
		assert.True(t, got.isError)
		assert.Equal(t, "The run was cancelled.", got.text)

		// The stop cuts the call short, and the restart makes the model begin again.
		cut := h.begin(ctx, "default", args{"task": "flake"})
		run = h.awaitProgress("text", "Wrong")
		watching, stopWatching := context.WithCancel(ctx)
		h.begin(watching, "keel_result", args{"run": run})
		h.awaitProgress("run", "Run "+run)
		stopWatching()
		r.Restart()
		got = keeltest.Receive(t, "the result", cut)
		assert.True(t, got.isError)
		assert.Contains(t, got.text, run)
		assert.Equal(t, "Right.", connect(t, r, version, ann, nil).call("keel_result", args{"run": run}).text)
	})
}

func TestASlowRunOutlastsItsCall(t *testing.T) {
	mcp.SetCallWait(t, 50*time.Millisecond)
	r := doortest.New(t)
	h := connect(t, r, modern, r.Token, nil)
	slow := h.ask("hang")
	run := slow.Get("run").Str
	assert.Contains(t, slow.text, `no answer yet. To wait for the answer, call keel_result with the run "`+run)
	assert.NotContains(t, slow.Raw, "Wait", "unfinished text is no answer")
	r.Release()
	assert.Equal(t, events.StatusCompleted, r.Finish(run).Ended().Status)
	assert.Equal(t, "Wait no more.", h.call("keel_result", args{"run": run}).text)
}

func TestAFormThatIsDismissedLeavesItsCallWaiting(t *testing.T) {
	t.Parallel()
	r := doortest.New(t)
	var forms sync.WaitGroup
	forms.Add(1) // A second form would panic.
	h := connect(t, r, modern, r.Key(events.CallerUser, "ann"), func(*sdk.ElicitParams) *sdk.ElicitResult {
		forms.Done()
		return &sdk.ElicitResult{Action: "cancel"}
	})
	assert.Equal(t, "waiting", h.ask("call close").Get("status").Str)
	forms.Wait()
}

func read(t *testing.T, resp doortest.Response) string {
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(body)
}

// rpc makes a request as a client with the tasks extension, which the Go SDK lacks.
func rpc(t *testing.T, r *doortest.Rig, key, method, name, params string) gjson.Result {
	body := read(t, r.Send(key, "POST /mcp", `{"jsonrpc": "2.0", "id": 1, "method": "`+method+`", "params": {`+params+`, "_meta": {
		"io.modelcontextprotocol/protocolVersion": "2026-07-28",
		"io.modelcontextprotocol/clientCapabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}}}}`,
		"Accept", "application/json, text/event-stream", "Mcp-Protocol-Version", modern, "Mcp-Method", method, "Mcp-Name", name))
	_, reply, found := strings.Cut(body, "{")
	require.True(t, found, body)
	return gjson.Parse("{" + reply)
}

func TestTasks(t *testing.T) {
	t.Parallel()
	r := doortest.New(t)
	ann := r.Key(events.CallerUser, "ann")
	start := func(task string) string {
		created := rpc(t, r, ann, "tools/call", "default", `"name": "default", "arguments": {"task": "`+task+`"}`).Get("result")
		require.Equal(t, "task", created.Get("resultType").Str, created.Raw)
		return created.Get("taskId").Str
	}
	await := func(run, status string) (task gjson.Result) {
		keeltest.Eventually(t, "the status "+status, func() bool {
			task = rpc(t, r, ann, "tasks/get", run, `"taskId": "`+run+`"`).Get("result")
			return task.Get("status").Str == status
		})
		return task
	}

	run := start("call close")
	key := await(run, "input_required").Get("inputRequests.@keys.0").Str
	r.Restart()
	rpc(t, r, ann, "tasks/update", run, `"taskId": "`+run+`", "inputResponses": {"`+key+`": {"action": "accept", "content": {"approve": true}}}`)
	assert.Equal(t, "Done.", await(run, "completed").Get("result.content.0.text").Str)
	assert.EqualValues(t, 1, r.Effects.Load())
	assert.True(t, await(start("fail"), "completed").Get("result.isError").Bool())

	hanging := start("hang")
	assert.EqualValues(t, -32602, rpc(t, r, r.Key(events.CallerUser, "bob"), "tasks/cancel", hanging, `"taskId": "`+hanging+`"`).Get("error.code").Int())
	assert.EqualValues(t, -32020, rpc(t, r, ann, "tasks/cancel", run, `"taskId": "`+hanging+`"`).Get("error.code").Int())
	rpc(t, r, ann, "tasks/cancel", hanging, `"taskId": "`+hanging+`"`)
	await(hanging, "cancelled")
}

func TestAKeyHasOnlyItsAgentsAndItsQuota(t *testing.T) {
	t.Parallel()
	r := doortest.New(t, doortest.Options{Config: `
quotas: [{per: user, period: month, runs: 1}]
auth: {oidc: {issuer: "http://127.0.0.1:1", audience: keel}}
`})
	key, err := r.Client.AddKey(t.Context(), keel.Key{Name: "ann", Role: events.CallerUser, Agents: []string{"helper"}})
	require.NoError(t, err)
	h := connect(t, r, modern, key, nil)
	assert.NotContains(t, h.toolNames(), "default")
	_, err = h.try(t.Context(), "default", args{"task": "hi"})
	assert.ErrorContains(t, err, "unknown tool")
	assert.False(t, h.call("helper", args{"task": "hi"}).isError)
	assert.Contains(t, h.call("helper", args{"task": "hi"}).text, "quota")

	assert.JSONEq(t, `{"resource": "`+r.URL+`/mcp", "authorization_servers": ["http://127.0.0.1:1"]}`,
		read(t, r.Send("", "GET /.well-known/oauth-protected-resource/mcp", "")))
}
