package loop

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// part is something of a step, as text. Every setup gives the same parts in the same order, so
// [Recording.Compare] has only to compare two lists.
type part struct {
	step       int
	what, text string
	// cause says what it means that a part has become this one. If the old part had the same cause,
	// otherwise says it. Both may be empty.
	cause, otherwise string
	// unaffected is that of a [Change] to the part.
	unaffected int
}

// describe returns what the loop makes of each request, response and result of the run, under a setup.
func (r Recording) describe(u Setup) []part {
	var parts []part
	add := func(step, unaffected int, more ...part) {
		for _, p := range more {
			p.step, p.unaffected = step, unaffected
			parts = append(parts, p)
		}
	}
	s, agent := &State{}, u.compiled
	beforeStep, afterResponse := 0, 0
	for i, e := range r.Log {
		if ended, ok := e.Data.(events.RunEnded); ok && ended.Quota == nil && (ended.Status == events.StatusMaxSteps || ended.Status == events.StatusOverBudget) {
			add(e.Step, i, describeLimit(s, agent))
		}
		s.Apply(r.repriced(s, agent, e))
		switch d := e.Data.(type) {
		case events.StepStart:
			beforeStep = i
		case events.LLMResponse, events.HookResult:
			afterResponse = i + 1
			if s.step.err == nil && !s.step.awaitsCheck() {
				add(e.Step, afterResponse, r.describeResponse(u.applyTo(*s), agent)...)
			}
		case events.RunSteered:
			add(e.Step+1, i, describeSteering(agent))
		case events.ToolResult:
			add(e.Step, afterResponse, r.describeResult(agent, d)...)
		}
		if r.isLastRequest(i) {
			add(e.Step, beforeStep, r.describeRequest(u.applyTo(*s), agent)...)
		}
	}
	return parts
}

// isLastRequest reports whether an event is the one after which its step made its last request.
func (r Recording) isLastRequest(i int) bool {
	if !r.Log[i].BeginsCall() {
		return false
	}
	for _, later := range r.Log[i+1:] {
		if later.Step != r.Log[i].Step {
			break
		}
		if later.BeginsCall() {
			return false
		}
	}
	return true
}

// applyTo returns a state as it would be, had the run had the setup.
func (u Setup) applyTo(s State) *State {
	s.instructions, s.skills = u.Instructions, runSkills{indexed: u.Indexed, matched: u.Matched, loaded: slices.Clip(u.Loaded)}
	if !u.Agent.Memory.Notes {
		s.notes = ""
	}
	s.transcript.messages = slices.Clone(s.transcript.messages)
	for i, m := range s.transcript.messages {
		if output, ok := u.Results[m.CallID]; ok {
			s.transcript.messages[i].Text = output
		}
	}
	return &s
}

// modelUnder returns the model that another agent would call in place of the step's.
func (r Recording) modelUnder(s *State, agent *PinnedAgent) events.ModelSpec {
	if r.agent == nil || s.step.model == r.agent.Models[0].Name() {
		return agent.Models[0]
	}
	return agent.Models[latestModel(s, agent)]
}

// repriced returns a response with what its tokens would cost under an agent, so that a dearer model
// counts against a budget in dollars. It returns any other event as it is.
func (r Recording) repriced(s *State, agent *PinnedAgent, e events.Event) events.Event {
	response, ok := e.Data.(events.LLMResponse)
	if !ok {
		return e
	}
	if price := r.modelUnder(s, agent).Price; price != nil {
		response.Usage.Dollars = price.Of(response.Usage)
		e.Data = response
	}
	return e
}

const (
	causeMaxSteps = "would reach max_steps"
	causeBudget   = "would pass the budget"
	causeGoesOn   = "would go on past the limit that was reached"
)

// describeLimit is for the end of a run that reached a limit, which may since have been raised.
func describeLimit(s *State, agent *PinnedAgent) part {
	p := part{what: "the run's end", text: "the run takes another step", cause: causeGoesOn}
	switch limit := exhaustedLimit(s, agent); {
	case s.step.number >= agent.MaxSteps && s.step.response != nil:
		p.text, p.cause = "the run ends at max_steps", causeMaxSteps
	case limit != "":
		p.text, p.cause = "the run ends over its budget of "+limit, causeBudget
	}
	return p
}

func describeSteering(agent *PinnedAgent) part {
	p := part{what: "a later prompt", text: "it joins the run", cause: "would now be steered"}
	if !agent.Steer {
		p.text, p.cause = "it does not join the run", "would no longer be steered"
	}
	return p
}

func (r Recording) describeRequest(s *State, agent *PinnedAgent) []part {
	model := r.modelUnder(s, agent)
	b := newRequestBuilder(s, agent, model, r.History)
	req := b.request()

	course := part{what: "the run's course", text: "the model is called", cause: "would now fit the model's window and the budget"}
	tooLarge := b.checkSize()
	switch limit := exhaustedLimit(s, agent); {
	case s.step.number > agent.MaxSteps:
		course.text, course.cause = "the run ends at max_steps", causeMaxSteps
	case limit != "":
		course.text, course.cause = "the run ends over its budget of "+limit, causeBudget
	case tooLarge != nil:
		course.text, course.cause = "the run ends with an error: "+tooLarge.Error(), "would not fit the model's window"
	case b.compaction(false) != nil:
		course.text, course.cause = "the conversation is compacted first", "would be compacted sooner"
	}
	var tools []string
	for _, tool := range req.Tools {
		tools = append(tools, tool.Name+": "+tool.Description+"\n"+tool.Name+" takes "+agent.compiled[tool.Name].canonical)
	}
	temperature, _ := json.Marshal(model.Temperature) // It came from JSON.
	settings := fmt.Sprintf("model: %s\ntemperature: %s\nmax_output_tokens: %d\noptions: %s",
		model.Name(), temperature, model.MaxOutputTokens, text.CanonicalJSON(model.Options))
	return []part{
		course,
		{what: "the model's settings", text: settings, cause: "the model changed to " + model.Name()},
		{what: "the system prompt", text: strings.Join(req.System, "\n\n")},
		{what: "the tools", text: strings.Join(tools, "\n")},
		{what: "the messages", text: strings.Join(entriesOf(req.Messages), "\n")},
	}
}

func (r Recording) describeResponse(s *State, agent *PinnedAgent) (parts []part) {
	if len(s.step.calls) == 0 {
		answer := part{what: "the answer", text: "it is accepted", cause: "the answer would now be accepted"}
		if ended, _ := judgeAnswer(s, agent); ended.Error != nil {
			answer.text, answer.cause = ended.Error.Message, "the answer would now fail the output schema"
		}
		return []part{answer}
	}
	for _, c := range s.step.calls {
		for _, e := range r.Log {
			if rewritten, ok := e.Data.(events.ToolRewritten); ok && rewritten.CallID == c.CallID {
				c.rewritten = &rewritten
			}
		}
		parts = append(parts, r.describeCall(s, agent, c))
	}
	return parts
}

func (r Recording) describeCall(s *State, agent *PinnedAgent, c call) part {
	tool := ToolOf(s, agent, c.Name)
	// Warnings come from a host's disk or other runs' logs, and so are no part of the config.
	in := Input{Now: s.Last.Time, Agent: agent, History: r.History, ApprovalWarnings: &ApprovalWarnings{CallID: c.CallID}}
	in.Recorded = &RecordedResult{CallID: c.CallID}
	admitted, _ := admitCall(s, in, tool, c).(Append)

	name := r.knownName(agent, c.Name)
	p := part{what: fmt.Sprintf("the call to %s (%s)", text.Line(c.Name, 80), c.CallID), otherwise: name + " would get other arguments"}
	switch d := admitted.Data.(type) {
	case events.ToolCall:
		p.text, p.cause = "it runs, with "+string(d.Arguments), name+" would now run unasked"
	case events.ApprovalRequested:
		p.text, p.cause = "it needs approval, with "+string(d.Arguments), name+" would now need approval"
		p.otherwise = "the request to approve " + name + " would change"
		for _, on := range cmp.Or(d.VoidOn, &events.VoidCondition{}).Events {
			p.text += strings.TrimSuffix("\nit is void on "+on.Event+", if "+on.Filter, ", if ")
		}
	case events.ToolResult:
		p.text, p.cause, p.otherwise = fmt.Sprintf("it ends as %s: %s", d.Status, d.Output), name+" would now fail", name+" would be refused in other words"
		if d.Status == events.ToolDenied {
			p.cause = name + " would now be denied"
		}
	}
	return p
}

// describeResult says whether a lower max_tool_output would cut a result. A higher one cannot bring back what was cut.
func (r Recording) describeResult(agent *PinnedAgent, result events.ToolResult) []part {
	if tool, _ := r.agent.Tool(result.Name); IsSkillTool(tool) {
		return nil
	}
	p := part{what: fmt.Sprintf("the result of %s (%s)", text.Line(result.Name, 80), result.CallID), text: "it is shown as it was"}
	p.otherwise = "the result of " + r.knownName(agent, result.Name) + " would be cut to another length"
	if limit := agent.MaxToolOutput; limit < r.agent.MaxToolOutput && len(result.Output) > limit {
		p.text = fmt.Sprintf("it is cut to %d bytes", limit)
	}
	return []part{p}
}

// knownName returns a tool's name for a cause, unless the model made it up.
func (r Recording) knownName(agent *PinnedAgent, name string) string {
	for _, a := range []*PinnedAgent{agent, r.agent} {
		if _, exists := a.Tool(name); exists || slices.Contains(a.Denied, name) {
			return name
		}
	}
	return "an unknown tool"
}
