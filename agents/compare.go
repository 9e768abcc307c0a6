package agents

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
)

// Candidate is the config that recorded runs are compared with, by kctl test and kctl backtest.
// It has the descriptions of the tools and not the tools, so nothing that holds it can run one.
// It is safe for concurrent use.
type Candidate struct {
	// Model, if set, is the only model of every run. Set it before the first use.
	Model string

	// catalog has no tools.
	catalog *Catalog
	tools   []events.ToolSpec
	skills  *skills.Index
	noModel []string

	// Compiling an agent takes far longer than comparing a run, and most runs share theirs.
	compiled *cache.Cache[string, *loop.PinnedAgent]
	resolved *cache.Cache[candidateKey, string]
}

// candidateKey is all that decides which agent a recorded run would pin now.
type candidateKey struct {
	pinned, model, promptModel string
	isSubagent, attended       bool
}

// NewCandidate returns a catalog's agents as a candidate. noModel is the agents that name no model:
// the keys at hand choose theirs, so a recorded run keeps its own.
func NewCandidate(catalog *Catalog, index *skills.Index, noModel []string) *Candidate {
	return &Candidate{
		catalog: &Catalog{models: catalog.models, tools: &tools.Registry{}, agents: maps.Clone(catalog.agents), hasPreset: catalog.hasPreset},
		tools:   catalog.tools.Specs(), skills: index, noModel: noModel,
		compiled: cache.New[string, *loop.PinnedAgent](pinCacheBytes), resolved: cache.New[candidateKey, string](resolutionCacheBytes),
	}
}

// Open is [loop.OpenRecording] for a run that is to be compared.
func (c *Candidate) Open(all []events.Event) (loop.Recording, error) {
	return loop.OpenRecordingWith(all, c.compile)
}

// ResolveModel returns the model with a name that the config gives, or with any "provider/id".
func (c *Candidate) ResolveModel(name string) (events.ModelSpec, error) {
	return c.catalog.models.Resolve(name)
}

// UseSkillTool answers list_skills or load_skill from the candidate's skills. It only reads them.
func (c *Candidate) UseSkillTool(call loop.UseSkillTool) *loop.SkillResult {
	return useSkillTool(c.skills, call)
}

// Setup returns the setup that a recorded run would get now. was is the one that it had, which is
// empty if it took no step. It fails if the run's prompt would not run.
func (c *Candidate) Setup(r loop.Recording, was loop.Setup) (loop.Setup, error) {
	s := loop.Fold(r.Log[:1])
	agent, err := c.pin(s, was)
	if err != nil {
		return loop.Setup{}, fmt.Errorf("today its prompt would not run: %w", err)
	}
	instructions := was.Instructions // A session's own folder is not on this machine.
	if dir := workspaceOf(s, agent, r.History); dir == "" || isFolder(dir) {
		instructions = readInstructionsIn(dir, hasSecretName)
	}
	definition, _ := c.catalog.agent(s.First.Agent)
	now, calls, err := r.NewSetup(agent, instructions, planSkills(s, c.skills, agent, definition))
	if err != nil {
		return loop.Setup{}, fmt.Errorf("today its prompt would not run: %w", err)
	}
	for _, call := range calls {
		result := c.UseSkillTool(call)
		now.Results[result.CallID] = result.Output
		if result.Err != nil {
			now.Results[result.CallID] = result.Err.Error()
		}
	}
	return now, nil
}

// pin returns a recorded run's agent as it would be pinned now.
func (c *Candidate) pin(s *loop.State, was loop.Setup) (*loop.PinnedAgent, error) {
	key := candidateKey{was.Hash(), chosenModel(s.Started), s.Started.PromptModel, s.Started.Parent != nil, s.Started.Attended}
	if hash, ok := c.resolved.Get(key); ok {
		if agent, ok := c.compiled.Get(hash); ok {
			return agent, nil
		}
	}
	spec, err := c.resolve(s, was.Agent)
	if err != nil {
		return nil, err
	}
	spec, err = roundTripJSON(spec)
	if err != nil {
		return nil, err
	}
	hash, err := loop.HashSpec(spec)
	if err != nil {
		return nil, err
	}
	if key.pinned != "" {
		c.resolved.Add(key, hash)
	}
	return c.compile(hash, spec)
}

func (c *Candidate) compile(hash string, spec events.AgentSpec) (*loop.PinnedAgent, error) {
	if agent, ok := c.compiled.Get(hash); ok {
		return agent, nil
	}
	agent, err := loop.Compile(hash, spec)
	if err == nil {
		c.compiled.AddSized(hash, agent, sizeOfAgent(agent))
	}
	return agent, err
}

// resolve returns the spec that a recorded run would pin now. was is the one that it did.
func (c *Candidate) resolve(s *loop.State, was events.AgentSpec) (spec events.AgentSpec, err error) {
	name, started := s.First.Agent, s.Started
	catalog := c.catalogFor(s, was)
	switch {
	case started.Parent != nil && catalog.isPreset(name) && len(was.Models) > 0:
		// Its models, folder and rules came from the run that called it, which is not at hand.
		spec = catalog.presetFor(&loop.PinnedAgent{AgentSpec: was}, was.Workspace)
		if c.Model != "" {
			spec.Models, err = catalog.modelsOf(Agent{Model: c.Model}, "")
		}
	case c.Model != "":
		started.PromptModel, started.Origin = "", &events.Origin{Model: c.Model}
		spec, err = catalog.Resolve(name, started)
		spec.Models = spec.Models[:min(len(spec.Models), 1)] // A fallback's answer would pass for the model's.
	default:
		spec, err = catalog.Resolve(name, started)
	}
	// The run was told which tools of MCP servers were down or denied, and only a running server can say that now.
	spec.DownServers = was.DownServers
	for _, denied := range was.Denied {
		isKnown := slices.Contains(spec.Denied, denied) || slices.ContainsFunc(spec.Tools, func(t events.ToolSpec) bool { return t.Name == denied })
		if !isKnown && strings.Contains(denied, "__") {
			spec.Denied = append(spec.Denied, denied)
		}
	}
	return spec, err
}

// catalogFor returns the catalog with what only a recorded run knows: its MCP tools, and perhaps its model.
func (c *Candidate) catalogFor(s *loop.State, was events.AgentSpec) *Catalog {
	name, model := s.First.Agent, s.Started.Model
	if len(was.Models) > 0 {
		model = was.Models[0].Name()
	}
	catalog := &Catalog{models: c.catalog.models, tools: c.catalog.tools, agents: maps.Clone(c.catalog.agents), hasPreset: c.catalog.hasPreset}
	definition, _ := catalog.agent(name)
	if slices.Contains(c.noModel, name) || catalog.isPreset(name) {
		if _, err := catalog.models.Resolve(model); err == nil {
			definition.Model = model
			catalog.agents[name] = definition
		}
	}
	// Only a running MCP server can name its tools, so they are taken to be as they were.
	remote := slices.DeleteFunc(slices.Clone(was.Tools), func(tool events.ToolSpec) bool { return tool.Server == "" })
	catalog.setOtherWorkers([]kv.Advertisement{{Host: hostOf(definition), Tools: slices.Concat(remote, c.tools)}})
	return catalog
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
