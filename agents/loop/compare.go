package loop

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Setup is all that a run takes from its config, its skills and its workspace. A recorded run is
// tested by putting it through the loop under two setups, with the answers and results that it had.
// Get one from [Recording.Setup], [Recording.Accepted] or [Recording.NewSetup].
type Setup struct {
	Agent        events.AgentSpec     `json:"agent"`
	Instructions string               `json:"guide,omitempty"`
	Indexed      *events.SkillIndexed `json:"indexed,omitempty"`
	Matched      *events.SkillMatched `json:"matched,omitempty"`
	Loaded       []events.SkillLoaded `json:"loaded,omitempty"`
	// Results is the output of the skill tools, by call.
	Results map[string]string `json:"results,omitempty"`

	// compiled is Agent.
	compiled *PinnedAgent
}

// Hash returns that of the setup's agent, or "" for an empty setup.
func (u Setup) Hash() string {
	if u.compiled == nil {
		return ""
	}
	return u.compiled.Hash
}

// typeAccepted follows run.ended in a saved run whose changes were accepted. Its data is a [Setup].
const typeAccepted events.Type = "test.accepted"

// Change is one way in which a recorded run would differ today.
type Change struct {
	// What names the part, such as "the system prompt".
	What string `json:"what"`
	// Cause is the same for all runs that differ in this way, such as "refund would now need approval".
	// One that begins with "would" is said of the run. It has no text of a user's or a model's.
	Cause string `json:"cause"`
	Steps []int  `json:"steps"`
	// Diff has the hunks of a unified diff.
	Diff string `json:"diff"`

	// unaffected counts the events at the start of the log that would be the same in spite of it.
	unaffected int
}

// Setup returns the run's own. It is empty if the run took no step, and no hook answered it.
func (r Recording) Setup() Setup {
	if r.agent == nil {
		return Setup{}
	}
	s := Fold(r.Log)
	return Setup{
		Agent: r.agent.AgentSpec, Instructions: s.instructions, compiled: r.agent,
		Indexed: s.skills.indexed, Matched: s.skills.matched, Loaded: s.skills.loaded,
	}
}

// Accepted returns the setup that a saved run is held to: the last that was accepted, or else its
// own. all is the events that r was opened from. It fails for a run that took no step.
func (r Recording) Accepted(all []events.Event) (accepted Setup, err error) {
	if r.agent == nil {
		return accepted, errors.New("the run took no step, so there is nothing to test")
	}
	raw, ok := all[len(all)-1].Data.(events.Raw)
	if !ok || raw.Kind != typeAccepted {
		return r.Setup(), nil
	}
	if err := json.Unmarshal(raw.JSON, &accepted); err != nil || len(accepted.Agent.Models) == 0 {
		return accepted, fmt.Errorf("its last line, %s, is damaged; remove it", typeAccepted)
	}
	hash, err := HashSpec(accepted.Agent)
	if err != nil {
		return accepted, err
	}
	accepted.compiled, err = r.compile(hash, accepted.Agent)
	return accepted, err
}

// NewSetup returns the setup that the run would have with another agent, AGENTS.md and skills, or
// why its prompt would not run. The caller adds the results of the skill calls that it also returns.
func (r Recording) NewSetup(agent *PinnedAgent, instructions string, plan *SkillPlan) (Setup, []UseSkillTool, error) {
	if plan.Err != nil {
		return Setup{}, nil, plan.Err
	}
	s := Fold(r.Log[:1])
	if rejected, ok := checkPromptState(s, r.History).(Append); ok && r.agent == nil {
		return Setup{}, nil, rejected.Data.(events.RunEnded).Error
	}
	s.skills = runSkills{indexed: plan.Indexed, matched: plan.Matched, loaded: plan.Loaded}
	var calls []UseSkillTool
	for _, e := range r.Log {
		c, isCall := e.Data.(events.ToolCall)
		if !isCall || s.skills.indexed == nil {
			continue
		}
		if tool, _ := agent.Tool(c.Name); IsSkillTool(tool) {
			calls = append(calls, useSkillTool(s, agent, c))
		}
	}
	return Setup{
		Agent: agent.AgentSpec, Instructions: instructions, Results: map[string]string{}, compiled: agent,
		Indexed: s.skills.indexed, Matched: s.skills.matched, Loaded: s.skills.loaded,
	}, calls, checkPrompt(s, agent)
}

// Compare returns how the run's requests and calls would differ between two setups, or nil.
// was is empty for a run whose prompt the config refused.
func (r Recording) Compare(was, now Setup) []Change {
	if was.compiled == nil {
		refused := part{step: 1, what: "the run's course", text: "the prompt is refused", unaffected: 1}
		return addChange(nil, refused, part{text: "the model is called", cause: "would now be accepted"})
	}
	before, after := r.describe(was), r.describe(now)
	var changes []Change
	for i, part := range before {
		changes = addChange(changes, part, after[i])
	}
	return changes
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
func addChange(changes []Change, was, now part) []Change {
	if was.text == now.text {
		return changes
	}
	lines := strings.SplitAfter(udiff.Unified("", "", was.text+"\n", now.text+"\n"), "\n")[2:]
	diff := strings.Join(lines, "")
	edits := func(diff string) []string {
		return slices.DeleteFunc(strings.Split(diff, "\n"), func(line string) bool { return line == "" || line[0] != '+' && line[0] != '-' })
	}
	for i, c := range changes {
		if c.What == was.what && slices.Equal(edits(c.Diff), edits(diff)) {
			changes[i].Steps = slices.Compact(append(changes[i].Steps, was.step))
			return changes
		}
	}
	cause := now.cause
	if cause == "" || cause == was.cause {
		cause = cmp.Or(now.otherwise, was.what+" changed")
	}
	return append(changes, Change{What: was.what, Cause: cause, Steps: []int{was.step}, Diff: diff, unaffected: was.unaffected})
}
