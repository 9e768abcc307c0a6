package httpapi_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

const operatorToken = "s3cret"

// deskConfig has the word HIDDEN wherever a user must not look.
const deskConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
tools:
  refund: &tool
    http: {method: POST, url: "$SHOP"}
    description: HIDDEN description
    parameters: {type: object, properties: {amount: {type: integer}, account: {type: string}}}
    bind: {account: '"HIDDEN-account-" + session'}
  close: *tool
agents:
  default: &agent
    model: main/m
    system: HIDDEN system prompt
    permissions: {tools: {allow: [refund, close, ask_user]}, skills: {allow: ["*"]}, subagents: {allow: [billing]}}
    approve: [{tool: refund, when: 'args.account != "HIDDEN rule"'}, {tool: close, self: true}]
  billing:
    model: main/m
    system: HIDDEN too
    permissions: {subagents: {allow: [ledger]}}
  ledger:
    model: main/m
    when_busy: reject
    permissions: {tools: {allow: [refund, close]}}
    approve: [{tool: refund}, {tool: close, self: true}]
webhooks:
  github: {subject: hooks.github, scheme: github, secret: "` + gitHubSecret + `"}
`

// newDesk returns a rig with a token, whose tools repeat the arguments that they get.
func newDesk(t testing.TB, extraConfig string) *rig {
	shop := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }))
	t.Cleanup(shop.Close)
	return newRigWith(t, strings.ReplaceAll(deskConfig, "$SHOP", shop.URL)+extraConfig, host.Options{HTTPToken: operatorToken}, clerk)
}

// clerk is a model that calls the tool that the prompt names, fails if it is told to, and otherwise repeats the prompt.
func clerk(req keeltest.Request, reply *keeltest.Reply) {
	switch prompt := req.Prompt(); {
	case req.Results() != nil:
		reply.Say("Done.")
	case prompt == "refund", prompt == "close":
		reply.Call(prompt, `{"amount": 7}`)
	case prompt == "ask":
		reply.Call("ask_user", `{"question": "Now?"}`)
	case prompt == "both":
		reply.Call("close", `{"amount": 1}`, "refund", `{"amount": 2}`)
	case prompt == "delegate":
		reply.Call("agent__billing", `{"task": "count"}`)
	case strings.HasPrefix(prompt, "tell "): // Such as "tell billing tell ledger close".
		agent, task, _ := strings.Cut(strings.TrimPrefix(prompt, "tell "), " ")
		reply.Call("agent__"+agent, fmt.Sprintf(`{"task": %q}`, task))
	case strings.HasPrefix(prompt, "finish "):
		reply.Text("So")
		reply.Finish(strings.TrimPrefix(prompt, "finish "))
	case prompt == "fail":
		reply.Fail(http.StatusBadRequest, "HIDDEN reason")
	default:
		reply.Say(prompt)
	}
}

// as is the headers of a caller.
type as []string

var root = bearer(operatorToken)

func bearer(token string) as { return as{"Authorization", "Bearer " + token} }

func (a as) with(name, value string) as { return append(append(as{}, a...), name, value) }

func (r *rig) addKey(key keel.Key) as {
	r.t.Helper()
	secret, err := r.host.Client().AddKey(r.ctx, key)
	require.NoError(r.t, err)
	return bearer(secret)
}

// key makes a key for "tenant/name", or for a name with no tenant.
func (r *rig) key(name string, role events.CallerRole, agents ...string) as {
	r.t.Helper()
	tenant, user, found := strings.Cut(name, "/")
	if !found {
		tenant, user = "", name
	}
	return r.addKey(keel.Key{Name: user, Tenant: tenant, Role: role, Agents: agents})
}

func (r *rig) promptAs(who as, session, text string) string {
	r.t.Helper()
	return r.do(202, "POST /v1/agents/default/runs", fmt.Sprintf(`{"text": %q, "session": %q}`, text, session), who...).Get("run").String()
}

// waitingAs returns a run that waits for approval.
func (r *rig) waitingAs(who as, session, tool string) string {
	r.t.Helper()
	run := r.promptAs(who, session, tool)
	keeltest.Await[events.ApprovalRequested](r.t, r.host.Client().Follow(r.ctx, run))
	return run
}

// listed returns one field of each item in a list, such as "runs.#.run".
func (r *rig) listed(who as, path, fields string) []string {
	r.t.Helper()
	var all []string
	for _, value := range r.do(200, "GET "+path, "", who...).Get(fields).Array() {
		all = append(all, value.String())
	}
	return all
}

// raw returns a whole answer as it was sent.
func (r *rig) raw(who as, path string) string {
	r.t.Helper()
	resp := r.send("GET "+path, "", who...)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(r.t, err)
	require.Equal(r.t, http.StatusOK, resp.StatusCode, "%s: %s", path, body)
	return string(body)
}
