package host

import (
	"context"

	"github.com/keel-agents/keel/internal/assemble"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/engine"
	"github.com/keel-agents/keel/internal/tools/shell"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
)

func (o Options) parts() assemble.Parts {
	return assemble.Parts{
		Config: o.Config, Workspace: o.Workspace,
		Services: o.Services, Models: o.Models, Tools: o.Tools, MCP: o.MCP, Agents: o.Agents, Skills: o.Skills,
	}
}

// assemble makes the parts that last as long as the host, and fills them from the config.
func (h *Host) assemble(ctx context.Context) (err error) {
	if h.shell, err = shell.New(ctx, shell.Options{Bus: h.bus, Replicas: h.opts.Replicas, Env: h.inForce.Env, Logger: h.log}); err != nil {
		return err
	}
	// The config is guarded even if it is not there yet, or an agent could write the next start's.
	h.private = []string{assemble.Absolute(h.opts.configPath()), assemble.Absolute(h.opts.Data), assemble.Absolute(config.EnvFile(h.opts.Config))}
	models := providers.NewRegistry(append([]providers.Middleware{providers.Logging(h.log)}, h.opts.ModelMiddleware...)...)
	toolbox := &tools.Registry{}
	h.builtIn = assemble.BuiltIn(h.shell, models, h.private...)
	h.catalog = engine.NewCatalog(models, toolbox)
	if h.opts.has(RoleTools) {
		h.servers = newServers(h.opts, h.inForce.Env, h.catalog, toolbox)
	}
	h.skills = skills.NewRegistry(skills.Options{Logger: h.log})
	for _, skill := range h.opts.Skills {
		if err := h.skills.Add(skill); err != nil {
			return err
		}
	}
	h.inForce.Conn = h.nc
	return h.apply(ctx, h.inForce)
}

// apply checks an assembly whole, and only then puts it in force.
func (h *Host) apply(ctx context.Context, next assemble.Assembly) error {
	catalog, err := next.Catalog(h.builtIn)
	if err != nil {
		return err
	}
	h.skills.SetPaths(next.SkillPaths())
	h.skills.Refresh()
	if err = next.CheckSkills(h.skills.Snapshot()); err == nil && h.servers != nil {
		err = next.CheckServers(h.servers.manager)
	}
	if err != nil {
		h.skills.SetPaths(h.inForce.SkillPaths())
		return err
	}

	h.inForce = next
	if next.File.HoldsSecret {
		h.shell.Guard(h.private, nil)
	} else {
		h.shell.Guard(h.private[1:], h.private[:1])
	}
	h.catalog.Replace(catalog)
	if h.servers != nil {
		if err := h.servers.apply(ctx, next); err != nil {
			return err
		}
	}
	specs := h.catalog.Specs()
	next.WarnOfMissingNames(h.log, specs)
	if h.opts.has(RoleTools) {
		assemble.WarnOfNoSandbox(h.log, specs)
	}
	return nil
}
