package host_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"image"
	"image/png"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/openaichat"
	"github.com/keel-agents/keel/tools"
)

// The config alone has providers for some types that only check settings.
func TestEveryProviderTypeReachesItsServer(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "the server was reached", http.StatusBadRequest)
	}))
	defer server.Close()
	types := []string{"anthropic", "openai", "gemini", "deepseek", "qwen", "openai-chat"}
	config := "providers:\n"
	for _, kind := range types {
		config += "  " + kind + ": {base_url: " + server.URL + "}\n"
	}
	r := newRig(t, echo)
	h := r.startWith(config, host.Options{})
	callAll := func() {
		for _, kind := range types {
			_, err := h.Client().Generate(r.ctx, keel.ModelCall{Model: kind + "/any", Text: "Hi"})
			assert.ErrorContains(t, err, "the server was reached", kind)
		}
	}
	callAll()

	// A change builds the providers anew.
	require.NoError(t, h.Models().Add(providers.Model{Name: "other", Provider: "gemini"}))
	callAll()
}

func TestAGatewayGetsItsHeadersAndARotatingKeyThatNoAgentCanTouch(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.write("gateway.token", "the-first-key\n")
	config := strings.Replace(autoApprovingAgent, "api_key: sk-written-out", "api_key_file: gateway.token, headers: {X-Team: the-secret-team}", 1)
	r.startWith(config, host.Options{})
	for _, call := range []string{`read_file {"path":"gateway.token"}`, `write_file {"path":"gateway.token","content":"mine"}`} {
		log := r.run(keel.Prompt{Text: call})
		assert.NotEqual(t, events.ToolOK, keeltest.All[events.ToolResult](log)[0].Status, call)
	}
	assert.Equal(t, "Bearer the-first-key", r.lastRequest().Header.Get("Authorization"))
	assert.Equal(t, "the-secret-team", r.lastRequest().Header.Get("X-Team"))

	r.write("gateway.token", "the-second-key")
	r.ask("default", `ls {"path":"."}`)
	assert.Equal(t, "Bearer the-second-key", r.lastRequest().Header.Get("Authorization"))

	r.write("next.token", "the-third-key")
	r.options(strings.Replace(config, "gateway.token", "next.token", 1), host.Options{})
	keeltest.Eventually(t, "the new key to be sent", func() bool {
		r.run(keel.Prompt{Text: `ls {"path":"."}`})
		return r.lastRequest().Header.Get("Authorization") == "Bearer the-third-key"
	})
	for _, name := range []string{"gateway.token", "next.token"} {
		log := r.run(keel.Prompt{Text: `read_file {"path":"` + name + `"}`})
		assert.Contains(t, keeltest.All[events.ToolResult](log)[0].Output, "private to Keel", name)
	}
	for _, secret := range []string{"the-first-key", "the-second-key", "the-third-key", "the-secret-team"} {
		assert.Empty(t, r.streamsWith(secret))
	}
}

func TestArgumentsReachAFollowerBeforeTheResponse(t *testing.T) {
	long, seen := `{"text":"`+strings.Repeat("é", 40_000)+`"}`, make(chan struct{})
	model := providers.Func(func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
		for _, piece := range []events.ToolCallChunk{{Name: "f"}, {Name: "f", Arguments: long[:9]}, {Index: 1, Name: "g", Arguments: "{}"}, {Name: "f", Arguments: long[9:]}} {
			req.OnDelta(providers.Delta{ToolCall: &piece})
		}
		select {
		case <-seen:
		case <-ctx.Done():
		}
		return events.LLMResponse{Finish: events.FinishFiltered, StopDetails: &events.StopDetails{Category: "cyber", Explanation: "No."}}, nil
	})
	r := newRig(t, echo)
	r.startWith("agents:\n  default: {model: go/m}\n", host.Options{Providers: []providers.Service{{Name: "go", Provider: model}}})
	run := r.prompt(keel.Prompt{Text: "Write."})
	written := map[string]string{}
	for e, err := range r.follow(run) {
		require.NoError(t, err)
		if chunk, ok := e.Data.(events.LLMChunk); ok {
			written[chunk.ToolCall.Name] += chunk.ToolCall.Arguments
		}
		if len(written["f"]) >= len(long) {
			break
		}
	}
	assert.Equal(t, map[string]string{"f": long, "g": "{}"}, written)
	close(seen)
	assert.Equal(t, "the provider filtered or refused the answer (cyber): No.", r.collect(run).Ended().Error.Message)
}

// camera is a tool whose result is an image.
type camera struct {
	tools.Tool
	picture []byte
}

func (c camera) Call(context.Context, tools.Call) (tools.Result, error) {
	return tools.Result{Output: "Taken.", Attachments: []events.Attachment{{MediaType: "image/png", Data: c.picture}}}, nil
}

func TestAModelThatTheTableLacksGetsToolsImagesAndThePDFsThatItTakes(t *testing.T) {
	var picture bytes.Buffer
	require.NoError(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))))
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Messages) == 1 {
			reply.Call("shoot", "{}")
			return
		}
		reply.Say("I see it.")
	})
	shoot := camera{echoTool("shoot"), picture.Bytes()}
	r.start(1, strings.Replace(oneAgent, "main/m", "reader", 1)+"models:\n  reader: {provider: main, pdf: true}\n", shoot)
	prompt := keel.Prompt{Text: "Look."}
	prompt.Attachments = []events.Attachment{{Name: "a.pdf", Data: []byte("%PDF-1.7")}}
	log := r.run(prompt)
	assert.Equal(t, "I see it.", log.Ended().Output)
	assert.Contains(t, r.lastRequest().Prompt(), base64.StdEncoding.EncodeToString(picture.Bytes()))
	assert.Contains(t, r.lastRequest().Messages[0].Text, "data:application/pdf")
}

func TestAModelThatTakesNoToolsIsAMistakeAtStartUp(t *testing.T) {
	models := providers.NewRegistry()
	require.NoError(t, models.AddService(providers.Service{Name: "chat", Provider: openaichat.New(providers.Endpoint{})}))
	add := agents.NewCatalog(models, &tools.Registry{}).Add
	all := agents.Permissions{Tools: agents.Rule{Allow: []string{"*"}}}
	require.ErrorContains(t, add(agents.Agent{Name: "a", Model: "chat/gpt-6.2-sol", Permissions: all}), "model: gpt-6.2-sol calls no tools")
	require.ErrorContains(t, add(agents.Agent{Name: "a", Model: "chat/gpt-5.4", Fallback: []string{"chat/gpt-6-luna"}, Permissions: all}), "fallback: gpt-6-luna")
	assert.NoError(t, add(agents.Agent{Name: "a", Model: "chat/gpt-6.2-sol"}))
}
