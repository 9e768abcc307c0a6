package agents

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// Change is one way in which a saved run would differ today.
type Change struct {
	// What names the part, such as "the system prompt".
	What  string `json:"what"`
	Steps []int  `json:"steps"`
	// Diff has the hunks of a unified diff.
	Diff string `json:"diff"`
}

// Today is what saved runs are compared with.
type Today struct {
	Catalog *Catalog
	Skills  *skills.Index
	// NoModel is the agents that name no model. The keys at hand choose theirs, so a saved run keeps its own.
	NoModel []string
}

// Compare puts a saved run through the loop under today's agents and skills, with
// the answers and results that it had. It also returns the run with today's accepted.
func Compare(all []events.Event, today Today) (changes []Change, updated []events.Event, err error) {
	r, err := openRecording(all)
	if err != nil {
		return nil, nil, err
	}
	if r.agent == nil {
		return nil, nil, errors.New("the run took no step, so there is nothing to test")
	}
	was, err := r.accepted(all)
	if err != nil {
		return nil, nil, err
	}
	now, err := r.today(was, today)
	if err != nil {
		return nil, nil, fmt.Errorf("today its prompt would not run: %w", err)
	}
	before, wasErr := r.describe(was)
	after, nowErr := r.describe(now)
	encoded, err := text.JSON(now)
	if err := errors.Join(wasErr, nowErr, err); err != nil {
		return nil, nil, err
	}
	for i, part := range before {
		changes = note(changes, part, after[i].text)
	}
	updated = slices.DeleteFunc(slices.Clone(all), func(e events.Event) bool { return e.Type() == typeAccepted })
	last := r.log[len(r.log)-1]
	return changes, append(updated, fold(r.log).next(events.Raw{Kind: typeAccepted, JSON: encoded}, last.Time)), nil
}

// note adds a part's change, once for all the steps that have the same.
func note(changes []Change, was part, now string) []Change {
	if was.text == now {
		return changes
	}
	lines := strings.SplitAfter(udiff.Unified("", "", was.text+"\n", now+"\n"), "\n")[2:]
	diff := strings.Join(lines, "")
	edits := func(diff string) []string {
		return slices.DeleteFunc(strings.Split(diff, "\n"), func(line string) bool { return line == "" || line[0] != '+' && line[0] != '-' })
	}
	for i, c := range changes {
		if c.What == was.what && slices.Equal(edits(c.Diff), edits(diff)) {
			changes[i].Steps = append(changes[i].Steps, was.step)
			return changes
		}
	}
	return append(changes, Change{What: was.what, Steps: []int{was.step}, Diff: diff})
}

// part is something of a step, as text. Every setup gives the same parts in the same order.
type part struct {
	step       int
	what, text string
}

func (r recording) describe(u setup) ([]part, error) {
	agent, err := compile("", u.Agent)
	if err != nil {
		return nil, err
	}
	var parts []part
	s := &state{}
	for i, e := range r.log {
		if s.apply(e); r.asksLast(i) {
			parts = append(parts, r.describeRequest(u.dress(*s), agent)...)
		}
		if e.Type() == events.TypeLLMResponse {
			parts = append(parts, r.describeResponse(u.dress(*s), agent)...)
		}
	}
	return parts, nil
}

func (r recording) describeRequest(s *state, agent *pinned) []part {
	model := agent.Models[s.latestModel(agent)]
	if s.step.model == r.agent.Models[0].Name() {
		model = agent.Models[0]
	}
	f := s.frame(agent, model, r.past)
	req := f.request()

	course := "the model is called"
	switch err := f.hopeless(); {
	case s.step.number > agent.MaxSteps:
		course = "the run ends at max_steps"
	case s.spent(agent) != "":
		course = "the run ends over its budget of " + s.spent(agent)
	case err != nil:
		course = "the run ends with an error: " + err.Error()
	case f.compaction(false) != nil:
		course = "the conversation is compacted first"
	}
	var tools []string
	for _, tool := range req.Tools {
		tools = append(tools, tool.Name+": "+tool.Description+"\n"+tool.Name+" takes "+string(text.CanonicalJSON(tool.Parameters)))
	}
	temperature, _ := json.Marshal(model.Temperature) // It came from JSON.
	settings := fmt.Sprintf("model: %s\ntemperature: %s\nmax_output_tokens: %d\noptions: %s",
		model.Name(), temperature, model.MaxOutputTokens, text.CanonicalJSON(model.Options))
	n := s.step.number
	return []part{
		{n, "the run's course", course}, {n, "the model's settings", settings}, {n, "the system prompt", strings.Join(req.System, "\n\n")},
		{n, "the tools", strings.Join(tools, "\n")}, {n, "the messages", strings.Join(entriesOf(req.Messages), "\n")},
	}
}

func (r recording) describeResponse(s *state, agent *pinned) (parts []part) {
	if len(s.step.calls) == 0 {
		verdict := "it is accepted"
		if ended, _ := s.conclude(agent); ended.Error != nil {
			verdict = ended.Error.Message
		}
		return []part{{s.step.number, "the answer", verdict}}
	}
	for _, c := range s.step.calls {
		for _, e := range r.log {
			if rewritten, ok := e.Data.(events.ToolRewritten); ok && rewritten.CallID == c.CallID {
				c.rewritten = &rewritten
			}
		}
		tool, _ := agent.tool(c.Name)
		// Warnings come from a host's disk or other runs' logs, and so are no part of the config.
		in := input{now: s.last.Time, agent: agent, past: r.past, warnings: &callWarnings{callID: c.CallID}}
		admitted, _ := s.admitCall(in, tool, c).(write)
		verdict := ""
		switch d := admitted.data.(type) {
		case events.ToolCall:
			verdict = "it runs, with " + string(d.Arguments)
		case events.ApprovalRequested:
			verdict = "it needs approval, with " + string(d.Arguments)
		case events.ToolResult:
			verdict = fmt.Sprintf("it ends as %s: %s", d.Status, d.Output)
		}
		parts = append(parts, part{s.step.number, fmt.Sprintf("the call to %s (%s)", text.Line(c.Name, 80), c.CallID), verdict})
	}
	return parts
}
