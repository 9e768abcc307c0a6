package agents

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// To resolve an agent is to turn its definition into the spec that a run pins: its defaults
// filled in, its models looked up, and its permissions applied to the tools that exist.

const (
	defaultMaxSteps      = 100
	defaultMaxLoadBytes  = 24_000
	defaultMaxToolOutput = 16_000
	defaultThreshold     = 0.8
	defaultKeepMessages  = 5
)

// Resolve returns an agent as a run would pin it now. A prompt may choose
// among the models that the config names, and a fork among all. Its error would end the run at once.
func (c *Catalog) Resolve(agent string, started events.RunStarted) (events.AgentSpec, error) {
	c.replacing.RLock()
	defer c.replacing.RUnlock()
	a, ok := c.agent(agent)
	if !ok && started.Caller != (events.Caller{}) {
		// The caller's key may be for only some agents, and must not learn the names of others.
		return events.AgentSpec{}, fmt.Errorf("unknown agent %q; kctl agents or /v1/agents lists those that there are", agent)
	}
	if !ok {
		return events.AgentSpec{}, fmt.Errorf("unknown agent %q; %s", agent, text.Hint(agent, c.Names()))
	}
	model := chosenModel(started)
	if model != "" && model == started.PromptModel {
		if named := c.NamedModels(); !slices.Contains(named, model) {
			return events.AgentSpec{}, fmt.Errorf("the config does not name the model %q; %s", text.Line(model, 80), text.Hint(model, named))
		}
	}
	spec, err := c.resolve(a, model)
	if err == nil && started.Attended {
		c.addAskUser(&spec, a)
	}
	return spec, err
}

// addAskUser gives ask_user to the agent of a run that a person follows, unless its permissions deny
// that, another tool has the name, or its model takes no tools.
func (c *Catalog) addAskUser(spec *events.AgentSpec, a Agent) {
	at, taken := slices.BinarySearchFunc(spec.Tools, loop.AskUser, func(t events.ToolSpec, name string) int { return strings.Compare(t.Name, name) })
	denied := slices.Contains(spec.Denied, loop.AskUser) || text.MatchesAny(a.Permissions.Tools.Deny, loop.AskUser)
	takesNoTools := slices.ContainsFunc(spec.Models, func(m events.ModelSpec) bool { return c.models.CheckTools(m) != nil })
	if !taken && !denied && !takesNoTools {
		tool := loop.AskUserSpec()
		tool.Approve = approvalsOf(a, tool)
		spec.Tools = slices.Insert(spec.Tools, at, tool)
	}
}

// chosenModel returns "" if the run is to have its agent's own.
func chosenModel(started events.RunStarted) string {
	return cmp.Or(cmp.Or(started.Origin, &events.Origin{}).Model, started.PromptModel)
}

// NamedModels returns the models that the config names, sorted. A prompt may choose only among these.
func (c *Catalog) NamedModels() []string {
	var names []string
	for _, m := range c.models.Models() {
		names = append(names, m.Name, m.Provider+"/"+m.ID)
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, a := range c.agents {
		names = append(append(names, a.Model), a.Fallback...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (c *Catalog) resolve(a Agent, model string) (events.AgentSpec, error) {
	models, err := c.modelsOf(a, model)
	if err != nil {
		return events.AgentSpec{}, err
	}
	spec := specOf(a, models)
	if a.Memory.Model != "" {
		summarizer, err := c.models.Resolve(a.Memory.Model)
		if err != nil {
			return spec, err
		}
		spec.MemoryModel = &summarizer
	}
	if a.ImageModel != "" {
		image, err := c.models.Resolve(a.ImageModel)
		if err != nil {
			return spec, err
		}
		spec.ImageModel = &image
	}
	c.addTools(&spec, a)
	return spec, nil
}

// specOf fills in an agent's defaults. It leaves out the tools, and the models that only some need.
func specOf(a Agent, models []events.ModelSpec) events.AgentSpec {
	return events.AgentSpec{
		Name:          a.Name,
		System:        a.System,
		Persona:       a.Persona,
		Models:        models,
		Stream:        a.Stream == nil || *a.Stream,
		OutputSchema:  a.OutputSchema,
		MaxSteps:      cmp.Or(max(a.MaxSteps, 0), defaultMaxSteps),
		MaxToolOutput: cmp.Or(max(a.MaxToolOutput, 0), defaultMaxToolOutput),
		MaxRunning:    max(a.MaxRunning, 0),
		Steer:         a.WhenBusy == Steer,
		WaitOn:        a.WaitSubjects(),
		WaitFilters:   slices.DeleteFunc(slices.Clone(a.WaitOn), func(entry events.WaitOn) bool { return entry.Filter == "" }),
		MaxLoadBytes:  cmp.Or(max(a.MaxLoadBytes, 0), defaultMaxLoadBytes),
		Budget:        a.Budget,
		Memory:        withDefaults(a.Memory),
		Workspace:     a.Workspace,
		Host:          hostOf(a),
		Exec:          a.Exec,
		Download:      a.Download,

		FolderPerCaller: a.FolderPerCaller,
		PromptTemplates: true,
		CallerInPrompt:  true,
		CoerceArguments: true,
	}
}

func withDefaults(m events.Memory) events.Memory {
	m.Strategy, m.Threshold = cmp.Or(m.Strategy, events.Summarize), cmp.Or(m.Threshold, defaultThreshold)
	m.KeepMessages = cmp.Or(m.KeepMessages, defaultKeepMessages)
	return m
}

func hostOf(a Agent) string { return cmp.Or(a.Host, DefaultHost) }

// modelsOf returns the agent's model, or the chosen one, and then the fallbacks.
func (c *Catalog) modelsOf(a Agent, chosen string) ([]events.ModelSpec, error) {
	first, err := c.ownModel(a)
	if chosen != "" && chosen != a.Model {
		first, err = c.models.Resolve(chosen)
	}
	if err != nil {
		return nil, err
	}
	models := []events.ModelSpec{first}
	for _, name := range a.Fallback {
		model, err := c.models.Resolve(name)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(models, func(m events.ModelSpec) bool { return m.Name() == model.Name() }) {
			models = append(models, model)
		}
	}
	return models, nil
}

// ownModel is the agent's model, with the agent's settings over the model's.
func (c *Catalog) ownModel(a Agent) (events.ModelSpec, error) {
	model, err := c.models.Resolve(a.Model)
	model.Temperature = cmp.Or(a.Temperature, model.Temperature)
	model.Options = text.ApplyPatch(model.Options, a.Options)
	return model, err
}

// model resolves a name. An empty one means the default agent's model, or else the first agent's.
func (c *Catalog) model(name string) (events.ModelSpec, error) {
	names := c.Names()
	if name != "" || len(names) == 0 {
		return c.models.Resolve(name)
	}
	a, _ := c.agent(names[max(slices.Index(names, events.DefaultAgent), 0)])
	return c.ownModel(a)
}

// addTools gives a spec the tools that its agent may use, as the model sees them.
func (c *Catalog) addTools(spec *events.AgentSpec, a Agent) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	existing := c.existingTools(spec.Host)
	for _, name := range slices.Sorted(maps.Keys(existing)) {
		tool := existing[name]
		switch {
		case !meetsNeed(spec, tool.Needs):
		case loop.IsAskUser(tool) && !slices.Contains(a.Permissions.Tools.Allow, name): // A pattern must not park a run that nobody follows.
		case !allows(a.Permissions, tool), c.presetForbids(a, tool):
			spec.Denied = append(spec.Denied, name)
		default:
			tool.Parameters, tool.Approve = loop.HideBound(tool.Parameters, tool.Bind), approvalsOf(a, tool)
			if tool.Needs == events.NeedsWaitOn {
				tool.Description += " Its subject must lie within " + strings.Join(spec.WaitOn, " or ")
			}
			spec.Tools = append(spec.Tools, tool)
		}
	}

	servers := slices.Clone(c.servers)
	for _, other := range c.otherWorkers {
		servers = append(servers, other.Servers...)
	}
	spec.DownServers = map[string]string{}
	for _, server := range servers {
		upSomewhere := slices.ContainsFunc(servers, func(s events.ServerStatus) bool { return s.Name == server.Name && s.Up() })
		if !upSomewhere && a.Permissions.MCPs.Allows(server.Name) {
			spec.DownServers[server.Prefix] = server.Name
		}
	}
}

// existingTools returns every tool that an agent on a host could call. Where names clash, this
// worker's tool wins over another worker's, and that over the loop's own.
func (c *Catalog) existingTools(host string) map[string]events.ToolSpec {
	existing := map[string]events.ToolSpec{}
	for _, tool := range c.loopTools() {
		existing[tool.Name] = tool
	}
	for _, other := range c.otherWorkers {
		for _, tool := range other.Tools {
			if !tool.InLoop && (!tool.OnHost || other.Host == host) {
				existing[tool.Name] = tool
			}
		}
	}
	for _, spec := range c.tools.Specs() {
		existing[spec.Name] = spec
	}
	return existing
}

func (c *Catalog) loopTools() []events.ToolSpec {
	specs := append(loop.ToolSpecs(), loop.AskUserSpec())
	for _, name := range slices.Sorted(maps.Keys(c.agents)) {
		specs = append(specs, loop.SubagentSpec(name, c.agents[name].Description))
	}
	return specs
}

func meetsNeed(spec *events.AgentSpec, need events.Need) bool {
	switch need {
	case events.NeedsVision:
		return spec.Models[0].Vision != nil && *spec.Models[0].Vision
	case events.NeedsImageModel:
		return spec.ImageModel != nil
	case events.NeedsNotes:
		return spec.Memory.Notes
	case events.NeedsWaitOn:
		return len(spec.WaitOn) > 0
	default:
		return true
	}
}

func allows(p Permissions, tool events.ToolSpec) bool {
	agent, isAgent := strings.CutPrefix(tool.Name, events.SubagentPrefix)
	switch {
	case isAgent && tool.InLoop:
		return p.Subagents.Allows(agent)
	case loop.IsSkillTool(tool):
		return len(p.Skills.Allow) > 0 || p.Skills.Deny != nil
	case tool.Needs == events.NeedsNotes:
		return !text.MatchesAny(p.Tools.Deny, tool.Name)
	case tool.Server != "":
		return p.MCPs.Allows(tool.Server)
	default:
		return p.Tools.Allows(tool.Name)
	}
}

// approvalsOf returns the rules by which a tool's calls need approval, the agent's own first.
func approvalsOf(a Agent, tool events.ToolSpec) []events.Approval {
	var rules []events.Approval
	for _, rule := range a.Approve {
		if text.MatchesAny([]string{rule.Tool}, tool.Name) {
			rules = append(rules, rule)
		}
	}
	if tool.Sensitive && !text.MatchesAny(a.AutoApprove, tool.Name) {
		hasSelf := slices.ContainsFunc(rules, func(rule events.Approval) bool { return rule.Self })
		rules = append(rules, events.Approval{Tool: tool.Name, Fallback: hasSelf})
	}
	return rules
}
