package loop

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Setup is all that a run takes from its config, its skills and its workspace. A saved run is
// tested by putting it through the loop under two setups, with the answers and results that it had.
type Setup struct {
	Agent        events.AgentSpec     `json:"agent"`
	Instructions string               `json:"guide,omitempty"`
	Indexed      *events.SkillIndexed `json:"indexed,omitempty"`
	Matched      *events.SkillMatched `json:"matched,omitempty"`
	Loaded       []events.SkillLoaded `json:"loaded,omitempty"`
	// Results is the output of the skill tools, by call.
	Results map[string]string `json:"results,omitempty"`
}

// typeAccepted follows run.ended in a saved run whose changes were accepted. Its data is a [Setup].
const typeAccepted events.Type = "test.accepted"

// Change is one way in which a saved run would differ today.
type Change struct {
	// What names the part, such as "the system prompt".
	What  string `json:"what"`
	Steps []int  `json:"steps"`
	// Diff has the hunks of a unified diff.
	Diff string `json:"diff"`
}

// Accepted returns the setup that a saved run is held to: the last that was accepted, or else its
// own. all is the events that r was opened from. It fails for a run that took no step.
func (r Recording) Accepted(all []events.Event) (accepted Setup, err error) {
	if r.agent == nil {
		return accepted, errors.New("the run took no step, so there is nothing to test")
	}
	if raw, ok := all[len(all)-1].Data.(events.Raw); ok && raw.Kind == typeAccepted {
		if err := json.Unmarshal(raw.JSON, &accepted); err != nil || len(accepted.Agent.Models) == 0 {
			return accepted, fmt.Errorf("its last line, %s, is damaged; remove it", typeAccepted)
		}
		return accepted, nil
	}
	s := Fold(r.Log)
	return Setup{Agent: r.agent.AgentSpec, Instructions: s.instructions, Indexed: s.skills.indexed, Matched: s.skills.matched, Loaded: s.skills.loaded}, nil
}

// NewSetup returns the setup that the run would have with another agent, AGENTS.md and skills, or
// why its prompt would not run. The caller adds the results of the skill calls that it also returns.
func (r Recording) NewSetup(agent *PinnedAgent, instructions string, plan *SkillPlan) (Setup, []UseSkillTool, error) {
	if plan.Err != nil {
		return Setup{}, nil, plan.Err
	}
	s := Fold(r.Log[:1])
	s.skills = runSkills{indexed: plan.Indexed, matched: plan.Matched, loaded: plan.Loaded}
	var calls []UseSkillTool
	for _, e := range r.Log {
		c, isCall := e.Data.(events.ToolCall)
		if tool, _ := agent.Tool(c.Name); isCall && IsSkillTool(tool) && s.skills.indexed != nil {
			calls = append(calls, useSkillTool(s, agent, c))
		}
	}
	return Setup{
		Agent: agent.AgentSpec, Instructions: instructions, Results: map[string]string{},
		Indexed: s.skills.indexed, Matched: s.skills.matched, Loaded: s.skills.loaded,
	}, calls, checkPrompt(s, agent)
}

// Compare returns how the run's requests and calls would differ between two setups, or nil.
func (r Recording) Compare(was, now Setup) ([]Change, error) {
	before, wasErr := r.describe(was)
	after, nowErr := r.describe(now)
	if err := errors.Join(wasErr, nowErr); err != nil {
		return nil, err
	}
	var changes []Change
	for i, part := range before {
		changes = addChange(changes, part, after[i].text)
	}
	return changes, nil
}

// Accept returns all, the events that r was opened from, with a setup as the one to hold the run to.
func (r Recording) Accept(all []events.Event, setup Setup) ([]events.Event, error) {
	encoded, err := text.JSON(setup)
	if err != nil {
		return nil, err
	}
	s := Fold(r.Log)
	kept := slices.DeleteFunc(slices.Clone(all), func(e events.Event) bool { return e.Type() == typeAccepted })
	return append(kept, s.Next(events.Raw{Kind: typeAccepted, JSON: encoded}, s.Last.Time)), nil
}

// addChange adds a part's change, once for all the steps that have the same.
func addChange(changes []Change, was part, now string) []Change {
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

func (r Recording) describe(u Setup) ([]part, error) {
	agent, err := Compile("", u.Agent)
	if err != nil {
		return nil, err
	}
	var parts []part
	s := &State{}
	for i, e := range r.Log {
		s.Apply(e)
		if r.isLastRequest(i) {
			parts = append(parts, r.describeRequest(u.applyTo(*s), agent)...)
		}
		if e.Type() == events.TypeLLMResponse && !s.step.awaitsCheck() || e.Type() == events.TypeHookResult && s.step.err == nil {
			parts = append(parts, r.describeResponse(u.applyTo(*s), agent)...)
		}
	}
	return parts, nil
}

// isLastRequest reports whether an event is the one after which its step made its last request.
func (r Recording) isLastRequest(i int) bool {
	for _, later := range r.Log[i+1:] {
		if later.Step != r.Log[i].Step {
			break
		}
		if later.BeginsCall() {
			return false
		}
	}
	return r.Log[i].BeginsCall()
}

// applyTo returns a state as it would be, had the run had the setup.
func (u Setup) applyTo(s State) *State {
	s.instructions, s.skills = u.Instructions, runSkills{indexed: u.Indexed, matched: u.Matched, loaded: u.Loaded}
	s.transcript.messages = slices.Clone(s.transcript.messages)
	for i, m := range s.transcript.messages {
		if output, ok := u.Results[m.CallID]; ok {
			s.transcript.messages[i].Text = output
		}
	}
	return &s
}

func (r Recording) describeRequest(s *State, agent *PinnedAgent) []part {
	model := agent.Models[latestModel(s, agent)]
	if s.step.model == r.agent.Models[0].Name() {
		model = agent.Models[0]
	}
	b := newRequestBuilder(s, agent, model, r.History)
	req := b.request()

	course := "the model is called"
	err := b.checkSize()
	switch {
	case s.step.number > agent.MaxSteps:
		course = "the run ends at max_steps"
	case exhaustedLimit(s, agent) != "":
		course = "the run ends over its budget of " + exhaustedLimit(s, agent)
	case err != nil:
		course = "the run ends with an error: " + err.Error()
	case b.compaction(false) != nil:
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

func (r Recording) describeResponse(s *State, agent *PinnedAgent) (parts []part) {
	if len(s.step.calls) == 0 {
		verdict := "it is accepted"
		if ended, _ := judgeAnswer(s, agent); ended.Error != nil {
			verdict = ended.Error.Message
		}
		return []part{{s.step.number, "the answer", verdict}}
	}
	for _, c := range s.step.calls {
		for _, e := range r.Log {
			if rewritten, ok := e.Data.(events.ToolRewritten); ok && rewritten.CallID == c.CallID {
				c.rewritten = &rewritten
			}
		}
		tool, _ := agent.Tool(c.Name)
		// Warnings come from a host's disk or other runs' logs, and so are no part of the config.
		in := Input{Now: s.Last.Time, Agent: agent, History: r.History, ApprovalWarnings: &ApprovalWarnings{CallID: c.CallID}}
		admitted, _ := admitCall(s, in, tool, c).(Append)
		verdict := ""
		switch d := admitted.Data.(type) {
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
