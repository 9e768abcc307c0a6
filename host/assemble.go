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

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/httptool"
	"github.com/keel-agents/keel/tools/service"
	"github.com/keel-agents/keel/tools/shell"
)

// What an entry under tools has unless it says otherwise.
const (
	defaultToolTimeout = 30 * time.Second
	noParameters       = `{"type":"object","properties":{}}`
)

// assembly makes a catalog of what is built in, then the config, then the
// options, each replacing any of the same name before it.
type assembly struct {
	opts Options
	file *config.File
	env  config.Env
	bus  *bus.Bus
}

func (h *Host) assemble(ctx context.Context, a assembly) error {
	models, err := a.models()
	if err != nil {
		return err
	}
	// The config is guarded even if it is not there yet, or an agent could write the next start's.
	private := []string{absolute(cmp.Or(a.opts.Config, config.DefaultPath)), absolute(a.opts.Data), absolute(config.EnvFile(a.opts.Config))}
	commands := shell.Options{Bus: a.bus, Replicas: a.opts.Replicas, Env: a.env, Private: private, Logger: h.log}
	if !a.file.HoldsSecret {
		commands.ReadOnly, commands.Private = private[:1], private[1:] // Hidden, it would look emptied to git.
	}
	if h.shell, err = shell.New(ctx, commands); err != nil {
		return err
	}
	toolbox, err := a.tools(slices.Concat(files.Tools(private...), h.shell.Tools(), []tools.Tool{files.GenerateImage(models.GenerateImage, private...)}))
	if err != nil {
		return err
	}
	h.catalog = agents.NewCatalog(models, toolbox)
	if err := a.addAgents(h.catalog); err != nil {
		return err
	}
	if a.opts.has(RoleTools) {
		h.servers = newServers(a, h.catalog, toolbox)
		if err := h.servers.start(ctx, a); err != nil {
			return err
		}
	}
	specs := h.Agents()
	a.warnOfMissingNames(specs)
	a.warnOfNoSandbox(specs)
	return nil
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
