package agents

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

// skillGrace is how long an event's run waits for its skill, which a deploy may
// have taken away for a moment. The event would not run a second time.
const skillGrace = 5 * time.Minute

// runSkills is what a run's log says of skills.
type runSkills struct {
	indexed *events.SkillIndexed
	matched *events.SkillMatched
	loaded  []events.SkillLoaded
}

// skillPlan is the skill events that come before a run's first step, or why it cannot have one.
type skillPlan struct {
	events []events.Data
	err    error
	// missing says that the skill which the prompt names does not exist.
	missing bool
}

// skillUse is what a call of a skill tool gave.
type skillUse struct {
	callID, skill, output string
	err                   error
}

func isSkillTool(tool events.ToolSpec) bool {
	return tool.InLoop && (tool.Name == skills.ListToolName || tool.Name == skills.LoadToolName)
}

// has reports whether the log has an event of a plan already.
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

// takeUpSkills logs the run's skills. It returns nil once they are all there.
func (s *state) takeUpSkills(plan *skillPlan, now time.Time) decision {
	if plan == nil {
		return planSkills{}
	}
	if waited := now.Sub(s.first.Time); plan.missing && s.started.Trigger != nil && waited < skillGrace {
		return write{events.TimerSet{Until: now.Add(max(waited/2, time.Second)), Reason: plan.err.Error()}}
	}
	for _, data := range plan.events {
		if !s.skills.has(data) {
			return write{data}
		}
	}
	if plan.err != nil {
		return s.reject(plan.err.Error())
	}
	return nil
}

// planSkills says which of the skills that exist the run may use, and which leads it.
func (s *state) planSkills(all *skills.Index, agent *pinned, permitted Rule) *skillPlan {
	plan := &skillPlan{}
	enabled := all.Filter(func(id string) bool {
		return permitted.Allows(id) && (s.started.Skills == nil || text.MatchesAny(s.started.Skills, id))
	})
	if len(all.IDs()) > 0 {
		indexed := events.SkillIndexed{Available: all.IDs(), Enabled: append([]string{}, enabled.IDs()...)}
		if len(indexed.Enabled) > 0 {
			indexed.Summary = enabled.Summary()
		}
		plan.events = append(plan.events, indexed)
	}

	id, by := s.started.Skill, "manual"
	switch {
	case s.skills.matched != nil:
		id = s.skills.matched.ID // Whatever has changed since a worker that died logged it.
	case id == "":
		match, _ := enabled.Match(s.started.Input)
		id, by = match.ID, "intent"
	case s.started.Trigger != nil:
		by = "event"
	}
	if id == "" {
		return plan
	}
	skill, ok := enabled.Get(id)
	if !ok {
		plan.err = fmt.Errorf("unknown skill %q; %s", text.Line(id, 80), text.Hint(id, enabled.IDs()[:min(len(enabled.IDs()), 50)]))
		_, exists := all.Get(id)
		if plan.missing = !exists; exists {
			plan.err = fmt.Errorf("the agent %s may not use the skill %s here; see its permissions.skills, and the prompt's skills", s.first.Agent, id)
		}
		return plan
	}
	plan.events = append(plan.events, events.SkillMatched{ID: id, By: by, Tools: narrowing(skill, agent), OutputSchema: skill.OutputSchema})
	var brought []events.SkillLoaded
	brought, plan.err = enabled.Instructions(id, agent.MaxLoadBytes)
	for _, loaded := range brought {
		plan.events = append(plan.events, loaded)
	}
	return plan
}

// narrowing returns the patterns that a skill narrows an agent's tools to, or nil.
// A list that names nothing here is in another client's words, unless the skill
// has one of Keel's triggers, or the list names a tool of an MCP server.
func narrowing(skill skills.Skill, agent *pinned) []string {
	known := append(toolNames(agent.Tools), agent.Denied...)
	meant := len(skill.Tools) == 0 || skill.Trigger.Type != "" ||
		slices.ContainsFunc(known, func(name string) bool { return text.MatchesAny(skill.Tools, name) }) ||
		slices.ContainsFunc(skill.Tools, func(name string) bool { return strings.Contains(name, "__") && !strings.HasPrefix(name, "mcp__") })
	if !meant {
		return nil
	}
	return skill.Tools
}

// useSkillTool answers list_skills or load_skill from the skills that the run may use.
func (s *state) useSkillTool(all *skills.Index, c events.ToolCall, maxBytes int) *skillUse {
	enabled := all.Filter(func(id string) bool {
		_, found := slices.BinarySearch(s.skills.indexed.Enabled, id)
		return found
	})
	use := &skillUse{callID: c.CallID}
	if c.Name == skills.ListToolName {
		use.output, use.err = enabled.CallListTool(c.Arguments, maxBytes)
	} else {
		use.skill, use.output, use.err = enabled.CallLoadTool(c.Arguments, maxBytes)
	}
	return use
}

// concludeSkillTool logs a call's outcome. It is within max_load_bytes, so max_tool_output does not cut it.
func (s *state) concludeSkillTool(c call, use *skillUse) decision {
	if use == nil || use.callID != c.CallID {
		return useSkills{*c.release}
	}
	if use.err != nil {
		return write{c.ends(events.ToolError, use.err.Error())}
	}
	if loaded := (events.SkillLoaded{ID: use.skill, Bytes: len(use.output), CallID: c.CallID}); use.skill != "" && !s.skills.has(loaded) {
		return write{loaded}
	}
	return write{c.ends(events.ToolOK, use.output)}
}

// system is the skills' part of the system prompt.
func (r runSkills) system() []string {
	parts := []string{cmp.Or(r.indexed, &events.SkillIndexed{}).Summary}
	for _, loaded := range r.loaded {
		parts = append(parts, loaded.Text)
	}
	return parts
}

// currentSkills returns the skills as they are on disk now.
func (w *Worker) currentSkills() *skills.Index {
	w.config.Skills.Refresh()
	return w.config.Skills.Snapshot()
}
