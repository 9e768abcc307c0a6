package host_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func TestWhichCallsWait(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, oneAgent+`    auto_approve: [mk*, write_file]
    approve: [ls, {tool: "ref*", when: "args.amount > 50 && !has(state.vip)"}, {tool: write_file, when: 'args.path.endsWith(".go")'}]
`, echoTool("refund"), echoTool("launch", tools.Sensitive()))

	for prompt, reason := range map[string]string{
		`ls {}`:                   "",
		`rm {"path":"x"}`:         "",
		`exec {"command":"true"}`: "",
		`launch {}`:               "",
		`refund {"amount":50.01}`: "args.amount > 50",
		`refund {"amount":"60"}`:  "could not be evaluated",
		`refund {}`:               "could not be evaluated",
		`write_file {"path":"a.go","content":"hi"}`: "endsWith",
	} {
		assert.Contains(t, keeltest.Await[events.ApprovalRequested](t, r.follow(r.prompt(keel.Prompt{Text: prompt}))).Reason, reason)
	}
	for _, prompt := range []string{`mkdir {"path":"d"}`, `write_file {"path":"a.txt","content":"hi"}`, `refund {"amount":50}`, `cwd {}`} {
		assert.Equal(t, events.ToolOK, keeltest.All[events.ToolResult](r.run(keel.Prompt{Text: prompt}))[0].Status, prompt)
	}
	assert.JSONEq(t, `{"amount":99}`, r.ask("default", `{"text":"refund {\"amount\":99}","state":{"vip":true}}`).Output)
	for _, twice := range []string{`{"amount":99,"amount":1}`, `{"amount":1,"Amount":99}`} {
		assert.Contains(t, r.ask("default", "refund "+twice).Output, "given twice", "the condition and the tool must read the same value")
	}
	assert.NoFileExists(t, filepath.Join(r.dir, "a.go"))
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusWaiting}), 8)
}

func TestEachAnswerIsTiedToItsCall(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, callsFromPrompt)
		r.start(3, oneAgent, echoTool("refund", tools.Sensitive()), echoTool("look"))
		run := r.prompt(keel.Prompt{Text: "refund {\"n\":1}\nrefund {\"n\":2}\nlook {}"})
		open := r.awaitApprovals(2)
		assert.Equal(t, "look", keeltest.Await[events.ToolResult](t, r.follow(run)).Name, "a call that needs no approval does not wait")

		require.ErrorContains(t, r.client.Approve(r.ctx, run, keel.Verdict{}), "name one of id0, id1")
		require.ErrorIs(t, r.client.Approve(r.ctx, run, keel.Verdict{CallID: "id2"}), keel.ErrNotWaiting)
		reply, err := r.nc.Request("keel.control.default."+run+".approve", []byte(`{"callId":"id1"}`), keeltest.Patience)
		require.NoError(t, err)
		assert.Contains(t, string(reply.Data), "call_id")

		var accepted atomic.Int32
		var people sync.WaitGroup
		for range 4 {
			people.Go(func() {
				if err := r.client.Deny(r.ctx, run, keel.Verdict{CallID: open[0].CallID, By: "ann", Reason: "too much"}); err == nil {
					accepted.Add(1)
				} else {
					assert.ErrorIs(t, err, keel.ErrNotWaiting)
				}
			})
		}
		people.Wait()
		assert.EqualValues(t, 1, accepted.Load())
		require.ErrorIs(t, r.client.Approve(r.ctx, run, keel.Verdict{CallID: open[0].CallID}), keel.ErrNotWaiting)

		require.NoError(t, r.nc.Publish("keel.control.default."+run+".approve", nil))
		assert.Equal(t, `The call was not approved, and did not run. The reason: too much|{"n":2}|{}`, r.collect(run).Ended().Output)
		r.awaitApprovals(0)
	})
}

// Every worker hears an answer, some of them late, when the next call is already waiting.
func TestOneAnswerApprovesOneCall(t *testing.T) {
	const steps = 15
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Results()) < steps {
			reply.Call("refund", "{}")
		} else {
			reply.Say("done")
		}
	})
	r.start(3, oneAgent, echoTool("refund", tools.Sensitive()))
	run, answers := r.prompt(keel.Prompt{Text: "go"}), 0
	for e, err := range r.follow(run) {
		require.NoError(t, err)
		if e.Type() == events.TypeApprovalRequested {
			answers++
			require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{By: fmt.Sprint(answers)}))
		} else if resolved, ok := e.Data.(events.ApprovalResolved); ok {
			assert.Equal(t, fmt.Sprint(answers), resolved.By)
		}
	}
	assert.Equal(t, steps, answers)
}

func TestWaitsOutliveTheirWorkerAndEndOnTime(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	config := oneAgent + "    approve: [{tool: ls, timeout: 2s}]\n"
	first := r.startWith(config, host.Options{})
	run := r.prompt(keel.Prompt{Text: "ls {}\nsleep {\"ms\":2000}"})
	forever := r.prompt(keel.Prompt{Text: "rm {\"path\":\"x\"}\nsleep {\"ms\":86400000}"})
	keeltest.Await[events.ToolCall](t, r.follow(run))
	keeltest.Await[events.ToolCall](t, r.follow(forever))
	require.NoError(t, first.Close())

	r.start(1, config)
	log := r.collect(run)
	assert.Equal(t, map[string]events.ToolStatus{"ls": "denied", "sleep": "ok"}, statuses(log))
	assert.Contains(t, log.Ended().Output, "expired")
	assert.GreaterOrEqual(t, log[len(log)-1].Time.Sub(log[0].Time), 2*time.Second)

	require.NoError(t, r.client.Cancel(r.ctx, forever, events.CancelRequested{}))
	assert.Equal(t, map[string]events.ToolStatus{"rm": "error", "sleep": "error"}, statuses(r.collect(forever)))
	require.ErrorIs(t, r.client.Approve(r.ctx, forever, keel.Verdict{}), keel.ErrNotWaiting)
}

func TestWaitingHoldsNoGoroutineAndNoMessage(t *testing.T) {
	const each = 30
	r := newRigOn(t, keeltest.Server(t), callsFromPrompt)
	r.start(1, strings.Replace(oneAgent, "{tools:", `{subagents: {allow: ["*"]}, tools:`, 1))
	for range each {
		for _, prompt := range []string{`rm {"path":"x"}`, `sleep {"ms":3600000}`, `agent__default {"task":"rm {\"path\":\"x\"}"}`} {
			r.prompt(keel.Prompt{Text: prompt})
		}
	}
	keeltest.Eventually(t, "all to wait", func() bool { return len(r.runs(keel.Filter{Status: events.StatusWaiting})) == 4*each })
	keeltest.Eventually(t, "all to be acknowledged", func() bool {
		consumer, err := r.bus().JetStream().Consumer(r.ctx, "KEEL_RUNS", "keel-agents")
		return err == nil && consumer.CachedInfo().NumAckPending == 0 && consumer.CachedInfo().NumPending == 0 && handlers() == 0
	})
	r.awaitApprovals(2 * each)
}

func TestArgumentsAreRewrittenAndBoundBeforeApproval(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	type refund struct {
		Amount   int   `json:"amount"`
		Customer int64 `json:"customer"`
	}
	r.startWith(oneAgent+"    approve: [{tool: refund, when: args.amount > 50}]\n", host.Options{
		Tools: []tools.Tool{tools.Func("refund", "", func(_ context.Context, _ tools.Call, in refund) (tools.Result, error) {
			return tools.Result{Output: fmt.Sprint(in), State: []byte(`{"refunded":true}`)}, nil
		}, tools.Bind("customer", "state.customer")), tool("state", func(_ context.Context, call tools.Call) (string, error) { return string(call.State), nil })},
		ToolMiddleware: []tools.Middleware{{
			Rewrite: func(_ context.Context, call tools.Call) (json.RawMessage, error) {
				if strings.Contains(string(call.Arguments), "666") {
					return nil, errors.New("not that amount")
				}
				return []byte(strings.Replace(string(call.Arguments), `"amount":6`, `"amount":60`, 1)), nil
			},
			Wrap: func(ctx context.Context, call tools.Call, next func(context.Context) (tools.Result, error)) (tools.Result, error) {
				result, err := next(ctx)
				result.Output = call.Name + ": " + result.Output
				return result, err
			},
		}},
	})

	state := events.PromptOptions{State: []byte(`{"customer":9007199254740993}`)}
	run := r.prompt(keel.Prompt{Text: `refund {"Customer":1,"amount":6}`, Session: "s", PromptOptions: state})
	assert.Equal(t, `{"amount":60,"customer":9007199254740993}`, string(r.awaitApprovals(1)[0].Arguments))
	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{}))
	assert.Equal(t, "refund: {60 9007199254740993}", r.collect(run).Ended().Output)
	assert.NotContains(t, string(r.model.Requests()[0].Body), "customer", "the model does not see a bound argument")

	assert.Equal(t, `state: {"customer":9007199254740993,"refunded":true}`, r.ask("default.s", "state {}").Output)
	assert.Equal(t, "The call was refused: not that amount", r.ask("default.s", `refund {"amount":666}`).Output)
	assert.Contains(t, r.ask("default.stranger", `refund {"amount":1}`).Output, "the session lacks what its argument customer is bound to")
}

func TestEachSessionCanHaveItsOwnWorkspace(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, oneAgent+"    workspace: ./work/{{ session }}\n    auto_approve: [write_file, exec]\n")
	for _, session := range []string{"ann", "../ann", "..", strings.Repeat("界", 300)} {
		log := r.run(keel.Prompt{Text: `write_file {"path":"mine.txt","content":"x"}`, Session: session})
		assert.Equal(t, events.ToolOK, statuses(log)["write_file"], log.Ended().Output)
	}
	folders, err := os.ReadDir(filepath.Join(r.dir, "work"))
	require.NoError(t, err)
	assert.Len(t, folders, 4)
	assert.FileExists(t, filepath.Join(r.dir, "work", "ann", "mine.txt"))
	assert.Contains(t, r.ask("default.bob", `read_file {"path":"../ann/mine.txt"}`).Output, "outside the workspace")
	assert.Contains(t, r.ask("default.ann", `exec {"command":"ls"}`).Output, "mine.txt")
}

func TestAProgramsOwnFolderIsNoWorkspaceByAccident(t *testing.T) {
	t.Parallel()
	h, err := host.Start(t.Context(), host.Options{Data: t.TempDir()})
	require.NoError(t, err)
	defer h.Close()
	answer, err := h.Client().Ask(keeltest.Context(t), "", keel.Prompt{Text: "What files are here?"})
	require.NoError(t, err)
	assert.Contains(t, answer.Output, "workspace")
	assert.NotContains(t, answer.Output, "host.go")
}

// guarded is a tool on the agent's host that asks for approval when reason gives one.
type guarded struct {
	reason func(tools.Call) string
	calls  atomic.Int32
}

func (*guarded) Spec() events.ToolSpec {
	return events.ToolSpec{Name: "risky", Parameters: []byte(`{"type":"object"}`), OnHost: true, Bind: map[string]string{"session": "session"}}
}

func (g *guarded) ApprovalReason(_ context.Context, call tools.Call) string { return g.reason(call) }

func (g *guarded) Call(_ context.Context, call tools.Call) (tools.Result, error) {
	g.calls.Add(1)
	return tools.Result{Output: fmt.Sprint("approved: ", call.Approved)}, nil
}

// ifSkill has a reason for calls that mention a skill.
func ifSkill(call tools.Call) string {
	if !strings.Contains(string(call.Arguments), "skill") {
		return ""
	}
	return "it changes " + string(call.Arguments[:min(len(call.Arguments), 60)])
}

func TestAGuardedCallIsAskedAboutOnceWhateverTheRulesSay(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	risky := &guarded{reason: ifSkill}
	r.start(2, oneAgent+"    auto_approve: ['*']\n    approve: [{tool: risky, when: has(args.ruled), timeout: 1h}]\n", risky)

	assert.Equal(t, "approved: false", r.run(keel.Prompt{Text: `risky {}`}).Ended().Output)

	run := r.prompt(keel.Prompt{Session: "s", Text: `risky {"skill":1}`})
	request := r.answer(false)
	assert.Equal(t, []string{`it changes {"skill":1,"session":"s"}`}, request.Warnings)
	assert.Equal(t, request.Warnings[0], request.Reason)
	assert.Equal(t, events.ToolDenied, statuses(r.collect(run))["risky"])
	assert.EqualValues(t, 1, risky.calls.Load())

	run = r.prompt(keel.Prompt{Text: `risky {"skill":1,"ruled":1}`})
	request = r.answer(true)
	assert.Equal(t, request.Warnings[0]+"; has(args.ruled)", request.Reason)
	assert.NotZero(t, request.Expires)
	log := r.collect(run)
	assert.Equal(t, "approved: true", log.Ended().Output)
	assert.Len(t, keeltest.All[events.ApprovalRequested](log), 1)

	run = r.prompt(keel.Prompt{Text: `risky {"ruled":1}`})
	assert.Empty(t, r.answer(true).Warnings)
	assert.Equal(t, "approved: false", r.collect(run).Ended().Output, "a rule's approval is not the tool's")
}

func TestAGuardedCallDoesNotRunForAReasonThatNobodyWasTold(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	var reason atomic.Value
	risky := &guarded{reason: func(tools.Call) string { return reason.Load().(string) }}
	r.start(1, oneAgent+"    approve: [risky]\n", risky)

	for _, told := range []string{"", "it is a little risky"} {
		reason.Store(told)
		run := r.prompt(keel.Prompt{Text: `risky {}`})
		r.awaitApprovals(1)
		reason.Store("it is very risky")
		r.answer(true)
		log := r.collect(run)
		assert.Equal(t, events.ToolError, statuses(log)["risky"])
		assert.Contains(t, log.Ended().Output, "because it is very risky")
	}
	assert.Zero(t, risky.calls.Load())
}

func TestAGuardIsAskedOnTheToolsHostThroughRestarts(t *testing.T) {
	// The arguments are more than a message can hold.
	r := newRig(t, calling("risky", `{"skill":"`+strings.Repeat("x", 1<<20)+`"}`))
	const config = oneAgent + "    host: far\n    approve: [risky]\n    memory: {strategy: trim}\n"
	near, far := &guarded{reason: func(tools.Call) string { return "the wrong host answered" }}, &guarded{reason: ifSkill}
	startLoop := func() *host.Host { return r.startWith(config, host.Options{Tools: []tools.Tool{near}}) }
	startFar := func() *host.Host {
		return r.startWith(config, host.Options{HostName: "far", Roles: []host.Role{host.RoleTools}, Tools: []tools.Tool{far}})
	}

	loop := startLoop()
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Await[events.LLMResponse](t, r.follow(run))
	toolHost := startFar()
	assert.Contains(t, r.awaitApprovals(1)[0].Reason, `it changes {"skill":"xxx`)

	require.NoError(t, loop.Close())
	require.NoError(t, toolHost.Close())
	startLoop()
	r.answer(true)
	startFar()
	log := r.collect(run)
	assert.Equal(t, "approved: true", keeltest.All[events.ToolResult](log)[0].Output)
	assert.Len(t, keeltest.All[events.ApprovalRequested](log), 1)
	assert.Zero(t, near.calls.Load())
}
