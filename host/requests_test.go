package host_test

import (
	"encoding/json"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

const shopAgent = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default:
    model: main/m
    permissions: {skills: {allow: ["*"]}}
    wait_on: [shop.shipments.>]
`

const refundTool = "tools:\n  refund: {subject: shop.refund, description: Refunds.}\n"

// refusals counts the answers that a host has held back.
type refusals struct{ atomic.Int32 }

func (c *refusals) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "no answer may go there") {
		c.Add(1)
	}
	return len(line), nil
}

func (c *refusals) options() host.Options {
	return host.Options{Logger: slog.New(slog.NewTextHandler(c, &slog.HandlerOptions{Level: slog.LevelWarn}))}
}

// expectNothingOn returns a check that nothing has been published on a subject.
func (r *rig) expectNothingOn(subject string) func() {
	sub, err := r.nc.SubscribeSync(subject)
	require.NoError(r.t, err)
	return func() {
		require.NoError(r.t, r.nc.Flush())
		pending, _, err := sub.Pending()
		require.NoError(r.t, err)
		assert.Zero(r.t, pending, subject)
	}
}

// endOf sends a message, and returns how the run of the prompt with its id ends.
func (r *rig) endOf(msg *nats.Msg, id string) events.RunEnded {
	ended := r.subscribe("keel.run.default.*." + events.RefOf("default", "", id).Run + ".run.ended")
	if msg.Header == nil {
		msg.Header = nats.Header{}
	}
	msg.Header.Set("ce-id", id)
	require.NoError(r.t, r.nc.PublishMsg(msg))
	return ended().Data.(events.RunEnded)
}

func (r *rig) refusesToAnswerOn(reply string) {
	silent := r.expectNothingOn(reply)
	for _, msg := range []*nats.Msg{
		{Subject: "keel.ask.default", Reply: reply, Data: []byte("hi")},
		{Subject: "keel.prompt.default", Header: nats.Header{"keel-reply": {reply}}, Data: []byte("hi")},
	} {
		ended := r.endOf(msg, nats.NewInbox())
		require.NotNil(r.t, ended.Error, reply)
		assert.Contains(r.t, ended.Error.Message, "no answer may go there")
	}
	silent()
}

func TestNoAnswerGoesOntoAReservedSubject(t *testing.T) {
	r := newRig(t, echo)
	r.writeSkill("triage", "trigger: {type: event, event: shop.*.failed, reply: shop.triaged}", "x")
	var refused refusals
	r.startWith(shopAgent+refundTool, refused.options())
	for _, reply := range []string{
		"keel.prompt.other.x", "keel.control.default.r.approve", "$KV.KEEL_RATES.x", "$SRV.PING", "other.*",
		"shop.refund", "shop.payments.failed", "shop.triaged", "shop.shipments.7.sent",
	} {
		r.refusesToAnswerOn(reply)
		silent := r.expectNothingOn(reply)
		for subject, body := range map[string]string{
			"keel.control.default.r.cancel": "", "keel.skills.list": "", "keel.skills.show": "triage", "keel.mcp.remove.x": "",
			"keel.mcp.add.x": "?", "keel.guide.local": "{}", "keel.llm": `{"text": "hi"}`,
			"$SRV.PING.keel": "", "$SRV.INFO": "", "$SRV.STATS.keel": "",
		} {
			before := refused.Load()
			require.NoError(t, r.nc.PublishRequest(subject, reply, []byte(body)))
			keeltest.Eventually(t, subject+" to be refused", func() bool { return refused.Load() > before })
		}
		silent()
	}
	assert.Empty(t, r.model.Requests())
}

func TestAnswersStayOffTheSubjectsOfOtherWorkersAndOfReloads(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(shopAgent, host.Options{Roles: []host.Role{host.RoleAgents}})

	other := r.inNewFolder()
	other.startWith(oneAgent+refundTool, host.Options{Roles: []host.Role{host.RoleTools}})
	r.refusesToAnswerOn("shop.refund")

	// The process that has a trigger is down, and its events are kept for it.
	gone := r.inNewFolder()
	gone.writeSkill("late", "trigger: {type: event, event: shop.late.>}", "x")
	require.NoError(t, gone.startWith(shopAgent, host.Options{Roles: []host.Role{host.RoleTriggers}}).Close())
	registry, err := r.jetStream().Stream(r.ctx, "KV_KEEL_REGISTRY")
	require.NoError(t, err)
	require.NoError(t, registry.Purge(r.ctx))
	other.startWith(oneAgent, host.Options{Roles: []host.Role{host.RoleTools}}) // Its advertisement has the others read again.
	r.refusesToAnswerOn("shop.late.7")

	r.options(shopAgent+"tools:\n  ship: {subject: shop.ship, description: Ships.}\n", host.Options{})
	r.refusesToAnswerOn("shop.ship")
	r.writeSkill("new", "trigger: {type: event, event: shop.new}", "x")
	r.refusesToAnswerOn("shop.new")
}

func TestAReplySubjectIsCheckedAgainWhenTheRunEnds(t *testing.T) {
	began, release := make(chan struct{}), make(chan struct{})
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { close(began); <-release; reply.Say("ok") })
	var refused refusals
	r.startWith(shopAgent, refused.options())
	silent := r.expectNothingOn("shop.new")
	require.NoError(t, r.nc.PublishRequest("keel.ask.default", "shop.new", []byte("hi")))
	keeltest.Receive(t, "the model call", began)
	r.writeSkill("new", "trigger: {type: event, event: shop.new}", "x")
	close(release)
	keeltest.Eventually(t, "the answer to be held back", func() bool { return refused.Load() > 0 })
	silent()
}

func TestAnyOtherInboxIsAnswered(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, shopAgent+refundTool)
	nc, err := nats.Connect(r.server.URL, nats.CustomInboxPrefix("shop.inbox.ann"))
	require.NoError(t, err)
	defer nc.Close()
	request := func(subject, body string) []byte {
		answer, err := nc.RequestWithContext(r.ctx, subject, []byte(body))
		require.NoError(t, err, subject)
		return answer.Data
	}
	assert.Contains(t, string(request("keel.ask.default", "hi")), `"output":"hi"`)
	assert.Contains(t, string(request("keel.llm", `{"text": "hi"}`)), `"text":"hi"`)

	var info micro.Info
	require.NoError(t, json.Unmarshal(request("$SRV.INFO.keel", ""), &info))
	assert.Equal(t, []micro.EndpointInfo{{Name: "default", Subject: "keel.llm", QueueGroup: "q"}}, info.Endpoints)
	var stats micro.Stats
	require.NoError(t, json.Unmarshal(request("$SRV.STATS.keel."+info.ID, ""), &stats))
	assert.Equal(t, 1, stats.Endpoints[0].NumRequests)
}

func TestOnlyATriggerNamesATriggersReply(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("ok") })
	r.writeSkill("triage", "trigger: {type: event, event: shop.failed, reply: shop.refund}", "x")
	r.start(1, shopAgent+refundTool)

	silent := r.expectNothingOn("shop.refund")
	forged := nats.Header{"Keel-Trigger": {`{"event_id":"e1","reply":"shop.refund","depth":1}`}}
	fromGo := keel.Prompt{Text: "hi"}
	fromGo.Trigger = &events.Cause{EventID: "e1", Reply: "shop.refund", Depth: 1}
	for _, ended := range []events.RunEnded{
		r.endOf(&nats.Msg{Subject: "keel.prompt.default", Header: forged, Data: []byte("hi")}, "1"),
		r.endOf(&nats.Msg{Subject: "keel.ask.default", Reply: nats.NewInbox(), Header: forged, Data: []byte("hi")}, "2"),
		r.run(fromGo).Ended(),
	} {
		require.NotNil(t, ended.Error)
		assert.Contains(t, ended.Error.Message, "no trigger sent it")
	}
	inBody := `{"text": "hi", "trigger": {"event_id": "e1", "reply": "shop.refund"}}`
	r.endOf(&nats.Msg{Subject: "keel.prompt.default", Data: []byte(inBody)}, "3")
	silent()

	reply := r.subscribe("shop.refund")
	require.NoError(t, r.nc.Publish("shop.failed", []byte("real")))
	assert.NotEqual(t, "e1", reply().CausationID)
}

func TestABadPublishedPromptEndsAsARunWithTheFix(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	for fix, msg := range map[string]*nats.Msg{
		`did you mean "session"?`:  {Data: []byte(`{"text": "hi", "sesion": "s"}`)},
		`"text" is missing`:        {Data: []byte(`{"state": {"token": "secret"}}`)},
		"is not one JSON object":   {Data: []byte(`{"text": "hi", "state": {"token": "secret"},}`)},
		`no header "Keel-Session"`: {Data: []byte("hi"), Header: nats.Header{"Keel-Session": {"s"}}},
		"multipart":                {Data: []byte("--x"), Header: nats.Header{"Content-Type": {"multipart/form-data; boundary=x"}}},
	} {
		msg.Subject = "keel.prompt.default"
		ended := r.endOf(msg, nats.NewInbox())
		require.NotNil(t, ended.Error, fix)
		assert.Contains(t, ended.Error.Message, fix)
	}
	assert.Empty(t, r.model.Requests())

	// These are the headers of a tool whose subject is an agent's.
	called := &nats.Msg{Subject: "keel.ask.default", Data: []byte("hi"), Header: nats.Header{"Keel-Run": {"r_1"}, "Keel-Session": {"s"}}}
	assert.Equal(t, "hi", r.endOf(called, "called").Output)

	const onePixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
	r.ask("default", `{"state": {"token": "secret"}, "attachments": [{"data": "`+onePixel+`"}]}`)
	assert.Contains(t, string(r.lastRequest().Body), "image/png")
	assert.NotContains(t, string(r.lastRequest().Body), "secret")
}

func TestARequestWithAnUnknownFieldIsRefused(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	for _, c := range [][3]string{
		{"keel.llm", `{"text": "hi", "modl": "m"}`, `unknown field "modl"`},
		{"keel.llm", `{"system": "hi"}`, `"text" is missing`},
		{"keel.skills.list", `{"tags": "a"}`, `unknown field "tags"`},
		{"keel.control.default.r.approve", `{} {"call_id": "c"}`, "not JSON"},
	} {
		answer, err := r.nc.RequestWithContext(r.ctx, c[0], []byte(c[1]))
		require.NoError(t, err)
		assert.Equal(t, "400", answer.Header.Get(micro.ErrorCodeHeader))
		assert.Contains(t, answer.Header.Get(micro.ErrorHeader), c[2])
	}
}
