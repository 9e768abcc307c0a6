package aisdk_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestMain(m *testing.M) { os.Exit(keeltest.Main(m)) }

// model is the rig's, with a gate of its own for each prompt that hangs or flakes, and a few more prompts.
type model struct {
	rig           *doortest.Rig
	gates, flaked sync.Map
}

func (m *model) gate(prompt string) chan struct{} {
	gate, _ := m.gates.LoadOrStore(prompt, make(chan struct{}))
	return gate.(chan struct{})
}

func (m *model) await(prompt string, reply *keeltest.Reply) {
	select {
	case <-m.gate(prompt):
	case <-reply.Done():
	}
}

func (m *model) answer(req keeltest.Request, reply *keeltest.Reply) {
	prompt := req.Prompt()
	switch verb, _, _ := strings.Cut(prompt, " "); {
	case req.Results() != nil:
		reply.Say("Done.")
	case verb == "hang":
		reply.Text("Wait")
		m.await(prompt, reply)
		reply.Say(" no more.")
	case verb == "flake":
		if _, again := m.flaked.LoadOrStore(prompt, true); again {
			reply.Say("Right.")
			return
		}
		reply.Text("Wrong")
		m.await(prompt, reply)
	case verb == "misfit":
		reply.Say("No JSON.")
	case req.Messages[0].Text == "misfit":
		reply.Say(`{"n": 1}`)
	case verb == "proto":
		reply.Call("lookup", `{"__proto__": 1}`)
	default:
		m.rig.Obey(req, reply)
	}
}

// control lets the script open a gate, restart the host, and see what the model was last sent and how many tools ran.
func (m *model) control(t *testing.T) string {
	mux := http.NewServeMux()
	mux.HandleFunc("/release", func(_ http.ResponseWriter, r *http.Request) { close(m.gate(r.FormValue("prompt"))) })
	mux.HandleFunc("/restart", func(http.ResponseWriter, *http.Request) { m.rig.Restart() })
	mux.HandleFunc("/seen", func(w http.ResponseWriter, _ *http.Request) {
		requests, last := m.rig.Model.Requests(), []byte("null")
		if len(requests) > 0 {
			last = requests[len(requests)-1].Body
		}
		fmt.Fprintf(w, `{"effects": %d, "requests": %d, "last": %s}`, m.rig.Effects.Load(), len(requests), last)
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL
}

// agents has careful, whose client tool needs approval, steered, and travel, whose MCP server's address follows.
const agents = `  careful: {model: main/m, permissions: {tools: {allow: [locate]}}, approve: [{tool: locate, self: true}]}
  steered: {model: main/m, when_busy: steer}
  travel: {model: main/m, auto_approve: ["*"], permissions: {tools: {allow: [ask_user]}, mcps: {allow: [trips]}}}
mcp:
  trips:
    url: `

// tripsServer has a tool that asks two questions.
func tripsServer(t *testing.T) string {
	server := mcp.NewServer(&mcp.Implementation{Name: "trips"}, nil)
	asks := func(question string) *mcp.ElicitParams {
		return &mcp.ElicitParams{Message: question, RequestedSchema: json.RawMessage(`{"type": "object", "properties": {"choice": {"type": "string"}}}`)}
	}
	server.AddTool(&mcp.Tool{Name: "book", InputSchema: json.RawMessage(`{"type": "object"}`)}, func(_ context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		seat, _ := req.Params.InputResponses["0"].(*mcp.ElicitResult)
		meal, _ := req.Params.InputResponses["1"].(*mcp.ElicitResult)
		if seat == nil || meal == nil {
			return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"0": asks("Seat?"), "1": asks("Meal?")}}, nil
		}
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: fmt.Sprint(seat.Content["choice"], " ", meal.Content["choice"])}}}, nil
	})
	web := httptest.NewServer(mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true}))
	t.Cleanup(web.Close)
	return web.URL
}

func TestUseChat(t *testing.T) {
	keeltest.NeedsNode(t)
	for _, version := range []string{"6", "7"} {
		t.Run("ai "+version, func(t *testing.T) {
			t.Parallel()
			m := &model{}
			m.rig = doortest.New(t, doortest.Options{Model: m.answer, Config: agents + tripsServer(t)})
			settings, err := json.Marshal(map[string]string{
				"version": version, "url": m.rig.URL, "control": m.control(t), "operator": m.rig.Token,
				"ann": m.rig.Key(events.CallerUser, "ann"), "approver": m.rig.Key(events.CallerApprover, "pat"),
			})
			require.NoError(t, err)
			t.Log(keeltest.Output(t, keeltest.Node(t, "testdata/usechat.mjs", string(settings))))
		})
	}
}

const ui = "/v1/agents/default/ui"

func says(chat, text string) string {
	return fmt.Sprintf(`{"id": %q, "messages": [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": %q}]}]}`, chat, text)
}

func bodyOf(t *testing.T, resp doortest.Response, status int) string {
	t.Helper()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Equal(t, status, resp.StatusCode, "%s", body)
	return string(body)
}

func TestTheDoorOverPlainHTTP(t *testing.T) {
	t.Parallel()
	r := doortest.New(t, doortest.Options{Config: "quotas: [{per: user, period: month, runs: 1}]\n"})
	ann, bob := r.Key(events.CallerUser, "ann"), r.Key(events.CallerUser, "bob")
	viewer := r.Key(events.CallerViewer, "vic")
	first := r.Send(ann, "POST "+ui, says("c", "call close"))
	run := first.Header.Get("Keel-Run")
	paused := bodyOf(t, first, http.StatusOK)
	verdict := fmt.Sprintf(`{"id": "c", "messages": [{"role": "assistant", "parts": [{"state": "approval-responded", "approval": {"id": "%s_id0", "approved": true}}]}]}`, run)

	t.Run("a stream has the protocol's header and end", func(t *testing.T) {
		assert.Equal(t, "v1", first.Header.Get("x-vercel-ai-ui-message-stream"))
		assert.Contains(t, paused, `"approvalId":"`+run+`_id0"`)
		assert.True(t, strings.HasSuffix(paused, "data: [DONE]\n\n"), paused)
	})
	t.Run("a caller keeps to its role and its own chats", func(t *testing.T) {
		bodyOf(t, r.Send("wrong", "POST "+ui, says("c", "hi")), http.StatusUnauthorized)
		bodyOf(t, r.Send(viewer, "POST "+ui, says("c", "hi")), http.StatusForbidden)
		bodyOf(t, r.Send(viewer, "POST "+ui, verdict), http.StatusForbidden)
		bodyOf(t, r.Send(bob, "POST "+ui, verdict), http.StatusNotFound)
		bodyOf(t, r.Send(bob, "GET "+ui+"/c/stream", ""), http.StatusNoContent)
		bodyOf(t, r.Send(bob, "GET "+ui+"/c/stream?run="+run, ""), http.StatusNotFound)
		bodyOf(t, r.Send(ann, "GET /v1/agents/helper/ui/c/stream?run="+run, ""), http.StatusNotFound)
		assert.Zero(t, r.Effects.Load())
	})
	t.Run("a quota refuses a new message, and no repeat", func(t *testing.T) {
		refused := r.Send(ann, "POST "+ui, says("other", "hi"))
		bodyOf(t, refused, http.StatusTooManyRequests)
		assert.NotEmpty(t, refused.Header.Get("Retry-After"))
		assert.Equal(t, paused, bodyOf(t, r.Send(ann, "POST "+ui, says("c", "call close")), http.StatusOK))
	})
	t.Run("a repeated approval has one effect", func(t *testing.T) {
		for range 2 {
			assert.Contains(t, bodyOf(t, r.Send(ann, "POST "+ui, verdict), http.StatusOK), "Done.")
		}
		assert.EqualValues(t, 1, r.Effects.Load())
	})
	t.Run("an error is plain text that names its cause", func(t *testing.T) {
		file := `{"id": "c", "messages": [{"role": "user", "parts": [{"type": "file", "url": "https://files.example/a.png"}]}]}`
		for body, cause := range map[string]string{
			`{`:                                "not JSON",
			`{"id": "c"}`:                      `no "messages"`,
			`{"id": "c", "messages": "hi"}`:    "messages cannot be",
			`{"messages": [{"role": "tool"}]}`: "no role",
			says("", "hi"):                     `no "id"`,
			says("c", " "):                     "empty",
			file:                               "fetches no URL",

			`{"id": "c", "messages": [{"role": "system"}]}`:                             "last message",
			`{"id": "c", "messages": [{"role": "assistant"}]}`:                          "resumeStream",
			`{"id": "c", "message": {"role": "user"}, "trigger": "regenerate-message"}`: "to regenerate",
			strings.Replace(verdict, "_id0", "_id9", 1):                                 "no call with that id",
		} {
			resp := r.Send(ann, "POST "+ui, body)
			assert.Contains(t, bodyOf(t, resp, http.StatusBadRequest), cause)
			assert.Contains(t, resp.Header.Get("Content-Type"), "text/plain")
		}
		assert.Contains(t, bodyOf(t, r.Send(ann, "POST /v1/agents/defualt/ui", says("c", "hi")), http.StatusNotFound), "default")
	})
}

func TestAMessageWithNoIDIsNeverARepeat(t *testing.T) {
	t.Parallel()
	r := doortest.New(t)
	body := strings.Replace(says("c", "hang"), `"id": "m1", `, "", 1)
	first := r.Send(r.Token, "POST "+ui, body).Header.Get("Keel-Run")
	keeltest.Await[events.LLMChunk](t, r.Client.Follow(keeltest.Context(t), first))
	assert.NotEqual(t, first, r.Send(r.Token, "POST "+ui, body).Header.Get("Keel-Run"))
	r.Release()
}
