package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/walls"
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

// Catalog checks the providers, models, tools and agents whole, and returns them.
func (a Assembly) Catalog(builtIn []tools.Tool) (*agents.Catalog, error) {
	models, modelErr := a.models()
	toolbox, toolErr := a.tools(builtIn)
	if err := errors.Join(modelErr, toolErr); err != nil {
		return nil, err
	}
	catalog := agents.NewCatalog(models, toolbox)
	return catalog, a.addAgents(catalog)
}

// BuiltIn returns the tools that every process has.
func BuiltIn(commands *shell.Shell, models *providers.Registry, rule func() walls.Rule) []tools.Tool {
	return slices.Concat(files.Tools(rule), commands.Tools(), []tools.Tool{files.GenerateImage(models.GenerateImage, rule)})
}

func (a Assembly) models() (*providers.Registry, error) {
	registry := providers.NewRegistry()
	var errs []error
	for _, v := range vendors() {
		registry.ExplainAbsent(v.name, v.noKey())
	}
	for _, s := range a.implicitServices() {
		errs = append(errs, registry.AddService(s))
	}
	for name, entry := range sorted(a.File.Providers) {
		s, key, err := a.newService(name, entry)
		if err == nil {
			err = registry.AddService(s)
		}
		errs = append(errs, a.File.At("providers."+name+key, err))
	}
	for _, s := range a.Providers {
		errs = append(errs, registry.AddService(s))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	for name, model := range sorted(a.File.Models) {
		model.Name = name
		errs = append(errs, a.File.At("models."+name, registry.AddModel(model)))
	}
	for _, model := range a.Models {
		errs = append(errs, (&File{}).At("models."+model.Name, registry.AddModel(model)))
	}
	return registry, errors.Join(errs...)
}

func (a Assembly) tools(builtIn []tools.Tool) (*tools.Registry, error) {
	registry := &tools.Registry{}
	var errs []error
	for _, tool := range builtIn {
		errs = append(errs, registry.Add(tool))
	}
	for name, entry := range sorted(a.File.Tools) {
		tool, key, err := a.newTool(name, entry)
		if err == nil {
			err = registry.Add(tool)
		}
		errs = append(errs, a.File.At("tools."+name+key, err))
	}
	for _, tool := range a.Tools {
		errs = append(errs, registry.Add(tool))
	}
	return registry, errors.Join(errs...)
}

// newTool builds an entry under tools. Beside an error it returns the key at fault.
func (a Assembly) newTool(name string, entry Tool) (tool tools.Tool, key string, err error) {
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
		tool, err = service.New(spec, a.Conn, entry.Subject)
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
