package host

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
)

var (
	// ErrNotFound is returned by [Registry.Remove] for a name that the registry does not have.
	ErrNotFound = errors.New("not found")
	// ErrClosed is returned by [Registry.Add] and [Registry.Remove] after [Host.Close].
	ErrClosed = errors.New("the host is closed")
)

// Registry is one kind of a running host's parts, by name. It holds those that are
// built in, the config's, and those from Go, which replace any of the same name.
//
// A change is checked with all the rest, as at the start, and does nothing if it is
// refused. Otherwise it applies from the next prompt until the host closes, through
// reloads of the config. A Registry is safe for concurrent use, in a tool too.
type Registry[T any] struct {
	host *Host
	kind string
	name func(T) string
	// fromGo is the field that holds those from Go.
	fromGo func(*config.Sources) *[]T
	list   func() []T
}

// Providers returns the registry of the services that have models.
func (h *Host) Providers() Registry[providers.Service] {
	return Registry[providers.Service]{
		host: h, kind: "provider", name: func(s providers.Service) string { return s.Name },
		fromGo: func(p *config.Sources) *[]providers.Service { return &p.Providers }, list: h.models.AllServices,
	}
}

// Models returns the registry of the models that have a name of their own.
func (h *Host) Models() Registry[providers.Model] {
	return Registry[providers.Model]{
		host: h, kind: "model", name: func(m providers.Model) string { return m.Name },
		fromGo: func(p *config.Sources) *[]providers.Model { return &p.Models }, list: h.models.Models,
	}
}

// Tools returns the registry of the tools that this host runs, its MCP servers' included.
func (h *Host) Tools() Registry[tools.Tool] {
	return Registry[tools.Tool]{
		host: h, kind: "tool", name: func(t tools.Tool) string { return t.Spec().Name },
		fromGo: func(p *config.Sources) *[]tools.Tool { return &p.Tools }, list: h.tools.All,
	}
}

// Skills returns the registry of skills, by id. One from a file has no Body here;
// the client's Skill reads it.
func (h *Host) Skills() Registry[skills.Skill] {
	return Registry[skills.Skill]{
		host: h, kind: "skill", name: func(s skills.Skill) string { return s.ID },
		fromGo: func(p *config.Sources) *[]skills.Skill { return &p.Skills },
		list:   func() []skills.Skill { return h.skills.Snapshot().Find(skills.Query{}) },
	}
}

// Agents returns the registry of agents as they were written. [Host.Specs] has them resolved.
func (h *Host) Agents() Registry[agents.Agent] {
	return Registry[agents.Agent]{
		host: h, kind: "agent", name: func(a agents.Agent) string { return a.Name },
		fromGo: func(p *config.Sources) *[]agents.Agent { return &p.Agents },
		list:   func() []agents.Agent { return h.currentConfig().DeclaredAgents() },
	}
}

// List returns all that the registry holds, sorted by name. Do not change what they point to.
func (r Registry[T]) List() []T {
	return slices.SortedFunc(slices.Values(r.list()), func(a, b T) int { return cmp.Compare(r.name(a), r.name(b)) })
}

// Get returns the item of that name, and whether there is one.
func (r Registry[T]) Get(name string) (item T, ok bool) {
	all := r.list()
	if i := slices.IndexFunc(all, r.named(name)); i >= 0 {
		return all[i], true
	}
	return item, false
}

// Add registers items, each replacing any of the same name. If one is invalid, or would make
// an agent invalid, it adds none and returns why. It returns [ErrClosed] on a closed host.
// Do not change what the items point to afterwards.
func (r Registry[T]) Add(items ...T) error {
	return r.change("add", func(own []T) ([]T, error) {
		for _, item := range items {
			if any(item) == nil {
				return nil, errors.New("it is nil")
			}
			own = append(slices.DeleteFunc(own, r.named(r.name(item))), item)
		}
		return own, nil
	})
}

// Remove unregisters items that were given in [Options] or to Add. Whatever they replaced comes back.
// It removes none, and returns an error, if a name is unknown ([ErrNotFound]), if it is built in or
// comes from a file or an MCP server, if the rest would be invalid without it, or after Close ([ErrClosed]).
func (r Registry[T]) Remove(names ...string) error {
	all := r.List()
	return r.change("remove", func(own []T) ([]T, error) {
		for _, name := range names {
			if !slices.ContainsFunc(own, r.named(name)) {
				return nil, r.notFromGo(name, all)
			}
		}
		return slices.DeleteFunc(own, func(item T) bool { return slices.Contains(names, r.name(item)) }), nil
	})
}

func (r Registry[T]) notFromGo(name string, all []T) error {
	var names []string
	for _, item := range all {
		names = append(names, r.name(item))
	}
	if slices.Contains(names, name) {
		return fmt.Errorf("%q is built in, or comes from a file or an MCP server; only what Go added can be removed here", name)
	}
	return fmt.Errorf("%q is %w; %s", name, ErrNotFound, text.Hint(name, names[:min(len(names), 50)]))
}

func (r Registry[T]) named(name string) func(T) bool {
	return func(item T) bool { return r.name(item) == name }
}

// change gives edit a copy of those from Go, and applies what it returns.
func (r Registry[T]) change(verb string, edit func([]T) ([]T, error)) error {
	err := r.host.change(func(sources *config.Sources) (err error) {
		own := r.fromGo(sources)
		*own, err = edit(slices.Clone(*own))
		return err
	})
	if err != nil {
		return fmt.Errorf("cannot %s the %s: %w", verb, r.kind, err)
	}
	return nil
}
