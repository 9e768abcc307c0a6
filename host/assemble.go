package host

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/service"
)

// assembly makes a catalog of what is built in, then the config, then the
// options, each replacing any of the same name before it.
type assembly struct {
	opts Options
	file *config.File
	env  config.Env
	nc   *nats.Conn
}

func (a assembly) catalog() (*agents.Catalog, error) {
	builtIn := files.Tools(a.private()...)
	models, modelErr := a.models()
	toolbox, toolErr := a.tools(builtIn)
	if err := errors.Join(modelErr, toolErr); err != nil {
		return nil, err
	}

	catalog := agents.NewCatalog(models, toolbox)
	var errs []error
	add := func(agent agents.Agent, source *config.File) {
		errs = append(errs, a.addAgent(catalog, agent, source))
		a.warnOfMissingTools(agent, toolbox, source)
	}
	for name, agent := range sorted(a.file.Agents) {
		agent.Name = name
		add(agent, a.file)
	}
	for _, agent := range a.opts.Agents {
		add(agent, &config.File{})
	}
	if len(errs) == 0 {
		allowed := agents.Rule{Allow: toolNames(slices.Concat(builtIn, a.opts.Tools))}
		add(agents.Agent{Name: keel.DefaultAgent, Permissions: agents.Permissions{Tools: allowed}}, a.file)
	}
	return catalog, errors.Join(errs...)
}

// private is what file tools keep away from, even inside a workspace.
func (a assembly) private() []string {
	var paths []string
	for _, path := range []string{a.opts.Data, a.opts.Config, config.EnvFile(a.opts.Config)} {
		if abs, err := filepath.Abs(path); path != "" && err == nil {
			paths = append(paths, abs)
		}
	}
	return paths
}

func (a assembly) models() (*providers.Registry, error) {
	registry := providers.NewRegistry(append([]providers.Middleware{providers.Logging(a.opts.Logger)}, a.opts.ModelMiddleware...)...)
	var errs []error
	for _, s := range implicitServices(a.env) {
		errs = append(errs, registry.AddService(s))
	}
	for name, entry := range sorted(a.file.Providers) {
		s, key, err := newService(name, entry, a.env)
		if err == nil {
			err = registry.AddService(s)
		}
		errs = append(errs, a.file.At("providers."+name+key, err))
	}
	for _, s := range a.opts.Services {
		errs = append(errs, registry.AddService(s))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	for name, model := range sorted(a.file.Models) {
		model.Name = name
		errs = append(errs, a.file.At("models."+name, registry.AddModel(model)))
	}
	for _, model := range a.opts.Models {
		errs = append(errs, (&config.File{}).At("models."+model.Name, registry.AddModel(model)))
	}
	return registry, errors.Join(errs...)
}

func (a assembly) tools(builtIn []tools.Tool) (*tools.Registry, error) {
	registry := &tools.Registry{}
	var errs []error
	for _, tool := range builtIn {
		errs = append(errs, registry.Add(tool))
	}
	for name, entry := range sorted(a.file.Tools) {
		entry.Name = name
		tool, err := service.New(a.nc, entry)
		if err != nil {
			errs = append(errs, a.file.At("tools."+name+".subject", err))
		} else {
			errs = append(errs, a.file.At("tools."+name, registry.Add(tool)))
		}
	}
	for _, tool := range a.opts.Tools {
		errs = append(errs, registry.Add(tool))
	}
	return registry, errors.Join(errs...)
}

func (a assembly) addAgent(catalog *agents.Catalog, agent agents.Agent, source *config.File) error {
	key := "agents." + agent.Name
	_, declared := source.Agents[agent.Name]
	if agent.Model == "" && declared && len(a.file.Providers) > 0 {
		// Its talk must not go to some vendor whose key happens to be in the environment.
		return source.At(key, errors.New("say which model it uses, as model: provider/id"))
	}
	agent.Model = cmp.Or(agent.Model, defaultModel(a.env))

	var err error
	if agent.Workspace, err = a.workspace(agent); err != nil {
		return source.At(key+".workspace", err)
	}
	err = catalog.Add(agent)
	if field, ok := errors.AsType[*agents.FieldError](err); ok {
		key, err = key+"."+field.Field, field.Err
	}
	return source.At(key, err)
}

// workspace makes an agent's folder absolute, and creates it if it is on this host.
func (a assembly) workspace(agent agents.Agent) (string, error) {
	dir := agent.Workspace
	if strings.Contains(dir, "{{") {
		return "", errors.New("expected a folder; this version of Keel takes no {{ … }} in it")
	}
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(filepath.Dir(a.opts.Config), dir)
	}
	dir, err := filepath.Abs(dir)
	if err == nil && a.opts.has(RoleTools) && cmp.Or(agent.Host, agents.DefaultHost) == cmp.Or(a.opts.HostName, agents.DefaultHost) {
		err = os.MkdirAll(dir, 0o750)
	}
	return dir, err
}

// warnOfMissingTools only warns, since one config may serve programs with different Go tools.
func (a assembly) warnOfMissingTools(agent agents.Agent, toolbox *tools.Registry, source *config.File) {
	names, rule := toolNames(toolbox.All()), agent.Permissions.Tools
	for _, pattern := range slices.Concat(rule.Allow, rule.Deny) {
		if !slices.ContainsFunc(names, agents.Rule{Allow: []string{pattern}}.Allows) {
			err := fmt.Errorf("no tool matches %q; %s", pattern, text.Hint(pattern, names))
			a.opts.Logger.Warn(source.At("agents."+agent.Name+".permissions.tools", err).Error())
		}
	}
}

func toolNames(all []tools.Tool) []string {
	var names []string
	for _, tool := range all {
		names = append(names, tool.Spec().Name)
	}
	return names
}

// sorted ranges over a map by key, so that errors come in the same order each time.
func sorted[V any](m map[string]V) iter.Seq2[string, V] {
	return func(yield func(string, V) bool) {
		for _, key := range slices.Sorted(maps.Keys(m)) {
			if !yield(key, m[key]) {
				return
			}
		}
	}
}
