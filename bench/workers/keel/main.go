// The keel worker is a host with the embedded server, as a Go program would embed it.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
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
	// named says that runs are turns of named sessions.
	named bool
}

type echoArguments struct {
	Text string `json:"text"`
}

func start(ctx context.Context, setup work.Setup) (work.System, error) {
	w := &worker{shape: setup.Shape, named: setup.Turns > 0}
	echo := tools.Func("echo", "Repeats text.", func(_ context.Context, _ tools.Call, in echoArguments) (string, error) {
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
	// The collector and GOMAXPROCS are set as cmd/runtime sets them.
	embedded.PaceCollector()
	if setup.Flush {
		embedded.SpareProcs()
	} else {
		opts.Sync = time.Second
	}
	if w.named {
		opts.Listen = "127.0.0.1:0"
	}
	var err error
	w.host, err = host.Start(ctx, opts)
	if err != nil {
		return work.System{}, err
	}
	w.client = w.host.Client()

	run := w.ask
	switch {
	case w.named:
		if err := w.serveEcho(echo.Spec()); err != nil {
			return work.System{}, errors.Join(err, w.host.Close())
		}
		run = (&sessions{worker: w, length: setup.Turns}).turn
	case setup.Variant == "request":
		run = w.request
	}
	system := work.Loading(run, w.host.Close)
	w.addScaleTasks(system)
	return system, nil
}

// tagMark separates a prompt's input from its tag, a word that tells it from other prompts.
const tagMark = " #"

func (w *worker) tagged(tag string) string { return w.shape.Input + tagMark + tag }

// generate is the model. It answers the history's last turn.
func (w *worker) generate(_ context.Context, req providers.Request) (events.LLMResponse, error) {
	var (
		turns   int
		prompt  string
		results []string
	)
	for _, m := range req.Messages {
		switch m.Role {
		case events.RoleUser:
			turns, prompt, results = turns+1, m.Text, results[:0]
		case events.RoleTool:
			results = append(results, m.Text)
		}
	}
	input, tag, _ := strings.Cut(prompt, tagMark)
	if w.named && tag != turnTag(turns) {
		return events.LLMResponse{}, fmt.Errorf("the model was given %d turns for %q", turns, prompt)
	}
	reply, err := w.shape.Model(input, results, func(token string) { req.OnDelta(providers.Delta{Text: token}) })
	if reply.Echo == "" {
		return events.LLMResponse{Text: reply.Text, Finish: events.FinishStop}, err
	}
	call := events.NewToolCall("call_"+strconv.Itoa(len(results)), "echo", `{"text":"`+reply.Echo+`"}`)
	return events.LLMResponse{ToolCalls: []events.ToolCall{call}, Finish: events.FinishToolCalls}, nil
}

func (w *worker) ask(ctx context.Context, id string) (string, error) {
	return w.askFor(ctx, keel.Prompt{ID: id, Text: w.shape.Input})
}

func (w *worker) askFor(ctx context.Context, prompt keel.Prompt) (string, error) {
	answer, err := w.client.Ask(ctx, reference, prompt)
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
