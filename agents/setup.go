package agents

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/kv"
)

// typeAccepted follows run.ended in a saved run whose changes were accepted. Its data is a setup.
const typeAccepted events.Type = "test.accepted"

// setup is all that a run takes from its config, its skills and its workspace.
type setup struct {
	Agent   events.AgentSpec     `json:"agent"`
	Guide   string               `json:"guide,omitempty"`
	Indexed *events.SkillIndexed `json:"indexed,omitempty"`
	Matched *events.SkillMatched `json:"matched,omitempty"`
	Loaded  []events.SkillLoaded `json:"loaded,omitempty"`
	// Results is the output of the skill tools, by call.
	Results map[string]string `json:"results,omitempty"`
}

// accepted returns the setup that a saved run is held to: the last that was accepted, or else its own.
func (r recording) accepted(all []events.Event) (accepted setup, err error) {
	if raw, ok := all[len(all)-1].Data.(events.Raw); ok && raw.Kind == typeAccepted {
		if err := json.Unmarshal(raw.JSON, &accepted); err != nil || len(accepted.Agent.Models) == 0 {
			return accepted, fmt.Errorf("its last line, %s, is damaged; remove it", typeAccepted)
		}
		return accepted, nil
	}
	s := fold(r.log)
	return setup{Agent: r.agent.AgentSpec, Guide: s.guide, Indexed: s.skills.indexed, Matched: s.skills.matched, Loaded: s.skills.loaded}, nil
}

// today returns the setup that the run would get now.
func (r recording) today(was setup, today Today) (now setup, err error) {
	s, catalog, index := fold(r.log[:1]), today.Catalog, today.Skills
	// Only a running MCP server can name its tools, so they are taken to be as they were.
	remote := slices.DeleteFunc(slices.Clone(was.Agent.Tools), func(t events.ToolSpec) bool { return t.Server == "" })
	catalog = &Catalog{models: catalog.models, tools: catalog.tools, agents: maps.Clone(catalog.agents)}
	definition, _ := catalog.agent(s.first.Agent)
	if model := was.Agent.Models[0].Name(); slices.Contains(today.NoModel, s.first.Agent) {
		if _, err := catalog.models.Resolve(model); err == nil {
			definition.Model = model
			catalog.agents[s.first.Agent] = definition
		}
	}
	catalog.peers = []kv.Advertisement{{Host: hostOf(definition), Tools: remote}}
	if now.Agent, err = catalog.resolveFor(s.first.Agent, s.started); err == nil {
		now.Agent, err = asJSONGivesIt(now.Agent)
	}
	if err != nil {
		return now, err
	}
	agent, err := compile("", now.Agent)
	if err != nil {
		return now, err
	}

	// A session's own folder is not on this machine.
	now.Guide = was.Guide
	if dir := s.workspace(agent, r.past); dir == "" || isFolder(dir) {
		now.Guide = readGuideIn(dir, protect.Policy{})
	}
	plan := s.planSkills(index, agent, definition.Permissions.Skills)
	for _, data := range plan.events {
		s.apply(events.Event{Ref: s.first.Ref, Data: data})
	}
	now.Indexed, now.Matched, now.Loaded, now.Results = s.skills.indexed, s.skills.matched, s.skills.loaded, map[string]string{}
	for _, e := range r.log {
		call, isCall := e.Data.(events.ToolCall)
		if tool, _ := agent.tool(call.Name); isCall && isSkillTool(tool) && now.Indexed != nil {
			use := s.useSkillTool(index, call, agent.MaxLoadBytes)
			if now.Results[call.CallID] = use.output; use.err != nil {
				now.Results[call.CallID] = use.err.Error()
			}
		}
	}
	if plan.err != nil {
		return now, plan.err
	}
	return now, s.admit(agent)
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// dress returns a state as it would be, had the run had the setup.
func (u setup) dress(s state) *state {
	s.guide, s.skills = u.Guide, runSkills{indexed: u.Indexed, matched: u.Matched, loaded: u.Loaded}
	s.messages = slices.Clone(s.messages)
	for i, m := range s.messages {
		if output, ok := u.Results[m.CallID]; ok {
			s.messages[i].Text = output
		}
	}
	return &s
}
