package host_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
)

var retryingAgent = strings.Replace(oneAgent, "retry_for: 0s", "retry_for: 5m", 1)

func TestAnUnreachableModelEndsTheRunAndSpoilsNoSession(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, fmt.Sprintf(`
providers:
  down: {type: OpenAI-Chat, base_url: "http://127.0.0.1:%d/v1", retry_for: 1s}
  up: {type: openai-chat, base_url: "$MODEL/"}
models:
  spare: {provider: up, id: m}
agents:
  default: {model: down/m}
`, keeltest.FreePort(t)))

	log := r.run(keel.Prompt{Text: "lost", Session: "s"})
	assert.Contains(t, log.Types(), "llm.retry")
	require.NotNil(t, log.Ended().Error)
	assert.Equal(t, events.SourceProvider, log.Ended().Error.Source)
	assert.Regexp(t, `^down/m: .*base_url.*tried \d+ times`, log.Ended().Error.Message)

	assert.Equal(t, "again", r.run(keel.Prompt{Text: "again", Session: "s", Model: "spare"}).Ended().Output)
	assert.Len(t, r.model.Requests()[0].Messages, 1)
}

func TestACutStreamIsRetriedAndItsChunksAreVoid(t *testing.T) {
	var calls atomic.Int32
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) {
		switch calls.Add(1) {
		case 1:
			reply.Text("half an ans")
		case 2:
			reply.Text("then silence")
			<-reply.Done()
		default:
			reply.Say("whole")
		}
	})
	r.start(2, strings.Replace(retryingAgent, "5m", "5m, stall_timeout: 1s", 1))
	run := r.prompt(keel.Prompt{Text: "go"})
	assert.Equal(t, "whole", r.collect(run).Ended().Output)

	replay := keeltest.Collect(t, r.client.Replay(r.ctx, run))
	assert.Equal(t, []events.LLMChunk{{Attempt: 3, Text: "whole"}}, keeltest.All[events.LLMChunk](replay))
	assert.Contains(t, keeltest.All[events.LLMRetry](replay)[1].Error, "stalled")
}

func TestAWaitForAProviderObeysRetryAfterAndOutlivesTheWorker(t *testing.T) {
	var calls atomic.Int32
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "go" && calls.Add(1) > 1 {
			reply.Say("at last")
			return
		}
		reply.Header().Set("Retry-After", map[string]string{"go": "2", "give up": "200"}[req.Prompt()])
		reply.Fail(http.StatusTooManyRequests, "slow down")
	})
	first := r.startWith(retryingAgent, host.Options{})
	run, abandoned := r.prompt(keel.Prompt{Text: "go"}), r.prompt(keel.Prompt{Text: "give up"})
	assert.Contains(t, keeltest.Await[events.TimerSet](t, r.follow(run)).Reason, "slow down")
	keeltest.Await[events.TimerSet](t, r.follow(abandoned))
	require.NoError(t, first.Close())
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusWaiting}), 2)

	r.start(1, retryingAgent)
	log := r.collect(run)
	assert.Equal(t, "at last", log.Ended().Output)
	assert.GreaterOrEqual(t, r.model.Requests()[2].Time.Sub(log[1].Time), 2*time.Second)
	require.NoError(t, r.client.Cancel(r.ctx, abandoned, events.CancelRequested{}))
	assert.Equal(t, events.StatusCancelled, r.collect(abandoned).Ended().Status)
}

func TestFallback(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch {
		case req.Model == "first" || req.Prompt() == "nobody":
			reply.Fail(http.StatusNotFound, "The model does not exist")
		case req.Model == "second":
			reply.Fail(http.StatusServiceUnavailable, "overloaded")
		default:
			calling("ls", "{}")(req, reply)
		}
	})
	r.start(2, `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
models:
  third: {provider: main, temperature: 0.9, max_output_tokens: 77, price: {input: 1, output: 10}}
agents:
  default:
    model: main/first
    fallback: [main/second, third]
    temperature: 0.1
    options: {reasoning_effort: low}
    permissions: {tools: {allow: [ls]}}
`)
	log := r.run(keel.Prompt{Text: "go"})
	assert.InDelta(t, 2*(100*1+10*10)/1e6, log.Ended().Usage.Dollars, 1e-12)
	requests := r.model.Requests()
	var models []string
	for _, req := range requests {
		models = append(models, req.Model)
	}
	assert.Equal(t, []string{"first", "second", "third", "third"}, models, "the run stays with the model that answered")
	assert.Contains(t, string(requests[0].Body), `"reasoning_effort":"low"`)
	assert.Contains(t, string(requests[0].Body), `"temperature":0.1`)
	assert.NotRegexp(t, "reasoning_effort|temperature", string(requests[1].Body), "the agent's settings are for its own model")
	assert.Regexp(t, `tokens":77`, string(requests[2].Body))
	assert.Contains(t, string(requests[2].Body), `"temperature":0.9`)

	failed := r.run(keel.Prompt{Text: "nobody"})
	assert.Regexp(t, "main/first: .*; main/second: .*; main/third: ", failed.Ended().Error.Message)
	assert.NotContains(t, failed.Types(), "timer.set", "an unknown model fails at once")
}

func TestABadKeyFailsAtOnceAndIsStoredNowhere(t *testing.T) {
	const key, vendorKey = "sk-test-0123456789abcdef", "sk-vendor-0123456789"
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		reply.Fail(http.StatusUnauthorized, "Incorrect API key: "+req.Header.Get("Authorization"))
	})
	r.write(".env", "MY_KEY="+key+"\nOPENAI_API_KEY="+vendorKey)
	var logged logBuffer
	h := r.startWith(`
providers:
  main: {type: openai-chat, base_url: "$MODEL", api_key: "${MY_KEY}"}
  keyless: {type: openai-chat, base_url: "$MODEL"}
agents:
  default: {model: main/m, fallback: [keyless/m]}
`, host.Options{Logger: slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug}))})

	assert.Contains(t, r.run(keel.Prompt{Text: "go"}).Ended().Error.Message, "providers.main.api_key")
	requests := r.model.Requests()
	require.Len(t, requests, 2)
	assert.Equal(t, "Bearer "+key, requests[0].Header.Get("Authorization"))
	assert.NotContains(t, fmt.Sprint(requests[1].Header), "sk-", "a vendor's key goes to no other server")

	require.NoError(t, h.Close())
	assert.NotContains(t, logged.String(), key)
	searched := 0
	for stream := range r.bus().JetStream().StreamNames(r.ctx).Name() {
		for msg, err := range r.bus().Streams.Walk(r.ctx, stream, ">", 0) {
			require.NoError(t, err)
			assert.NotRegexp(t, key+"|"+vendorKey, string(msg.Data), msg.Subject)
			searched++
		}
	}
	assert.Greater(t, searched, 5)
}

func TestOutputSchema(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch first := req.Messages[0].Text; {
		case first == "mends" && len(req.Messages) > 1:
			reply.Say(`{"n": 2}`)
		case first == "cut off":
			reply.Text(`{"n"`)
			reply.Finish("length")
		default:
			reply.Say(first)
		}
	})
	r.start(1, strings.Replace(oneAgent, `["*"]`, "[]", 1)+"    output_schema: {type: object, required: [n], properties: {n: {type: integer}}}\n")

	assert.Equal(t, `{"n":12345678901234567890}`, string(r.ask("default", "```json\n{\"n\": 12345678901234567890}\n```").Result))
	assert.Contains(t, string(r.model.Requests()[0].Body), `"response_format"`)
	assert.JSONEq(t, `{"n":2}`, string(r.ask("default", "mends").Result))
	assert.Contains(t, r.model.Requests()[2].Prompt(), "not JSON")

	stubborn := r.ask("default", `{"n": "one"}`)
	assert.Equal(t, []any{events.StatusError, `{"n": "one"}`, 5}, []any{stubborn.Status, stubborn.Output, len(r.model.Requests())}, "one repair, and no more")
	assert.Contains(t, stubborn.Error.Message, "at /n: got string, want integer")

	cut := r.ask("default", "cut off")
	assert.Equal(t, []any{events.StatusError, `{"n"`}, []any{cut.Status, cut.Output})
	assert.Equal(t, "[1]", string(r.ask("default", `{"text":"[1]","output_schema":{"type":"array"}}`).Result))
}

func TestImagesReachOnlyModelsThatSee(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("ok") })
	r.start(1, oneAgent+"models:\n  blind: {provider: main, vision: false}\n")
	const pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
	const image = `"attachments":[{"data":"` + pixel + `"}]`
	r.ask("default.s", `{"text":"look",`+image+`}`)
	r.ask("default.s", `{"text":"and now?","model":"blind"}`)
	requests := r.model.Requests()
	assert.Contains(t, string(requests[0].Body), "data:image/png;base64,"+pixel)
	assert.NotContains(t, string(requests[1].Body), pixel)
	assert.Contains(t, r.ask("default", `{"text":"look","model":"blind",`+image+`}`).Error.Message, "takes no images")
}

func TestCustomProvidersMiddlewareAndDirectCalls(t *testing.T) {
	r := newRig(t, echo)
	custom := providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
		if req.Model == "faulty" {
			panic("boom")
		}
		return events.LLMResponse{Text: req.Model + strings.Join(req.System, "")}, nil
	})
	signing := func(next providers.Provider) providers.Provider {
		return providers.Func(func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
			req.System = append(req.System, " signed")
			return next.Generate(ctx, req)
		})
	}
	r.startWith("agents: {default: {model: mine/fine}, faulty: {model: mine/faulty}}", host.Options{
		Providers: []providers.Service{{Name: "mine", Provider: custom}}, ModelMiddleware: []providers.Middleware{signing},
	})
	assert.Contains(t, r.ask("faulty", "go").Error.Message, "the provider panicked: boom")
	assert.Equal(t, "fine signed", r.ask("default", "go").Output)

	response, err := r.client.Generate(r.ctx, keel.ModelCall{Text: "go", Model: "mine/any-id", System: "!"})
	require.NoError(t, err)
	assert.Equal(t, "any-id! signed", response.Text)
	_, err = r.client.Generate(r.ctx, keel.ModelCall{Text: "go", Model: "mien/x"})
	require.ErrorContains(t, err, `did you mean "mine"?`)
	assert.Len(t, r.runs(keel.Filter{}), 2, "a direct call is no run")
}

// handlers counts the goroutines that hold a message. It sees every host in the
// process, so tests that use it are not parallel.
func handlers() int {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2)
	return strings.Count(stacks.String(), "bus.(*Consumer).deliver(")
}

func TestManyPromptsOutlastAnOutage(t *testing.T) {
	// They are several pulls' worth, and their attempts take the rate limit more than seven seconds.
	const prompts, perMinute = 100, 2400
	var up atomic.Bool
	var failures atomic.Int32
	r := newRigOn(t, keeltest.Server(t), func(req keeltest.Request, reply *keeltest.Reply) {
		if up.Load() {
			echo(req, reply)
			return
		}
		switch failure := failures.Add(1); {
		case failure == 1:
			assert.Positive(t, handlers(), "a run that is at work is counted")
		case failure > prompts+prompts/2:
			// Quick retries have pressed the rate limit. From now on there are times when all runs wait.
			reply.Header().Set("Retry-After", "4")
		}
		reply.Fail(http.StatusServiceUnavailable, "down")
	})
	config := strings.Replace(retryingAgent, "5m", fmt.Sprint("5m, requests_per_minute: ", perMinute), 1)
	for range 2 {
		r.startWith(config, host.Options{Logger: slog.New(slog.DiscardHandler)})
	}

	var runs []string
	for i := range prompts {
		runs = append(runs, r.prompt(keel.Prompt{Text: fmt.Sprint(i)}))
	}
	for _, run := range runs {
		keeltest.Await[events.TimerSet](t, r.follow(run))
	}
	keeltest.Eventually(t, "two failures for each run", func() bool { return failures.Load() >= 2*prompts })
	keeltest.Eventually(t, "the waiting runs to let go of their goroutines", func() bool { return handlers() < prompts/20 })
	up.Store(true)

	for i, run := range runs {
		require.Equal(t, fmt.Sprint(i), r.collect(run).Ended().Output)
	}
	// A turn may be used a second late, so five seconds may hold the turns of six.
	requests := r.model.Requests()
	const most = perMinute / 60 * 7
	for i := range max(len(requests)-most, 0) {
		require.Greater(t, requests[i+most].Time.Sub(requests[i].Time), 5*time.Second)
	}
	assert.Greater(t, len(requests), most)
}

func TestTheRateLimitHoldsAcrossProcesses(t *testing.T) {
	const prompts = 12
	r := newRig(t, echo)
	r.start(3, strings.Replace(oneAgent, "0s", "0s, requests_per_minute: 180", 1))
	began := time.Now()
	var runs []string
	for range prompts {
		runs = append(runs, r.prompt(keel.Prompt{Text: "go"}))
	}
	for _, run := range runs {
		assert.NotContains(t, r.collect(run).Types(), "llm.retry")
	}
	for i, req := range r.model.Requests() {
		assert.GreaterOrEqual(t, req.Time.Sub(began), time.Duration(i)*time.Second/3)
	}
}

func TestCancelledRunsGiveBackTheirTurns(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, strings.Replace(oneAgent, "0s", "0s, requests_per_minute: 1", 1))
	r.ask("default", "takes this minute's turn")
	turnOf := func() (string, time.Time) {
		run := r.prompt(keel.Prompt{Text: "go", Session: "s"})
		return run, keeltest.Await[events.TimerSet](t, r.follow(run)).Until
	}
	run, first := turnOf()
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	_, second := turnOf()
	assert.Equal(t, first, second)
}

func TestARunStaysWithWorkersThatHaveItsProvider(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Results()) < 5 {
			reply.Call("cwd", "{}")
		} else {
			reply.Say("done")
		}
	})
	r.startWith(oneAgent, host.Options{})
	r.inNewFolder().start(1, strings.ReplaceAll(oneAgent, "main", "renamed"))
	for range 6 {
		assert.Equal(t, "done", r.ask("default", "go").Output)
	}
}
