package host

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"iter"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/engine"
	"github.com/keel-agents/keel/internal/tools/files"
	"github.com/keel-agents/keel/internal/tools/shell"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/httptool"
	"github.com/keel-agents/keel/tools/service"
)

// What an entry under tools has unless it says otherwise.
const (
	defaultToolTimeout = 30 * time.Second
	noParameters       = `{"type":"object","properties":{}}`
)

// assembly makes a catalog of what is built in, then the config, then the
// options, each replacing any of the same name before it.
type assembly struct {
	settings
	opts Options
	bus  *bus.Bus
}

// assemble makes the parts that last as long as the host, and fills them from the config.
func (h *Host) assemble(ctx context.Context) (err error) {
	if h.shell, err = shell.New(ctx, shell.Options{Bus: h.bus, Replicas: h.opts.Replicas, Env: h.settings.env, Logger: h.log}); err != nil {
		return err
	}
	// The config is guarded even if it is not there yet, or an agent could write the next start's.
	private := []string{absolute(h.opts.configPath()), absolute(h.opts.Data), absolute(config.EnvFile(h.opts.Config))}
	h.private = private
	models := providers.NewRegistry(append([]providers.Middleware{providers.Logging(h.log)}, h.opts.ModelMiddleware...)...)
	toolbox := &tools.Registry{}
	h.builtIn = slices.Concat(files.Tools(private...), h.shell.Tools(), []tools.Tool{files.GenerateImage(models.GenerateImage, private...)})
	h.catalog = engine.NewCatalog(models, toolbox)
	if h.opts.has(RoleTools) {
		h.servers = newServers(h.opts, h.settings.env, h.catalog, toolbox)
	}
	h.skills = skills.NewRegistry(skills.Options{Logger: h.log})
	for _, skill := range h.opts.Skills {
		if err := h.skills.Add(skill); err != nil {
			return err
		}
	}
	return h.apply(ctx, h.settings)
}

// apply checks settings whole, and only then puts them in force.
func (h *Host) apply(ctx context.Context, next settings) error {
	a := assembly{settings: next, opts: h.opts, bus: h.bus}
	models, modelErr := a.models()
	toolbox, toolErr := a.tools(h.builtIn)
	if err := errors.Join(modelErr, toolErr); err != nil {
		return err
	}
	catalog := engine.NewCatalog(models, toolbox)
	if err := a.addAgents(catalog); err != nil {
		return err
	}
	h.skills.SetPaths(a.skillPaths(next.file))
	h.skills.Refresh()
	err := a.checkNamedSkills(h.skills.Snapshot())
	if err == nil && h.servers != nil {
		err = h.servers.check(a)
	}
	if err != nil {
		h.skills.SetPaths(a.skillPaths(h.settings.file))
		return err
	}

	h.settings = next
	if next.file.HoldsSecret {
		h.shell.Guard(h.private, nil)
	} else {
		h.shell.Guard(h.private[1:], h.private[:1])
	}
	h.catalog.Replace(catalog)
	if h.servers != nil {
		if err := h.servers.apply(ctx, a); err != nil {
			return err
		}
	}
	specs := h.Agents()
	a.warnOfMissingNames(specs)
	a.warnOfNoSandbox(specs)
	return nil
}

func (a assembly) skillPaths(file *config.File) []string {
	var paths []string
	for _, path := range file.Skills.Paths {
		paths = append(paths, a.fromConfigDir(path))
	}
	switch {
	case file.Skills.Paths != nil:
	case a.opts.Config != "":
		paths = append(paths, a.fromConfigDir("skills"))
	case a.opts.Workspace != "":
		paths = append(paths, filepath.Join(absolute(a.opts.Workspace), "skills"))
	}
	return paths
}

// absolute leaves a path as it is if the current folder is gone.
func absolute(path string) string {
	abs, _ := filepath.Abs(path)
	return cmp.Or(abs, path)
}

// fromConfigDir resolves a path as the config means it.
func (a assembly) fromConfigDir(path string) string {
	if rest, inHome := strings.CutPrefix(path, "~/"); inHome && a.env["HOME"] != "" {
		return filepath.Join(a.env["HOME"], rest)
	}
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(absolute(filepath.Dir(a.opts.Config)), path)
}

func (a assembly) models() (*providers.Registry, error) {
	registry := providers.NewRegistry()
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
		tool, key, err := a.newTool(name, entry)
		if err == nil {
			err = registry.Add(tool)
		}
		errs = append(errs, a.file.At("tools."+name+key, err))
	}
	for _, tool := range a.opts.Tools {
		errs = append(errs, registry.Add(tool))
	}
	return registry, errors.Join(errs...)
}

// newTool builds an entry under tools. Beside an error it returns the key at fault.
func (a assembly) newTool(name string, entry config.Tool) (tool tools.Tool, key string, err error) {
	spec := events.ToolSpec{
		Name: name, Description: entry.Description, Parameters: entry.Parameters, Bind: entry.Bind,
		Idempotent: entry.Idempotent, Timeout: cmp.Or(entry.Timeout, defaultToolTimeout),
	}
	if spec.Parameters == nil {
		spec.Parameters = json.RawMessage(noParameters)
	}
	switch {
	case (entry.Subject == "") == (entry.HTTP == nil):
		return nil, "", errors.New("a tool needs either a subject or http")
	case entry.HTTP != nil:
		key = ".http"
		tool, err = httptool.New(spec, *entry.HTTP)
	default:
		key = ".subject"
		tool, err = service.New(spec, a.bus.JetStream().Conn(), entry.Subject)
	}
	if err == nil {
		key = ""
	}
	return tool, key, err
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
