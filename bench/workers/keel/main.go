// The keel worker is a host with the embedded server, as a Go program would embed it.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bench/internal/work"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// The agents: one for the reference run, one whose tool needs approval, and one that streams slowly.
const reference, careful, talker = "reference", "careful", "talker"

func main() { work.Main(start) }

type worker struct {
	host   *host.Host
	client *keel.Client
	shape  work.Shape
	stage  stage
}

func start(ctx context.Context, setup work.Setup) (work.System, error) {
	w := &worker{shape: setup.Shape}
	type arguments struct {
		Text string `json:"text"`
	}
	echo := tools.Func("echo", "Repeats text.", func(_ context.Context, _ tools.Call, in arguments) (string, error) {
		return w.shape.Echo(in.Text), nil
	}, tools.Idempotent())
	mayEcho := agents.Permissions{Tools: agents.Rule{Allow: []string{"echo"}}}
	opts := host.Options{
		Data:   setup.Dir,
		HTTP:   "127.0.0.1:0",
		Logger: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
		Tools:  []tools.Tool{echo},
		Providers: []providers.Service{
			{Name: "instant", Provider: providers.Func(w.generate)},
			{Name: "paced", Provider: &w.stage},
		},
		Agents: []agents.Agent{
			{Name: reference, Model: "instant/model", Permissions: mayEcho, MaxSteps: w.shape.Calls + 1},
			{Name: careful, Model: "instant/model", Permissions: mayEcho, Approve: []events.Approval{{Tool: "echo", When: `args.text == "hello 0"`}}},
			{Name: talker, Model: "paced/model"},
		},
	}
	if setup.Flush {
		embedded.SpareProcs() // As runtime does.
	} else {
		opts.Sync = time.Second
	}
	var err error
	w.host, err = host.Start(ctx, opts)
	if err != nil {
		return work.System{}, err
	}
	w.client = w.host.Client()

	run := w.ask
	if setup.Variant == "request" {
		run = w.request
	}
	system := work.Loading(run, w.host.Close)
	w.addScaleTasks(system)
	return system, nil
}

func (w *worker) generate(_ context.Context, req providers.Request) (events.LLMResponse, error) {
	var results []string
	for _, m := range req.Messages {
		if m.Role == events.RoleTool {
			results = append(results, m.Text)
		}
	}
	reply, err := w.shape.Model(req.Messages[0].Text, results, func(token string) { req.OnDelta(providers.Delta{Text: token}) })
	if reply.Echo == "" {
		return events.LLMResponse{Text: reply.Text, Finish: events.FinishStop}, err
	}
	call := events.NewToolCall("call_"+strconv.Itoa(len(results)), "echo", `{"text":"`+reply.Echo+`"}`)
	return events.LLMResponse{ToolCalls: []events.ToolCall{call}, Finish: events.FinishToolCalls}, nil
}

func (w *worker) ask(ctx context.Context, id string) (string, error) {
	answer, err := w.client.Ask(ctx, reference, keel.Prompt{ID: id, Text: w.shape.Input})
	if err != nil {
		return "", err
	}
	return output(answer.RunEnded)
}

// request asks as any NATS client can, without the Go client.
func (w *worker) request(ctx context.Context, id string) (string, error) {
	body, err := json.Marshal(keel.Prompt{ID: id, Text: w.shape.Input})
	if err != nil {
		return "", err
	}
	reply, err := w.host.Conn().RequestWithContext(ctx, "keel.ask."+reference, body)
	if err != nil {
		return "", err
	}
	var answer events.Answer
	if err := json.Unmarshal(reply.Data, &answer); err != nil {
		return "", err
	}
	return output(answer.RunEnded)
}

func output(ended events.RunEnded) (string, error) {
	if ended.Status != events.StatusCompleted {
		return "", fmt.Errorf("a run ended as %s: %s", ended.Status, fmt.Sprint(ended.Error))
	}
	return ended.Output, nil
}
