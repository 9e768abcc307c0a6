package host_test

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// These are the models and tools that the tests of several features share.

// echo is a model that repeats the prompt.
func echo(req keeltest.Request, reply *keeltest.Reply) { reply.Say(req.Prompt()) }

// ok is a model that always says "ok".
func ok(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("ok") }

// calling is a model that makes some calls, then repeats their results.
func calling(namesAndArguments ...string) func(keeltest.Request, *keeltest.Reply) {
	return func(req keeltest.Request, reply *keeltest.Reply) {
		if results := req.Results(); results != nil {
			reply.Say(strings.Join(results, "|"))
		} else {
			reply.Call(namesAndArguments...)
		}
	}
}

// callsFromPrompt is a model that makes the calls in its prompt, a line each, then repeats their results.
func callsFromPrompt(req keeltest.Request, reply *keeltest.Reply) {
	var calls []string
	for line := range strings.Lines(req.Prompt()) {
		name, arguments, _ := strings.Cut(strings.TrimSpace(line), " ")
		calls = append(calls, name, arguments)
	}
	calling(calls...)(req, reply)
}

// callsOrListsPrompts calls the tool that a prompt names, and otherwise repeats all the prompts that it was shown.
func callsOrListsPrompts(req keeltest.Request, reply *keeltest.Reply) {
	if name, arguments, _ := strings.Cut(req.Prompt(), " "); strings.HasPrefix(arguments, "{") && req.Results() == nil {
		reply.Call(name, arguments)
		return
	}
	var prompts []string
	for _, m := range req.Messages {
		if m.Role == events.RoleUser {
			prompts = append(prompts, m.Text[:min(len(m.Text), 40)])
		}
	}
	reply.Say(strings.Join(prompts, ","))
}

// holding is a model that answers "hold" only once released is closed.
func holding(released <-chan struct{}) func(keeltest.Request, *keeltest.Reply) {
	return func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "hold" {
			select {
			case <-released:
			case <-reply.Done():
				return
			}
		}
		echo(req, reply)
	}
}

// tool takes no arguments.
func tool(name string, run func(context.Context, tools.Call) (string, error), opts ...tools.Option) tools.Tool {
	return tools.Func(name, "A tool for a test.", func(ctx context.Context, call tools.Call, _ struct{}) (string, error) { return run(ctx, call) }, opts...)
}

// constantTool always returns the same output.
func constantTool(name, output string, opts ...tools.Option) tools.Tool {
	return tool(name, func(context.Context, tools.Call) (string, error) { return output, nil }, opts...)
}

// echoTool takes any arguments, and returns them.
func echoTool(name string, opts ...tools.Option) tools.Tool {
	return tools.Func(name, "", func(_ context.Context, call tools.Call, _ map[string]any) (string, error) {
		return string(call.Arguments), nil
	}, opts...)
}

// countingTool returns a list of one tool, which counts its calls.
func countingTool(name string, calls *atomic.Int32) []tools.Tool {
	return []tools.Tool{tool(name, func(context.Context, tools.Call) (string, error) { calls.Add(1); return "done", nil })}
}

// blocking returns a tool that waits for release or for its context, and tells of both.
func blocking(name string, release <-chan struct{}, told chan<- string, opts ...tools.Option) tools.Tool {
	return tool(name, func(ctx context.Context, _ tools.Call) (string, error) {
		told <- "began"
		select {
		case <-release:
			return "released", nil
		case <-ctx.Done():
			told <- "stopped"
			return "", ctx.Err()
		}
	}, opts...)
}

// logBuffer is what a host logs.
type logBuffer struct {
	mu    sync.Mutex
	lines strings.Builder
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines.String()
}

func (l *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }
