package host_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"image"
	"image/png"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/toolserver"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/shell"
)

// toolsOffered returns the tools that a new run of an agent is shown.
func (r *rig) toolsOffered(agent string) []string {
	r.ask(agent, "cwd {}")
	requests := r.model.Requests()
	return requests[len(requests)-1].Tools
}

func TestTheDefaultAgentHasEveryBuiltInTool(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, oneAgent)
	assert.ElementsMatch(t, strings.Fields(`cwd read_file write_file edit batch_edit ls glob find_text exists mkdir rm rename copy
		download_file exec exec_async task_output task_stop sleep todo`), r.toolsOffered("default"))
}

func TestAConfiguredToolShadowsABuiltInAndCanBeHTTP(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	shop := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		fmt.Fprint(w, req.Method, " ", req.URL.EscapedPath(), " ", string(body))
	}))
	t.Cleanup(shop.Close)
	r.start(1, oneAgent+`
tools:
  sleep:
    http: {method: POST, url: "`+shop.URL+`/rooms/{{ args.id }}"}
    parameters: {type: object, properties: {id: {type: string}, guest: {type: string}}, required: [id, guest]}
    bind: {guest: session}
`)
	assert.Equal(t, `POST /rooms/a%2Fb {"id":"a/b","guest":"ann"}`, r.ask("default.ann", `sleep {"id":"a/b"}`).Output)
}

type painter struct {
	providers.Func
	picture []byte
}

func (p painter) GenerateImage(context.Context, string, string) (events.Attachment, error) {
	return events.Attachment{MediaType: "image/png", Data: p.picture}, nil
}

func TestImageToolsExistOnlyForModelsThatCanUseThem(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if strings.Contains(req.Prompt(), "image_url") {
			reply.Say("I see it.")
		} else {
			callsFromPrompt(req, reply)
		}
	})
	var picture bytes.Buffer
	require.NoError(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))))
	r.startWith(oneAgent+`
  artist:
    model: eyes
    image_model: brush/any
    auto_approve: [generate_image]
    permissions: {tools: {allow: ["*"]}}
models:
  eyes: {provider: main, vision: true}
`, host.Options{Providers: []providers.Service{{Name: "brush", Provider: painter{picture: picture.Bytes()}}}})

	assert.NotSubset(t, r.toolsOffered("default"), []string{"view_image"})
	assert.NotSubset(t, r.toolsOffered("default"), []string{"generate_image"})
	r.ask("artist", `generate_image {"prompt":"a cat","path":"cat.png"}`)
	assert.Equal(t, "I see it.", r.ask("artist", `view_image {"path":"cat.png"}`).Output)
	requests := r.model.Requests()
	assert.Contains(t, requests[len(requests)-1].Prompt(), base64.StdEncoding.EncodeToString(picture.Bytes()))
}

func TestAnImageAtAURLIsADownload(t *testing.T) {
	var picture bytes.Buffer
	require.NoError(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))))
	var requests atomic.Int32
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		_, _ = w.Write(picture.Bytes())
	}))
	defer web.Close()
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if strings.Contains(req.Prompt(), "image_url") {
			reply.Say("I see it.")
		} else {
			callsFromPrompt(req, reply)
		}
	})
	const sees = "model: eyes, download: {allow: [127.0.0.1]}"
	r.start(1, oneAgent+`
  asks: {`+sees+`, permissions: {tools: {allow: ["*"]}}, auto_approve: [view_image]}
  free: {`+sees+`, permissions: {tools: {allow: ["*"]}}, auto_approve: [download_file]}
  local: {`+sees+`, permissions: {tools: {allow: [view_image]}}, auto_approve: ["*"]}
models:
  eyes: {provider: main, vision: true}
`)
	view := fmt.Sprintf(`view_image {"url":%q}`, web.URL)

	assert.Contains(t, r.ask("local", view).Output, "not permitted to use the tool download_file")
	narrowed := fmt.Sprintf(`{"text":%q,"tools":["view_image"]}`, view)
	assert.Contains(t, r.ask("free", narrowed).Output, "not permitted to use the tool download_file")
	ref, err := r.client.Prompt(r.ctx, "asks", keel.Prompt{Text: view})
	require.NoError(t, err)
	assert.Equal(t, "it does the work of download_file", r.awaitApprovals(1)[0].Reason)
	assert.Zero(t, requests.Load())

	r.answer(true)
	assert.Equal(t, "I see it.", r.collect(ref.Run).Ended().Output)
	original := r.ask("free", view)
	assert.Equal(t, "I see it.", original.Output)
	assert.EqualValues(t, 2, requests.Load())

	_, reason := r.denyFork(original.Run, keel.Fork{})
	assert.Contains(t, reason, "this is a fork, and the original already made this call")
	assert.EqualValues(t, 2, requests.Load())
}

func TestToolsOfAnotherProcessAppearAndDisappear(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, oneAgent+"    approve: [remote]\n")
	assert.NotContains(t, r.toolsOffered("default"), "remote")
	serve := func() *toolserver.Server {
		server, err := toolserver.Start(r.ctx, r.server.Connect(t), toolserver.Options{Tools: []tools.Tool{echoTool("remote")}})
		require.NoError(t, err)
		return server
	}

	server := serve()
	keeltest.Eventually(t, "the tool to appear", func() bool { return slices.Contains(r.toolsOffered("default"), "remote") })
	listed, err := r.client.Tools(r.ctx)
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(listed, func(tool keel.Tool) bool { return tool.Name == "remote" }))
	served, stranded := r.prompt(keel.Prompt{Text: `remote {"n":1}`}), r.prompt(keel.Prompt{Text: `remote {"n":2}`})
	r.awaitApprovals(2)

	// A call waits through a restart of its process.
	server.Stop(r.ctx)
	require.NoError(t, r.client.Approve(r.ctx, served, keel.Verdict{}))
	keeltest.Await[events.ToolCall](t, r.follow(served))
	server = serve()
	assert.JSONEq(t, `{"n":1}`, r.collect(served).Ended().Output)

	// It does not wait for ever.
	server.Stop(r.ctx)
	require.NoError(t, r.client.Approve(r.ctx, stranded, keel.Verdict{}))
	assert.Contains(t, r.collect(stranded).Ended().Output, "no process serves the tool any more")
	assert.NotContains(t, r.toolsOffered("default"), "remote")
}

func TestCommandsDoNotReadTheConfig(t *testing.T) {
	if err := shell.CheckSandbox(events.ExecSpec{}); err != nil {
		t.Skip("needs the full sandbox: ", err)
	}
	r := newRig(t, callsFromPrompt)
	config := oneAgent + "    auto_approve: [exec]\n"
	r.start(1, config)
	const look = `exec {"command":"cat keel.yaml && echo size $(wc -c < keel.yaml)"}`
	assert.Contains(t, r.ask("default", look).Output, "size 0")
	r.options(strings.Replace(config, "0s", "0s, api_key: sk-written-out", 1), host.Options{})
	assert.NotContains(t, r.ask("default", look).Output, "sk-written-out")
}
