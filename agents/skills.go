package agents

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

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
func (s *state) takeUpSkills(plan *skillPlan) decision {
	if plan == nil {
		return planSkills{}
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
func (s *state) planSkills(all *skills.Index, permitted Rule, maxBytes int) *skillPlan {
	plan := &skillPlan{}
	enabled := all.Allowing(func(id string) bool {
		return permitted.Allows(id) && (s.started.Skills == nil || matchesAny(s.started.Skills, id))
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
		if _, exists := all.Get(id); exists {
			plan.err = fmt.Errorf("the agent %s may not use the skill %s here; see its permissions.skills, and the prompt's skills", s.first.Agent, id)
		}
		return plan
	}
	plan.events = append(plan.events, events.SkillMatched{ID: id, By: by, Tools: skill.Tools, OutputSchema: skill.OutputSchema})
	var brought []events.SkillLoaded
	brought, plan.err = enabled.Bring(id, maxBytes)
	for _, loaded := range brought {
		plan.events = append(plan.events, loaded)
	}
	return plan
}

// skillTools returns the patterns that the leading skill narrows the tools to, or
// nil. A list that names nothing here is in another client's words.
func (s *state) skillTools(agent *pinned) []string {
	if s.skills.matched == nil {
		return nil
	}
	patterns := s.skills.matched.Tools
	if len(patterns) > 0 && !slices.ContainsFunc(append(toolNames(agent.Tools), agent.Denied...), func(name string) bool { return matchesAny(patterns, name) }) {
		return nil
	}
	return patterns
}

// useSkillTool answers list_skills or load_skill from the skills that the run may use.
func (s *state) useSkillTool(all *skills.Index, c events.ToolCall, maxBytes int) *skillUse {
	enabled := all.Allowing(func(id string) bool {
		_, found := slices.BinarySearch(s.skills.indexed.Enabled, id)
		return found
	})
	use := &skillUse{callID: c.CallID}
	if c.Name == skills.ListToolName {
		use.output, use.err = enabled.ListTool(c.Arguments, maxBytes)
	} else {
		use.skill, use.output, use.err = enabled.LoadTool(c.Arguments, maxBytes)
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
	return slices.DeleteFunc(parts, func(part string) bool { return part == "" })
}

// currentSkills returns the skills as they are on disk now.
func (w *Worker) currentSkills() *skills.Index {
	w.config.Skills.Refresh()
	return w.config.Skills.Snapshot()
}
