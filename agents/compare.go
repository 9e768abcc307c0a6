package agents

import (
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

// Today is the config that saved runs are compared with.
type Today struct {
	Catalog *Catalog
	Skills  *skills.Index
	// NoModel is the agents that name no model. The keys at hand choose theirs, so a saved run keeps its own.
	NoModel []string
}

// Compare puts a saved run through the loop under today's agents and skills, with the answers and
// results that it had, and returns what differs. updated is the run with today's setup accepted.
// It fails if the events are no recording, the run took no step, or its prompt would not run today.
func Compare(all []events.Event, today Today) (changes []loop.Change, updated []events.Event, err error) {
	r, err := loop.OpenRecording(all)
	if err != nil {
		return nil, nil, err
	}
	was, err := r.Accepted(all)
	if err != nil {
		return nil, nil, err
	}
	now, err := today.setup(r, was)
	if err != nil {
		return nil, nil, fmt.Errorf("today its prompt would not run: %w", err)
	}
	changes, err = r.Compare(was, now)
	if err != nil {
		return nil, nil, err
	}
	updated, err = r.Accept(all, now)
	return changes, updated, err
}

// setup returns the setup that a saved run would get now.
func (t Today) setup(r loop.Recording, was loop.Setup) (loop.Setup, error) {
	s := loop.Fold(r.Log[:1])
	definition, agent, err := t.resolve(s, was.Agent)
	if err != nil {
		return loop.Setup{}, err
	}
	instructions := was.Instructions // A session's own folder is not on this machine.
	if dir := workspaceOf(s, agent, r.History); dir == "" || isFolder(dir) {
		instructions = readInstructionsIn(dir, hasSecretName)
	}
	now, calls, err := r.NewSetup(agent, instructions, planSkills(s, t.Skills, agent, definition))
	for _, call := range calls {
		result := useSkillTool(t.Skills, call)
		now.Results[result.CallID] = result.Output
		if result.Err != nil {
			now.Results[result.CallID] = result.Err.Error()
		}
	}
	return now, err
}

// resolve returns a saved run's agent as it would be pinned now. was is the one that it had.
func (t Today) resolve(s *loop.State, was events.AgentSpec) (Agent, *loop.PinnedAgent, error) {
	name := s.First.Agent
	catalog := &Catalog{models: t.Catalog.models, tools: t.Catalog.tools, agents: maps.Clone(t.Catalog.agents), hasPreset: t.Catalog.hasPreset}
	definition, _ := catalog.agent(name)
	if model := was.Models[0].Name(); slices.Contains(t.NoModel, name) || catalog.isPreset(name) {
		if _, err := catalog.models.Resolve(model); err == nil {
			definition.Model = model
			catalog.agents[name] = definition
		}
	}
	// Only a running MCP server can name its tools, so they are taken to be as they were.
	remote := slices.DeleteFunc(slices.Clone(was.Tools), func(tool events.ToolSpec) bool { return tool.Server == "" })
	catalog.setOtherWorkers([]kv.Advertisement{{Host: hostOf(definition), Tools: remote}})

	spec, err := catalog.resolveFor(name, s.Started)
	if err == nil {
		spec, err = roundTripJSON(spec)
	}
	if err != nil {
		return definition, nil, err
	}
	agent, err := loop.Compile("", spec)
	return definition, agent, err
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
