package loop

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// skillGrace is how long a triggered run waits for its skill, which a deploy may have
// removed for a moment. If the run failed at once, its event would never be handled.
const skillGrace = 5 * time.Minute

// runSkills is what a run's log says of skills.
type runSkills struct {
	indexed *events.SkillIndexed
	matched *events.SkillMatched
	loaded  []events.SkillLoaded
}

func (r *runSkills) apply(data events.Data) {
	switch d := data.(type) {
	case events.SkillIndexed:
		r.indexed = &d
	case events.SkillMatched:
		r.matched = &d
	case events.SkillLoaded:
		r.loaded = append(r.loaded, d)
	}
}

// has reports whether the log already has a skill event, or its like.
func (r runSkills) has(data events.Data) bool {
	switch d := data.(type) {
	case events.SkillIndexed:
		return r.indexed != nil
	case events.SkillMatched:
		return r.matched != nil
	case events.SkillLoaded:
		return slices.ContainsFunc(r.loaded, func(l events.SkillLoaded) bool { return l.ID == d.ID && l.CallID == d.CallID })
	default:
		return false
	}
}

// system is the skills' part of the system prompt.
func (r runSkills) system() []string {
	parts := []string{cmp.Or(r.indexed, &events.SkillIndexed{}).Summary}
	for _, loaded := range r.loaded {
		parts = append(parts, loaded.Text)
	}
	return parts
}

// SkillPlan is what a run begins with of skills. [NewSkillPlan] chooses them, and the caller
// then reads the matched skill's instructions from Enabled into Loaded.
type SkillPlan struct {
	// Enabled is the skills that the run may use.
	Enabled *skills.Index
	// Indexed is nil if there are no skills at all, and Matched if the prompt matches none.
	Indexed *events.SkillIndexed
	Matched *events.SkillMatched
	Loaded  []events.SkillLoaded
	// Err, if set, ends the run once the rest is logged.
	Err error
	// missing says that the skill which the prompt names does not exist.
	missing bool
}

// events returns the plan as the events to log, in order.
func (p *SkillPlan) events() []events.Data {
	var all []events.Data
	if p.Indexed != nil {
		all = append(all, *p.Indexed)
	}
	if p.Matched != nil {
		all = append(all, *p.Matched)
	}
	for _, loaded := range p.Loaded {
		all = append(all, loaded)
	}
	return all
}

// NewSkillPlan says which of all the skills a run may use, and which one its prompt matches.
// permitted is the agent's permission for skills, by id.
func NewSkillPlan(s *State, all *skills.Index, agent *PinnedAgent, permitted func(id string) bool) *SkillPlan {
	enabled := all.Filter(func(id string) bool {
		return permitted(id) && (s.Started.Skills == nil || text.MatchesAny(s.Started.Skills, id))
	})
	plan := &SkillPlan{Enabled: enabled}
	id, by := leadingSkill(s, enabled)
	if len(all.IDs()) > 0 {
		// The skill tools read only those that the event lists, which keeps a hidden skill from the model.
		plan.Indexed = &events.SkillIndexed{
			Available: all.IDs(), Enabled: append([]string{}, enabled.ForModel(id).IDs()...), Summary: enabled.ForModel("").Summary(),
		}
	}
	if id == "" {
		return plan
	}
	skill, ok := enabled.Get(id)
	if !ok {
		plan.Err = fmt.Errorf("unknown skill %q; %s", text.Line(id, 80), text.Hint(id, enabled.IDs()[:min(len(enabled.IDs()), 50)]))
		_, exists := all.Get(id)
		plan.missing = !exists
		if exists {
			plan.Err = fmt.Errorf("the agent %s may not use the skill %s here; see its permissions.skills, and the prompt's skills", s.First.Agent, id)
		}
		return plan
	}
	plan.Matched = &events.SkillMatched{ID: id, By: by, Tools: skillToolFilter(skill, agent), OutputSchema: skill.OutputSchema}
	return plan
}

// leadingSkill returns the id of the skill that leads a run, or "", and what chose it.
func leadingSkill(s *State, enabled *skills.Index) (id, by string) {
	switch {
	case s.skills.matched != nil:
		return s.skills.matched.ID, s.skills.matched.By // Whatever has changed since a worker that died logged it.
	case s.Started.Skill != "" && s.Started.Trigger != nil:
		return s.Started.Skill, "event"
	case s.Started.Skill != "":
		return s.Started.Skill, "manual"
	case s.Started.Parent != nil:
		enabled = enabled.ForModel("") // A model wrote a sub-agent's task, so it must not match a hidden skill.
	}
	match, _ := enabled.Match(s.Started.Input)
	return match.ID, "intent"
}

// skillToolFilter returns the patterns that a skill limits an agent's tools to, or nil for no limit.
// A list that names no tool here was written for another client, and would leave the agent
// with none. It is ignored, unless the skill has one of Keel's triggers or names an MCP tool.
func skillToolFilter(skill skills.Skill, agent *PinnedAgent) []string {
	known := append(toolNames(agent.Tools), agent.Denied...)
	meant := len(skill.Tools) == 0 || skill.Trigger.Type != "" ||
		slices.ContainsFunc(known, func(name string) bool { return text.MatchesAny(skill.Tools, name) }) ||
		slices.ContainsFunc(skill.Tools, func(name string) bool { return strings.Contains(name, "__") && !strings.HasPrefix(name, "mcp__") })
	if !meant {
		return nil
	}
	return skill.Tools
}

// logSkills appends the plan's events, one at a time. It returns nil once they are all in the log.
func logSkills(s *State, plan *SkillPlan, now time.Time) Decision {
	if plan == nil {
		return PlanSkills{}
	}
	if waited := now.Sub(s.First.Time); plan.missing && s.Started.Trigger != nil && waited < skillGrace {
		return Append{events.TimerSet{Until: now.Add(max(waited/2, time.Second)), Reason: plan.Err.Error()}}
	}
	for _, data := range plan.events() {
		if !s.skills.has(data) {
			return Append{data}
		}
	}
	if plan.Err != nil {
		return rejectPrompt(s, plan.Err.Error())
	}
	return nil
}

// IsSkillTool reports whether a tool is list_skills or load_skill.
func IsSkillTool(tool events.ToolSpec) bool {
	return tool.InLoop && (tool.Name == skills.ListToolName || tool.Name == skills.LoadToolName)
}

// SkillResult is what a call of a skill tool gave.
type SkillResult struct {
	CallID string
	// Skill is the id of the skill that was loaded, if one was.
	Skill  string
	Output string
	Err    error
}

// endSkillCall logs a call's result. That is within max_load_bytes, so max_tool_output does not cut it.
func endSkillCall(s *State, in Input, c call) Decision {
	result := in.SkillResult
	if result == nil || result.CallID != c.CallID {
		return useSkillTool(s, in.Agent, *c.dispatched)
	}
	if result.Err != nil {
		return Append{c.newResult(events.ToolError, result.Err.Error())}
	}
	loaded := events.SkillLoaded{ID: result.Skill, Bytes: len(result.Output), CallID: c.CallID}
	if result.Skill != "" && !s.skills.has(loaded) {
		return Append{loaded}
	}
	return Append{c.newResult(events.ToolOK, result.Output)}
}

func useSkillTool(s *State, agent *PinnedAgent, c events.ToolCall) UseSkillTool {
	access := skills.Access{Tools: offeredTools(s, agent), Denied: slices.Clone(agent.Denied), Exec: agent.Exec}
	offered := toolNames(access.Tools)
	for _, tool := range agent.Tools {
		if !slices.Contains(offered, tool.Name) {
			access.Denied = append(access.Denied, tool.Name)
		}
	}
	return UseSkillTool{Call: c, Enabled: cmp.Or(s.skills.indexed, &events.SkillIndexed{}).Enabled, Access: access, MaxBytes: agent.MaxLoadBytes}
}
