// Package scripted has models that follow a script, for tests, examples and a
// first run without a key. They use no network, and drive real tools.
//
// Begin with [New], which follows fixed steps, or [React], which chooses each one.
package scripted

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

// Step makes the model's answer in one step of a run.
type Step func(req providers.Request) events.LLMResponse

// New returns a model that answers each prompt with these steps in turn. It keeps
// no state, so it serves any number of runs and survives a restart. A run that needs
// more steps fails.
func New(steps ...Step) providers.Provider {
	return providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
		if req.Compaction {
			return deliver(req, summary(req)), nil
		}
		taken := 0
		for _, m := range sincePrompt(req) {
			if m.Role == events.RoleAssistant {
				taken++
			}
		}
		if taken >= len(steps) {
			return events.LLMResponse{}, fmt.Errorf("the script has %d steps, and the run needs more", len(steps))
		}
		return deliver(req, steps[taken](req)), nil
	})
}

// React returns a model that chooses each step by what has happened so far. Like
// [New], it keeps no state.
func React(choose func(Turn) Step) providers.Provider {
	return providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
		if req.Compaction {
			return deliver(req, summary(req)), nil
		}
		return deliver(req, choose(turnOf(req))(req)), nil
	})
}

// Say answers with text. Each {{result}} in it is the latest tool's output.
func Say(answer string) Step {
	return func(req providers.Request) events.LLMResponse {
		result := ""
		if n := len(req.Messages); n > 0 && req.Messages[n-1].Role == events.RoleTool {
			result = req.Messages[n-1].Text
		}
		return events.LLMResponse{Text: strings.ReplaceAll(answer, "{{result}}", result), Finish: events.FinishStop}
	}
}

// Call calls a tool with JSON arguments.
func Call(tool, arguments string) Step {
	return func(providers.Request) events.LLMResponse {
		return events.LLMResponse{ToolCalls: []events.ToolCall{events.NewToolCall("", tool, arguments)}, Finish: events.FinishToolCalls}
	}
}

// CallWith is [Call] for arguments that it encodes as JSON. It panics if it cannot.
func CallWith[T any](tool string, arguments T) Step {
	encoded, err := text.JSON(arguments)
	if err != nil {
		panic(fmt.Sprintf("scripted.CallWith(%q): %v", tool, err))
	}
	return Call(tool, string(encoded))
}

// Together makes the calls of several steps in one, to be run in parallel.
func Together(steps ...Step) Step {
	return func(req providers.Request) events.LLMResponse {
		all := events.LLMResponse{Finish: events.FinishToolCalls}
		for _, step := range steps {
			all.ToolCalls = append(all.ToolCalls, step(req).ToolCalls...)
		}
		return all
	}
}

// summary is the end of what it was asked to sum up.
func summary(req providers.Request) events.LLMResponse {
	talk := []rune(req.Messages[0].Text)
	return events.LLMResponse{Text: "…" + string(talk[max(len(talk)-400, 0):]), Finish: events.FinishStop}
}

// sincePrompt returns the latest user message and all after it.
func sincePrompt(req providers.Request) []events.Message {
	for i, m := range slices.Backward(req.Messages) {
		if m.Role == events.RoleUser && !m.Internal {
			return req.Messages[i:]
		}
	}
	return nil
}

// deliver streams a response word by word, and counts a token for every four bytes.
func deliver(req providers.Request, response events.LLMResponse) events.LLMResponse {
	if req.OnDelta != nil {
		for word := range strings.SplitAfterSeq(response.Text, " ") {
			req.OnDelta(providers.Delta{Text: word})
		}
	}
	input := 0
	for _, m := range req.Messages {
		input += size(m)
	}
	response.Usage = events.Usage{Input: (input + 3) / 4, Output: (size(response.Message()) + 3) / 4}
	return response
}

func size(m events.Message) int {
	n := len(m.Text)
	for _, call := range m.ToolCalls {
		n += len(call.Name) + len(call.Arguments)
	}
	return n
}

// Turn is the latest prompt, and what has come of it.
type Turn struct {
	Prompt string
	// Tools is the names of those that the model is offered.
	Tools []string
	// Results is the tools' messages since the prompt, in order.
	Results []events.Message
}

// Last returns the latest result. Its Name is "" if there is none yet.
func (t Turn) Last() events.Message {
	if len(t.Results) == 0 {
		return events.Message{}
	}
	return t.Results[len(t.Results)-1]
}

// Result returns a tool's latest result. Its Name is "" if there is none yet.
func (t Turn) Result(tool string) events.Message {
	for _, m := range slices.Backward(t.Results) {
		if m.Name == tool {
			return m
		}
	}
	return events.Message{}
}

func turnOf(req providers.Request) (turn Turn) {
	for _, tool := range req.Tools {
		turn.Tools = append(turn.Tools, tool.Name)
	}
	for _, m := range sincePrompt(req) {
		switch {
		case m.IsPrompt(), m.Steering:
			turn.Prompt = m.Text
		case m.Role == events.RoleTool:
			turn.Results = append(turn.Results, m)
		}
	}
	return turn
}
