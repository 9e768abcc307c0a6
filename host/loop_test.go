package host_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

func TestARunFromPromptToAnswer(t *testing.T) {
	r := newRig(t, calling("add", `{"a": 1, "b": 2}`))
	type sum struct {
		A int `json:"a"`
		B int `json:"b"`
	}
	r.start(1, oneAgent, tools.Func("add", "Adds.", func(_ context.Context, _ tools.Call, in sum) (int, error) { return in.A + in.B, nil }))
	live, err := r.nc.SubscribeSync("keel.run.default.s.>")
	require.NoError(t, err)
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"

	log := r.run(keel.Prompt{Text: "1+2?", Session: "s", ID: "p1", TraceParent: trace})
	assert.Equal(t, []string{
		"run.started", "step.start", "llm.response", "tool.call", "tool.start", "tool.result", "step.end",
		"step.start", "llm.response", "step.end", "run.ended",
	}, log.Types())
	assert.Equal(t, events.RunEnded{Status: events.StatusCompleted, Output: "3", Usage: events.Usage{Input: 200, Output: 20}}, log.Ended())
	started := keeltest.All[events.RunStarted](log)[0]
	assert.Equal(t, []string{"1+2?", "p1", "main/m"}, []string{started.Input, started.PromptID, started.Model})
	call := &events.ToolCallChunk{CallID: "id0", Name: "add", Arguments: `{"a": 1, "b": 2}`}
	assert.Equal(t, []events.LLMChunk{{Attempt: 1, ToolCall: call}, {Attempt: 1, Text: "3"}}, keeltest.All[events.LLMChunk](log))

	for _, want := range log {
		msg, err := live.NextMsg(keeltest.Patience)
		require.NoError(t, err)
		var got events.Event
		require.NoError(t, got.UnmarshalJSON(msg.Data))
		assert.Equal(t, want, got, "a plain subscriber sees the same events in the same order")
		assert.Equal(t, strings.TrimSuffix(fmt.Sprintf("keel.run.default.s.%s.%s.%s", got.Run, got.Type(), got.Tool()), "."), msg.Subject)
		assert.Equal(t, trace, got.TraceParent)
	}
}

// Each result is a hand-off. If each drove the run, each would call the model.
func TestParallelResultsMakeOneModelCall(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const width, steps = 4, 10
		r := newRigOn(t, server, func(req keeltest.Request, reply *keeltest.Reply) {
			if len(req.Results()) < width*(steps-1) {
				reply.Call("meet", "{}", "meet", "{}", "meet", "{}", "meet", "{}")
			} else {
				reply.Say("done")
			}
		})
		var mu sync.Mutex
		arrived := map[string][]chan struct{}{}
		// None returns until all of its step have begun, so they run in parallel and end together.
		r.start(3, oneAgent, tool("meet", func(ctx context.Context, call tools.Call) (string, error) {
			met := make(chan struct{})
			mu.Lock()
			arrived[call.Run] = append(arrived[call.Run], met)
			if len(arrived[call.Run]) == width {
				for _, waiting := range arrived[call.Run] {
					close(waiting)
				}
				delete(arrived, call.Run)
			}
			mu.Unlock()
			select {
			case <-met:
			case <-ctx.Done():
			}
			return "met", ctx.Err()
		}))
		runs := []string{r.prompt(keel.Prompt{Text: "a"}), r.prompt(keel.Prompt{Text: "b"}), r.prompt(keel.Prompt{Text: "c"}), r.prompt(keel.Prompt{Text: "d"})}
		for _, run := range runs {
			assert.Equal(t, "done", r.collect(run).Ended().Output)
		}
		assert.Len(t, r.model.Requests(), len(runs)*steps)
	})
}

func TestCallsFarLongerThanTheAckWaitRunOnce(t *testing.T) {
	const long = 4 * bus.AckWait
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "think" {
			_ = bus.Pause(reply, long)
			reply.Say("thought")
		} else {
			calling("once", "{}", "again", "{}")(req, reply)
		}
	})
	var calls atomic.Int32
	slow := func(ctx context.Context, _ tools.Call) (string, error) {
		calls.Add(1)
		return "ok", bus.Pause(ctx, long)
	}
	r.start(2, oneAgent, tool("once", slow), tool("again", slow, tools.Idempotent()))

	thinking, working := r.prompt(keel.Prompt{Text: "think"}), r.prompt(keel.Prompt{Text: "work"})
	assert.NotContains(t, r.collect(thinking).Types(), "llm.retry")
	assert.Equal(t, "ok|ok", r.collect(working).Ended().Output)
	assert.EqualValues(t, 2, calls.Load())
	assert.Len(t, r.model.Requests(), 3)
}

// What the loop makes of these settings is in the scenarios of agents/loop.
func TestSettingsAndTheSessionsPlanReachTheLoop(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(2, oneAgent+"    max_steps: 1\n")
	result := func(p keel.Prompt) events.ToolResult {
		log := r.run(p)
		assert.Equal(t, events.StatusMaxSteps, log.Ended().Status)
		return keeltest.All[events.ToolResult](log)[0]
	}

	const plan = "1. [pending] read"
	assert.Equal(t, plan, result(keel.Prompt{Session: "s", Text: `todo {"items":[{"text":"read","status":"pending"}]}`}).Output)
	assert.Equal(t, plan, result(keel.Prompt{Session: "s", Text: "todo {}"}).Output)
	assert.Equal(t, "The plan is empty.", result(keel.Prompt{Session: "other", Text: "todo {}"}).Output)

	assert.Equal(t, events.ToolDenied, result(keel.Prompt{Text: "cwd {}", PromptOptions: events.PromptOptions{Tools: []string{"ls"}}}).Status)
	assert.Equal(t, []string{"ls"}, r.lastRequest().Tools)
}

func TestFaultyCallsGoBackToTheModel(t *testing.T) {
	r := newRig(t, calling(
		"read_file", `{"path":[7]}`, "read_file", `{"path":`, "raed_file", "{}", "secret", "{}",
		"panics", "{}", "fails", "{}", "hangs", "{}", "chatty", "{}", "a.b c>", "{}"))
	stuck := make(chan struct{})
	defer close(stuck)
	r.start(1, strings.Replace(oneAgent, `{allow: ["*"]}`, "{deny: [sec*]}", 1)+"    max_tool_output: 300\n",
		tool("secret", func(context.Context, tools.Call) (string, error) { t.Error("a denied tool ran"); return "", nil }),
		tool("panics", func(context.Context, tools.Call) (string, error) { panic("boom") }),
		tool("fails", func(context.Context, tools.Call) (string, error) { return "", errors.New("no stock") }),
		tool("hangs", func(context.Context, tools.Call) (string, error) { <-stuck; return "", nil }, tools.Timeout(50*time.Millisecond)),
		constantTool("chatty", strings.Repeat("é", 1000)))

	log := r.run(keel.Prompt{Text: "go"})
	assert.Equal(t, events.StatusCompleted, log.Ended().Status)
	assert.Equal(t, map[string]events.ToolStatus{
		"read_file": "error", "raed_file": "error", "secret": "denied", "panics": "error", "fails": "error", "hangs": "unknown", "chatty": "ok", "a.b c>": "error",
	}, statuses(log))
	assert.Len(t, keeltest.All[events.ToolCall](log), 4, "a call that cannot run is never released")

	requests := r.model.Requests()
	assert.NotContains(t, requests[0].Tools, "secret")
	for i, want := range []string{
		"at /path: got array, want string", "not a JSON object", `did you mean "read_file"?`, "not permitted",
		"the tool panicked: boom", "no stock", "timed out after 50ms", "[cut: the output has 2000 bytes]", "There is no tool",
	} {
		assert.Contains(t, requests[1].Results()[i], want)
	}
	assert.Len(t, r.runs(keel.Filter{Unknown: true}), 1)
}

func TestServiceTools(t *testing.T) {
	r := newRig(t, calling("lookup", `{"id":"7"}`, "broken", "{}", "absent", "{}", "silent", "{}"))
	r.start(1, oneAgent+`
tools:
  lookup: {subject: shop.get, parameters: {type: object, properties: {id: {type: string}}}}
  broken: {subject: shop.broken}
  absent: {subject: shop.absent, timeout: 3s}
  silent: {subject: shop.silent, timeout: 200ms}
`)
	requests := make(chan *nats.Msg, 10)
	serve := func(subject string, handle nats.MsgHandler) {
		_, err := r.nc.Subscribe(subject, handle)
		require.NoError(t, err)
	}
	serve("shop.silent", func(*nats.Msg) {})
	serve("shop.broken", func(msg *nats.Msg) {
		_ = msg.RespondMsg(&nats.Msg{Header: nats.Header{micro.ErrorHeader: {"no such order"}, micro.ErrorCodeHeader: {"404"}}})
	})
	run := r.prompt(keel.Prompt{Text: "go", Session: "a\r\nb"})
	// This service comes up only after other calls have timed out, and is still reached.
	for e, err := range r.follow(run) {
		require.NoError(t, err)
		if result, ok := e.Data.(events.ToolResult); ok && result.Name == "absent" {
			break
		}
	}
	serve("shop.get", func(msg *nats.Msg) { requests <- msg; _ = msg.Respond([]byte("shipped")) })

	log := r.collect(run)
	assert.Equal(t, map[string]events.ToolStatus{"lookup": "ok", "broken": "error", "absent": "error", "silent": "unknown"}, statuses(log))
	assert.Contains(t, log.Ended().Output, "shipped|404 no such order|the call did not begin: nobody is listening on shop.absent|")
	require.Len(t, requests, 1)
	request := <-requests
	assert.JSONEq(t, `{"id":"7"}`, string(request.Data))
	assert.Equal(t, []string{run, "a=0D=0Ab", run + ":id0"},
		[]string{request.Header.Get("Keel-Run"), request.Header.Get("Keel-Session"), request.Header.Get("Idempotency-Key")})
}

func TestLargePayloadsSurviveTheLogAndTheSession(t *testing.T) {
	keeltest.Heavy(t)
	big := strings.Repeat("0123456789", 200_000)
	r := newRig(t, calling("big", "{}"))
	r.start(2, oneAgent+"    max_tool_output: 3000000\nmodels:\n  m: {provider: main, id: m, context_window: 2000000}\n", constantTool("big", big))
	assert.True(t, r.ask("default.s", strings.Repeat("x", 500<<10)).Output == big)
	assert.True(t, r.run(keel.Prompt{Text: "more", Session: "s"}).Ended().Output == big)
	assert.True(t, r.model.Requests()[2].Messages[2].Text == big, "the next turn has it")
}

func TestSplitRoles(t *testing.T) {
	r := newRig(t, calling("where", "{}"))
	at := func(name string) []tools.Tool { return []tools.Tool{constantTool("where", name, tools.OnHost())} }
	config := oneAgent + "    host: far\n"
	r.startWith(config, host.Options{Roles: []host.Role{host.RoleAgents}, Tools: at("agents"), HostName: "far"})
	r.startWith(config, host.Options{Roles: []host.Role{host.RoleTools}, Tools: at("near")})
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Await[events.ToolCall](t, r.follow(run))

	r.startWith(config, host.Options{Roles: []host.Role{host.RoleTools}, Tools: at("far"), HostName: "far"})
	assert.Equal(t, "far", r.collect(run).Ended().Output)
}

func TestAWorkerLeavesAnAgentToOneThatHasIt(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	r.inNewFolder().start(1, strings.Replace(oneAgent, "default:", "other:", 1))
	for i := range 10 {
		for _, agent := range []string{"default", "other"} {
			assert.Equal(t, fmt.Sprint(i), r.ask(agent, fmt.Sprint(i)).Output)
		}
	}
}

func TestARunKeepsThePinnedAgentThroughANewConfig(t *testing.T) {
	r := newRig(t, calling("wait", "{}"))
	old := r.startWith(oneAgent+"    system: old\n", host.Options{Roles: []host.Role{host.RoleAgents}, Tools: []tools.Tool{tool("wait", nil)}})
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Await[events.ToolCall](t, r.follow(run))
	require.NoError(t, old.Close())

	r.start(1, oneAgent+"    system: new\n", constantTool("wait", "ok"))
	r.collect(run)
	r.run(keel.Prompt{Text: "go"})
	requests := r.model.Requests()
	assert.Equal(t, [][]string{{"old"}, {"new"}}, [][]string{requests[1].System, requests[2].System})
}

// A lone worker on the embedded server begins a step before its hand-off is delivered.
func TestEachStepCallsTheModelOnceWithOrWithoutAHeadStart(t *testing.T) {
	const runs, steps, callsAtOnce = 12, 4, 3
	for _, others := range []int{0, 1} {
		t.Run(fmt.Sprint(others, " other workers"), func(t *testing.T) {
			t.Parallel()
			ctx := keeltest.Context(t)
			var calls atomic.Int32
			model := providers.Func(func(_ context.Context, req providers.Request) (response events.LLMResponse, _ error) {
				calls.Add(1)
				response.Text = "Noted."
				for len(req.Messages) < (steps-1)*(1+callsAtOnce) && len(response.ToolCalls) < callsAtOnce {
					response.ToolCalls = append(response.ToolCalls, events.NewToolCall("", "note", "{}"))
				}
				return response, nil
			})
			start := func(opts host.Options) *host.Host {
				opts.Providers = []providers.Service{{Name: "fake", Provider: model}}
				opts.Tools = []tools.Tool{tools.Func("note", "Takes note.", func(context.Context, tools.Call, struct{}) (string, error) { return "ok", nil })}
				opts.Agents = []agents.Agent{{Name: "a", Model: "fake/m", Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"note"}}}}}
				h, err := host.Start(ctx, opts)
				require.NoError(t, err)
				t.Cleanup(func() { require.NoError(t, h.Close()) })
				return h
			}
			h := start(host.Options{Data: t.TempDir(), Listen: "127.0.0.1:0"})
			for range others {
				start(host.Options{NATS: h.URL()})
			}

			var askers sync.WaitGroup
			for range runs {
				askers.Go(func() {
					for e, err := range h.Client().Stream(ctx, "a", keel.Prompt{Text: "go"}) {
						if assert.NoError(t, err) {
							assert.NotEqual(t, events.TypeLLMRetry, e.Type())
						}
					}
				})
			}
			askers.Wait()
			assert.EqualValues(t, runs*steps, calls.Load())
			verified.AllRuns(t, h.Client())
		})
	}
}

func TestCancelStopsTheModelCallAndPassesOverAQueuedRun(t *testing.T) {
	hungUp := make(chan struct{})
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() != "long" {
			echo(req, reply)
			return
		}
		reply.Text("once upon")
		<-reply.Done()
		close(hungUp)
	})
	r.start(2, oneAgent)
	running := r.prompt(keel.Prompt{Text: "long", Session: "s"})
	queued := r.prompt(keel.Prompt{Text: "never", Session: "s"})
	last := r.prompt(keel.Prompt{Text: "last", Session: "s"})
	keeltest.Await[events.LLMChunk](t, r.follow(running))
	assert.Equal(t, "free", r.ask("default.other", "free").Output, "a busy session holds up no other")

	var listed []events.Status
	for _, run := range r.runs(keel.Filter{Session: "s"}) {
		listed = append(listed, run.Status)
	}
	assert.ElementsMatch(t, []events.Status{"queued", "queued", "running"}, listed)
	for _, err := range r.client.Replay(r.ctx, queued) {
		assert.Fail(t, "a queued run has no events, and is no error", err)
	}

	why := events.CancelRequested{By: "ann", Reason: "typo"}
	require.NoError(t, r.client.Cancel(r.ctx, queued, why))
	log := r.collect(queued)
	assert.Equal(t, []string{"run.started", "cancel.requested", "run.ended"}, log.Types())
	assert.Equal(t, why, log[1].Data)

	reply, err := r.nc.Request("keel.control.other."+running+".cancel", nil, keeltest.Patience)
	require.NoError(t, err)
	assert.Contains(t, string(reply.Data), "no such run", "the subject's agent must be the run's")
	reply, err = r.nc.Request("keel.control.default."+running+".cancel", nil, keeltest.Patience)
	require.NoError(t, err)
	assert.JSONEq(t, `{"run":"`+running+`","ok":true}`, string(reply.Data))
	keeltest.Receive(t, "the HTTP request to end", hungUp)
	assert.Equal(t, events.StatusCancelled, r.collect(running).Ended().Status)

	r.collect(last)
	assert.Equal(t, []string{"long", "once upon\n[This answer was cut off here, before its end.]", "last"}, texts(r.model.Requests()[2].Messages))
	require.NoError(t, r.client.Cancel(r.ctx, running, why), "a second cancel agrees with the first")
	require.ErrorIs(t, r.client.Cancel(r.ctx, last, why), keel.ErrEnded)
	require.ErrorIs(t, r.client.Cancel(r.ctx, "r_nope", why), keel.ErrUnknownRun)
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusCancelled}), 2)
	assert.Empty(t, r.runs(keel.Filter{Since: time.Now()}))
}

func TestCancelStopsToolsAndLeavesAValidHistory(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "go" {
			reply.Call("pay", "{}", "look", "{}")
		} else {
			echo(req, reply)
		}
	})
	told := make(chan string, 4)
	r.start(2, oneAgent, blocking("pay", nil, told), blocking("look", nil, told, tools.Idempotent()))
	run := r.prompt(keel.Prompt{Text: "go", Session: "s"})
	for _, want := range []string{"began", "began", "stopped", "stopped"} {
		if want == "stopped" {
			require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
		}
		assert.Equal(t, want, keeltest.Receive(t, "a tool", told))
	}
	assert.Equal(t, map[string]events.ToolStatus{"pay": "unknown", "look": "error"}, statuses(r.collect(run)))
	assert.Equal(t, "next", r.ask("default.s", "next").Output)
}
