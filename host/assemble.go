package host

import (
	"context"
	"net/http"
	"reflect"
	"slices"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/shell"
)

func (o Options) parts() config.Parts {
	return config.Parts{
		Config: o.Config, Workspace: o.Workspace,
		Providers: o.Providers, Models: o.Models, Tools: o.Tools, MCP: o.MCP, Agents: o.Agents, Skills: o.Skills,
	}
}

// assemble makes the parts that last as long as the host, and fills them from the config.
func (h *Host) assemble(ctx context.Context) (err error) {
	if h.shell, err = shell.New(ctx, shell.Options{Bus: h.bus, Replicas: h.opts.Replicas, Env: h.inForce.Env, Walls: h.walls, Logger: h.log}); err != nil {
		return err
	}
	h.models = providers.NewRegistry(append([]providers.Middleware{providers.Logging(h.log)}, h.opts.ModelMiddleware...)...)
	h.toolbox = &tools.Registry{}
	h.builtIn = config.BuiltIn(h.shell, h.models, h.walls)
	h.catalog = agents.NewCatalog(h.models, h.toolbox)
	if h.opts.has(RoleTools) {
		if h.servers, err = h.newServers(ctx); err != nil {
			return err
		}
	}
	h.skills = skills.NewRegistry(skills.Options{Logger: h.log, Walls: h.walls})
	first := h.inForce
	first.Conn, first.HTTP = h.nc, h.web
	h.inForce.Skills = nil // None is in the registry yet.
	if err := h.apply(ctx, first); err != nil {
		return err
	}
	if h.opts.has(RoleTools) {
		h.repairWorkspaces()
	}
	return nil
}

// apply checks an assembly whole, and only then puts it in force.
func (h *Host) apply(ctx context.Context, next config.Assembly) error {
	catalog, err := next.Catalog(h.builtIn)
	if err != nil {
		return err
	}
	if h.servers != nil {
		if err := next.CheckServers(h.servers.manager); err != nil {
			return err
		}
	}
	hooks, err := next.Webhooks()
	if err != nil {
		return err
	}
	if err := h.applySkills(next); err != nil {
		return err
	}

	h.inForce = next
	h.http.webhooks.Store(&hooks)
	h.rule.Store(new(h.ruleFor(ctx)))
	replaced := h.toolbox.All()
	h.catalog.Replace(catalog)
	hangUp(replaced)
	if h.servers != nil {
		if err := h.servers.apply(ctx, next); err != nil {
			return err
		}
	}
	h.warn(next)
	return nil
}

// applySkills leaves the skills as they were if it fails.
func (h *Host) applySkills(next config.Assembly) error {
	added, removed := without(next.Skills, h.inForce.Skills), without(h.inForce.Skills, next.Skills)
	if len(added)+len(removed) == 0 {
		h.skills.SetPaths(next.SkillPaths())
		h.skills.Refresh()
		err := next.CheckSkills(h.skills.Snapshot())
		if err != nil {
			h.skills.SetPaths(h.inForce.SkillPaths())
		}
		return err
	}
	// Tried apart, so that neither a run nor a trigger sees a change that is then refused.
	trial, err := next.ScanSkills()
	if err == nil {
		err = next.CheckSkills(trial.Snapshot())
	}
	if err != nil {
		return err
	}
	h.skills.SetPaths(next.SkillPaths())
	for _, skill := range added {
		_ = h.skills.Add(skill) // The trial checked it.
	}
	for _, skill := range removed {
		if !slices.ContainsFunc(added, func(s skills.Skill) bool { return s.ID == skill.ID }) {
			h.skills.Remove(skill.ID)
		}
	}
	return nil
}

func without(all, others []skills.Skill) []skills.Skill {
	return slices.DeleteFunc(slices.Clone(all), func(s skills.Skill) bool {
		return slices.ContainsFunc(others, func(other skills.Skill) bool { return s.ID == other.ID && reflect.DeepEqual(s, other) })
	})
}

// warn says what the assembly before this one gave no cause for.
func (h *Host) warn(a config.Assembly) {
	specs := h.catalog.Specs()
	warnings := a.MissingNames(specs)
	if h.opts.has(RoleTools) {
		warnings = append(warnings, config.SandboxGaps(specs)...)
	}
	for _, warning := range warnings {
		if !slices.Contains(h.warned, warning) {
			h.log.Warn(warning)
		}
	}
	h.warned = warnings
}

// newWebClient is shared by the config's providers, so that a change to the
// assembly costs them no connection, and Close can end them all.
func newWebClient() *http.Client {
	shared, ok := http.DefaultTransport.(*http.Transport)
	if !ok {
		return &http.Client{}
	}
	own := shared.Clone()
	own.MaxIdleConnsPerHost = own.MaxIdleConns
	return &http.Client{Transport: own}
}

// hangUp ends the connections that tools keep for their next call.
func hangUp(all []tools.Tool) {
	for _, tool := range all {
		if web, ok := tool.(interface{ CloseIdleConnections() }); ok {
			web.CloseIdleConnections()
		}
	}
}
