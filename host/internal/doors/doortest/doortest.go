// Package doortest is the host that the doors' tests talk to. Begin with [New].
//
// Its agents are "default" and its sub-agent "helper". The word HIDDEN is wherever a user must not look.
// Their tools are lookup, which just runs, refund, which waits for an approver, close, which waits for
// the run's own user, ask_user, and the client tool locate. [Rig.Obey] says how a prompt makes the model call them.
package doortest

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

const config = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
tools:
  lookup: &tool
    http: {method: POST, url: "$SHOP"}
    parameters: {type: object, properties: {amount: {type: integer}, account: {type: string}}}
    bind: {account: '"HIDDEN-account"'}
  refund: *tool
  close: *tool
  locate: {client: true, description: Finds the user., parameters: {type: object}}
agents:
  default:
    model: main/m
    system: HIDDEN system prompt
    permissions: {tools: {allow: [lookup, refund, close, ask_user, locate]}, subagents: {allow: [helper]}}
    approve: &rules [{tool: refund}, {tool: close, self: true}]
  helper:
    model: main/m
    permissions: {tools: {allow: [lookup, refund, close, ask_user]}}
    approve: *rules
`

// Rig is a host with an embedded server, a model server, and a shop that the tools call.
type Rig struct {
	// URL is the HTTP port, which stays the same through a restart. Token is the operator's.
	URL, Token string
	Host       *host.Host
	Client     *keel.Client
	Model      *keeltest.Model
	// Effects counts the calls of lookup, refund and close that have run.
	Effects atomic.Int32

	t       testing.TB
	options host.Options
	// released is closed by [Rig.Release], and flaked says that "flake" has failed once.
	released chan struct{}
	flaked   atomic.Bool
}

// Options changes a [Rig].
type Options struct {
	// Config is added to keel.yaml. It can begin with more agents, indented by two spaces.
	Config string
	// Model replaces [Rig.Obey].
	Model func(keeltest.Request, *keeltest.Reply)
	// Host is the host's options, but for its config, store, port, token and logger.
	Host host.Options
}

// New starts a rig with at most one [Options], and stops it when the test ends.
func New(t testing.TB, options ...Options) *Rig {
	var o Options
	if len(options) > 0 {
		o = options[0]
	}
	r := &Rig{t: t, Token: "s3cret", options: o.Host, released: make(chan struct{})}
	if o.Model == nil {
		o.Model = r.Obey
	}
	r.Model = keeltest.NewModel(t, o.Model)
	shop := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.Effects.Add(1)
		_, _ = io.Copy(w, req.Body)
	}))
	t.Cleanup(shop.Close)

	r.options.Config, r.options.Data = filepath.Join(t.TempDir(), "keel.yaml"), keeltest.StoreDir(t)
	r.options.HTTP, r.options.HTTPToken = fmt.Sprint("127.0.0.1:", keeltest.FreePort(t)), r.Token
	r.options.Logger = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError}))
	yaml := strings.NewReplacer("$MODEL", r.Model.URL, "$SHOP", shop.URL).Replace(config + o.Config)
	require.NoError(t, os.WriteFile(r.options.Config, []byte(yaml), 0o600))
	r.start()
	return r
}

func (r *Rig) start() {
	h, err := host.Start(r.context(), r.options)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, h.Close()) })
	r.Host, r.Client, r.URL = h, h.Client(), h.HTTPURL()
}

func (r *Rig) context() context.Context { return keeltest.Context(r.t) }

// Restart stops the host, and starts another on the same store and port.
func (r *Rig) Restart() {
	require.NoError(r.t, r.Host.Close())
	r.start()
}

// Key adds a key in the tenant acme, and returns it.
func (r *Rig) Key(role events.CallerRole, name string) string {
	key, err := r.Client.AddKey(r.context(), keel.Key{Name: name, Tenant: "acme", Role: role})
	require.NoError(r.t, err)
	return key
}

// Finish waits for a run's end, and returns its log.
func (r *Rig) Finish(run string) keeltest.Log {
	r.t.Helper()
	return keeltest.Collect(r.t, r.Client.Follow(r.context(), run))
}

// Response is the answer to [Rig.Send]. Its body is closed when the test ends.
type Response struct {
	StatusCode int
	Header     http.Header
	Body       io.ReadCloser
}

// Send makes a request such as "GET /v1/models" with a key, and with headers as names and values.
func (r *Rig) Send(key, request, body string, header ...string) Response {
	r.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(r.context(), method, r.URL+path, strings.NewReader(body))
	require.NoError(r.t, err)
	req.Close = true // A connection would not outlast a restart.
	req.Header.Set("Authorization", "Bearer "+key)
	req.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := http.DefaultClient.Do(req)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = resp.Body.Close() })
	return Response{StatusCode: resp.StatusCode, Header: resp.Header, Body: resp.Body}
}

// Release lets the model finish its answers to "hang" and "flake". Call it at most once.
func (r *Rig) Release() { close(r.released) }

// Obey is the rig's model. Once it has tools' results it says "Done." Otherwise it goes by the prompt:
//
//	call NAME…    calls those tools at once; ask_user asks "Which colour?", with the options red and blue
//	delegate TASK calls the agent helper
//	think         reasons "Hmm.", and says "Thought."
//	hang          says "Wait", and after [Rig.Release] " no more."
//	flake         the first time says "Wrong", and breaks off after [Rig.Release]; then says "Right."
//	fail          is refused by the provider
//	long          says "Too", and stops at the output limit
//
// It repeats any other prompt, word by word.
func (r *Rig) Obey(req keeltest.Request, reply *keeltest.Reply) {
	verb, rest, _ := strings.Cut(req.Prompt(), " ")
	switch {
	case req.Results() != nil:
		reply.Say("Done.")
	case verb == "call":
		var calls []string
		for name := range strings.FieldsSeq(rest) {
			if name == "ask_user" {
				calls = append(calls, name, `{"question": "Which colour?", "options": ["red", "blue"]}`)
			} else {
				calls = append(calls, name, `{"amount": 7}`)
			}
		}
		reply.Call(calls...)
	case verb == "delegate":
		reply.Call("agent__helper", fmt.Sprintf(`{"task": %q}`, rest))
	case verb == "think":
		reply.Reason("Hmm.")
		reply.Say("Thought.")
	case verb == "hang":
		reply.Text("Wait")
		r.awaitRelease(reply)
		reply.Say(" no more.")
	case verb == "flake":
		r.flake(reply)
	case verb == "fail":
		reply.Fail(http.StatusUnauthorized, "HIDDEN cause")
	case verb == "long":
		reply.Text("Too")
		reply.Finish("length")
	default:
		reply.Say(strings.SplitAfter(req.Prompt(), " ")...)
	}
}

func (r *Rig) flake(reply *keeltest.Reply) {
	again := r.flaked.Swap(true)
	if again {
		reply.Say("Right.")
		return
	}
	reply.Text("Wrong")
	r.awaitRelease(reply)
}

func (r *Rig) awaitRelease(reply *keeltest.Reply) {
	select {
	case <-r.released:
	case <-reply.Done():
	}
}
