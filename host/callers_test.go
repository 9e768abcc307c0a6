package host_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

var (
	acmeAnn   = events.Caller{Tenant: "acme", User: "ann"}
	acmeBob   = events.Caller{Tenant: "acme", User: "bob"}
	globexAnn = events.Caller{Tenant: "globex", User: "ann"}
	noCaller  = events.Caller{}
)

// as returns the rig with a client for a caller.
func (r *rig) as(caller events.Caller) *rig {
	other := *r
	other.client = r.client.For(caller)
	return &other
}

func TestEachCallerHasItsOwnSessionsAndPromptIDs(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	r.start(2, oneAgent)
	longest := events.Caller{Tenant: strings.Repeat("é", 64), User: strings.Repeat("*", 256)}
	callers := []events.Caller{noCaller, acmeAnn, acmeBob, globexAnn, {Tenant: "acme"}, {User: "acme"}, longest}
	for _, session := range []string{"main", "", strings.Repeat(".", 512)} {
		for i, caller := range callers {
			log := r.as(caller).run(keel.Prompt{ID: "1", Session: session, Text: fmt.Sprint("from ", i)})
			assert.Equal(t, fmt.Sprint("from ", i), log.Ended().Output)
			assert.Equal(t, caller, keeltest.All[events.RunStarted](log)[0].Caller)
			assert.Equal(t, caller.Owner().RefOf("default", session, "1"), log[len(log)-1].Ref)
		}
	}
	assert.Equal(t, "from 1,again", r.as(acmeAnn).say("main", "again").Output)
	assert.Equal(t, "from 0,again", r.say("main", "again").Output)
	assert.Equal(t, "spelt", r.say("acme=FFann=FFmain", "spelt").Output)

	for caller, want := range map[events.Caller]int{acmeAnn: 3, {Tenant: "acme"}: 9, noCaller: 22} {
		listed, err := keeltest.Items(r.client.For(caller).Sessions(r.ctx, ""))
		require.NoError(t, err)
		assert.Len(t, listed, want, caller)
	}
	require.NoError(t, r.client.For(longest).Snapshot(r.ctx, "", strings.Repeat(".", 512), strings.Repeat(".", 128)))
	require.NoError(t, r.client.For(acmeAnn).DeleteSession(r.ctx, "", "main"))
	_, err := r.client.For(acmeAnn).Session(r.ctx, "", "main")
	require.ErrorIs(t, err, keel.ErrUnknownSession)
	assert.Len(t, r.as(globexAnn).session("main").Turns, 1)
	assert.Len(t, r.session("main").Turns, 2)

	_, err = r.client.For(acmeAnn).Prompt(r.ctx, "", keel.Prompt{Session: strings.Repeat("x", 513), Text: "hi"})
	assert.ErrorContains(t, err, "the limit for a caller's is 512")
}

func TestCallersWhoPublishOnOneSessionsSubjectStayApart(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	require.NoError(t, r.startWith(oneAgent, host.Options{}).Close())
	for i := range 4 {
		for _, body := range []string{`{"text": "a%d", "caller": {"tenant": "acme", "user": "ann"}}`, `o%d`, `{"text": "b%d", "caller": {"tenant": "acme", "user": "bob"}}`} {
			_, err := r.jetStream().Publish(r.ctx, "keel.prompt.default.main", fmt.Appendf(nil, body, i))
			require.NoError(t, err)
		}
	}
	r.start(2, oneAgent)
	r.awaitEmptyInbox()

	answer := r.ask("default.main", `{"text": "end", "caller": {"tenant": "acme", "user": "ann"}}`)
	assert.Equal(t, []string{"main", "a0,a1,a2,a3,end"}, []string{answer.Session, answer.Output})
	assert.Equal(t, "b0,b1,b2,b3,end", r.as(acmeBob).say("main", "end").Output)
	assert.Equal(t, "o0,o1,o2,o3,end", r.say("main", "end").Output)

	refused := r.ask("default.main", `{"text": "", "caller": {"tenant": "acme", "user": "ann"}}`)
	assert.Equal(t, acmeAnn.Owner(), r.collect(refused.Run)[0].Owner, "even a refused prompt is its caller's")
	refused = r.ask("default.acme=FFann=FFmain", `{"text": "hi", "caller": {"tenant": "acme", "user": "bob"}}`)
	assert.Contains(t, refused.Error.Message, "names one caller and the body another")
}

func TestForksRetriesAndHooksKeepTheCaller(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Fail(http.StatusBadRequest, "no") })
	steal := agents.Hook{Before: func(_ context.Context, _ events.Ref, p *events.Prompt) error {
		p.Caller = acmeBob
		return nil
	}}
	r.startWith(oneAgent, host.Options{Hooks: []agents.Hook{steal}})
	p := keel.Prompt{Session: "main", Text: "hi"}
	p.Labels = map[string]string{"plan": "pro"}
	original := r.as(acmeAnn).run(p)[0].Ref

	fork, err := r.client.For(globexAnn).Fork(r.ctx, original.Run, keel.Fork{At: 1, Session: "other"})
	require.NoError(t, err)
	retry, err := r.client.Retry(r.ctx, original.Run)
	require.NoError(t, err)
	for _, ref := range []events.Ref{original, fork, retry} {
		log := r.collect(ref.Run)
		started := keeltest.All[events.RunStarted](log)[0]
		assert.Equal(t, []any{ref, acmeAnn.Owner(), acmeAnn, p.Labels}, []any{log[0].Ref, ref.Owner, started.Caller, started.Labels})
	}
}

func TestToolsAndSubagentsGetTheCallerAndTheState(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		fmt.Fprintf(w, "%s %q %q", req.URL.Path, req.Header.Values("Keel-Tenant"), req.Header.Values("Keel-User"))
	}))
	t.Cleanup(site.Close)
	_, err := r.nc.Subscribe("shop.orders", func(msg *nats.Msg) {
		assert.NoError(t, msg.Respond(fmt.Appendf(nil, "%s %s %s %s", msg.Data, msg.Header.Get("Keel-Tenant"), msg.Header.Get("Keel-User"), msg.Header.Get("Keel-Session"))))
	})
	require.NoError(t, err)
	config := `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
tools:
  orders: {description: d, subject: shop.orders, parameters: {type: object}, bind: {org: caller.tenant, plan: state.plan}}
  page: {description: d, http: {url: "` + site.URL + `/{{ caller.user }}"}}
  relay: {description: d, subject: keel.ask.helper, parameters: {type: object}}
agents:
  helper: {model: main/m, permissions: {tools: {allow: [orders, who]}}}
  default:
    model: main/m
    system: You serve {{ caller.user }}.
    permissions: {tools: {allow: ["*"]}, subagents: {allow: [helper]}}
`
	r.start(1, config, tool("who", func(_ context.Context, call tools.Call) (string, error) { return call.Caller().String(), nil }))
	zoe := r.as(events.Caller{Tenant: "acme", User: "zoë@x.io"})
	ask := func(r *rig, text string) string {
		p := keel.Prompt{Session: "main", Text: text}
		p.State = []byte(`{"plan":"pro"}`)
		return r.run(p).Ended().Output
	}

	assert.Equal(t, `{"org":"acme","plan":"pro"} acme zoë@x.io main`, ask(zoe, `orders {"org":"globex"}`))
	assert.Equal(t, "You serve zoë@x.io.", r.lastSystem())
	assert.Equal(t, `/zoë@x.io ["acme"] ["zoë@x.io"]|acme/zoë@x.io`, ask(zoe, "page {}\nwho {}"))
	assert.Contains(t, ask(zoe, `agent__helper {"task":"orders {}"}`), `{"org":"acme","plan":"pro"} acme zoë@x.io s_`)
	assert.Regexp(t, `no such key: tenant\|.*no such key: user`, ask(r, "orders {}\npage {}"))

	// A tool whose subject is a prompt's passes the caller on, and its model cannot choose another.
	assert.Contains(t, ask(zoe, `relay {"text":"who {}"}`), `"output":"acme/zoë@x.io"`)
	for _, from := range []*rig{zoe, r} {
		assert.Contains(t, ask(from, `relay {"text":"who {}","caller":{"tenant":"globex"}}`), "cannot state one")
	}

	forged := strings.Replace(config, "http: {", `http: {headers: {keel-user: "{{ args.user }}"}, `, 1)
	_, err = host.Start(r.ctx, r.inNewFolder().options(forged, host.Options{}))
	assert.ErrorContains(t, err, "always names the run's caller")
}

func TestARuleWithSelfIsRecordedAndTheAnswerNamesItsCaller(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, oneAgent+"    approve: [{tool: refund, when: args.amount < 50, self: true}]\n", echoTool("refund", tools.Sensitive()))
	small := r.as(acmeAnn).prompt(keel.Prompt{Text: `refund {"amount":5}`})
	waiting := r.as(acmeAnn).answer(true)
	assert.True(t, waiting.Self)
	assert.Equal(t, acmeAnn.Owner(), waiting.Owner)
	resolved := keeltest.All[events.ApprovalResolved](r.collect(small))[0]
	assert.Equal(t, []any{"acme/ann", acmeAnn}, []any{resolved.By, resolved.Caller})

	large := r.as(acmeAnn).prompt(keel.Prompt{Text: `refund {"amount":500}`})
	assert.False(t, r.awaitApprovals(1)[0].Self)
	require.NoError(t, r.client.For(acmeBob).Cancel(r.ctx, large, events.CancelRequested{}))
	assert.Equal(t, events.CancelRequested{By: "acme/bob", Caller: acmeBob}, keeltest.All[events.CancelRequested](r.collect(large))[0])
}

func TestCallersShareNoFiles(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default: {model: main/m, auto_approve: ["*"], permissions: {tools: {allow: ["*"]}, subagents: {allow: [explore]}}}
  shared: {model: main/m, workspace: ., auto_approve: ["*"], permissions: {tools: {allow: ["*"]}}}
  bysession: {model: main/m, workspace: "work/{{ session }}", permissions: {tools: {allow: [cwd]}}}
  bytenant: {model: main/m, workspace: "work/{{ caller.tenant }}", permissions: {tools: {allow: [cwd]}}}
`)
	ask := func(caller events.Caller, agent, text string) string {
		answer, err := r.client.For(caller).Ask(r.ctx, agent, keel.Prompt{Session: "main", Text: text})
		require.NoError(t, err)
		return answer.Output
	}
	callers := []events.Caller{noCaller, acmeAnn, acmeBob, globexAnn, {Tenant: "acme"}, {Tenant: "acme", User: "Ann"}, {Tenant: "..", User: "../.."}}
	for i, caller := range callers {
		ask(caller, "", fmt.Sprintf(`write_file {"path":"note.txt","content":"note %d"}`, i))
	}
	for i, caller := range callers {
		assert.Equal(t, fmt.Sprint("note ", i), ask(caller, "", `read_file {"path":"note.txt"}`))
		assert.Equal(t, 1, strings.Count(ask(caller, "", `find_text {"pattern":"note"}`), "note.txt"), caller)
	}
	assert.Equal(t, "note 1", ask(acmeAnn, "", `agent__explore {"task":"read_file {\"path\":\"note.txt\"}"}`))
	assert.FileExists(t, filepath.Join(r.dir, ".keel-callers", ".gitignore"))

	annsNote := filepath.Join(agents.CallerFolder(r.dir, acmeAnn.Owner()), "note.txt")
	stored, err := os.ReadFile(annsNote)
	require.NoError(t, err)
	assert.Equal(t, "note 1", string(stored))
	read := fmt.Sprintf(`read_file {"path":%q}`, annsNote)
	assert.Contains(t, ask(acmeBob, "", read), "outside the workspace")
	assert.Contains(t, ask(acmeBob, "shared", read), "private")
	assert.Contains(t, ask(noCaller, "", read), "private")
	assert.Contains(t, ask(acmeBob, "shared", `rename {"path":".keel-callers","destination":"mine"}`), "private")
	assert.Equal(t, "note 0", ask(acmeBob, "shared", `read_file {"path":"note.txt"}`), "a workspace that the config names is shared")

	assert.Equal(t, filepath.Join(r.dir, "work", "main"), ask(noCaller, "bysession", "cwd {}"))
	assert.NotEqual(t, ask(acmeAnn, "bysession", "cwd {}"), ask(acmeBob, "bysession", "cwd {}"))
	assert.Equal(t, filepath.Join(r.dir, "work", "acme"), ask(acmeAnn, "bytenant", "cwd {}"))
	assert.Contains(t, ask(noCaller, "bytenant", "cwd {}"), "no such key: tenant")
}

func TestATriggerGivesItsRunsToTheCallerThatTheEventNames(t *testing.T) {
	r := newRig(t, ok)
	publish := r.shopStream()
	r.writeSkill("triage", `trigger: {type: event, event: shop.failed, session: main, reply: shop.triaged, caller: {tenant: "{{ data.org }}", user: robot}}`, "x")
	r.start(1, agentWithSkills)
	nextReply := r.subscribe("shop.triaged")
	for _, data := range []string{`{}`, `{"org":""}`, `{"org":null}`, `{"org":{}}`, `{"org":"a\nb"}`, `{"org":"acme"}`} {
		publish("shop.failed", data)
	}
	reply := nextReply()
	assert.Equal(t, []string{"acme", "robot", "main"}, []string{reply.Tenant, reply.User, reply.Session})
	keeltest.Eventually(t, "the events that name nobody to be counted", func() bool {
		all, err := r.client.Triggers(r.ctx)
		return err == nil && all[0].Errors == 5
	})
	assert.Len(t, r.model.Requests(), 1)
}

func TestAFilterOfWaitOnCannotBeLoosened(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	publish := r.shopStream()
	r.start(1, oneAgent+`    wait_on: [shop.>, {subject: shop.paid, filter: "data.org == caller.tenant && data.order == state.order"}]`)
	wait := func(r *rig, arguments string) string {
		p := keel.Prompt{Text: "wait_for_event " + arguments}
		p.State = []byte(`{"order":7}`)
		run := r.prompt(p)
		keeltest.Await[events.ToolCall](t, r.follow(run))
		return run
	}
	ann, wide := wait(r.as(acmeAnn), `{"subject":"shop.paid","filter":"true || false"}`), wait(r.as(acmeAnn), `{"subject":"shop.>"}`)
	nobody := wait(r, `{"subject":"shop.*"}`)
	for _, data := range []string{`{"org":"globex","order":7}`, `{"org":"","order":7}`, `{"order":7}`, `{"org":"acme","order":8}`, `{"org":"acme","order":7}`} {
		publish("shop.paid", data)
	}
	publish("shop.news", "for all")
	assert.Contains(t, r.collect(ann).Ended().Output, `{"org":"acme","order":7}`)
	assert.Contains(t, r.collect(wide).Ended().Output, `{"org":"acme","order":7}`)
	assert.Contains(t, r.collect(nobody).Ended().Output, "for all")

	_, err := host.Start(r.ctx, r.inNewFolder().options(oneAgent+"    wait_on: [{subject: a, filter: data.org == tenant}]", host.Options{}))
	assert.ErrorContains(t, err, "wait_on")
}
