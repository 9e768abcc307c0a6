package tools

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
)

// Registry holds the tools that a process can run. The zero value is empty, and
// it is safe for concurrent use.
type Registry struct {
	mu    sync.RWMutex
	tools map[string]Tool
	// changed is closed by the next change.
	changed chan struct{}
}

// Add registers a tool, and replaces any other of its name. It fails if the name is not one that every
// provider accepts, if the parameters are not a JSON Schema of an object, or if a bound expression does not
// compile.
func (r *Registry) Add(tool Tool) error {
	spec := tool.Spec()
	if err := naming.CheckTool(spec.Name); err != nil {
		return err
	}
	if spec.Client && (spec.Async || len(spec.Bind) > 0) {
		return fmt.Errorf("the tool %s is run by its caller, so it cannot be async, or bind arguments that the caller must not see", spec.Name)
	}
	if err := expr.CheckParameters(spec.Parameters); err != nil {
		return fmt.Errorf("the parameters of the tool %s: %w", spec.Name, err)
	}
	for argument, source := range spec.Bind {
		if _, err := expr.Compile(source, "state", "session", "caller"); err != nil {
			return fmt.Errorf("bind %s of the tool %s: %w", argument, spec.Name, err)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.notify()
	if r.tools == nil {
		r.tools = map[string]Tool{}
	}
	r.tools[spec.Name] = tool
	return nil
}

// Remove takes a tool away. It does nothing if there is none of that name.
func (r *Registry) Remove(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.notify()
	delete(r.tools, name)
}

// Changed returns a channel that is closed when a tool is next added or removed.
func (r *Registry) Changed() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.changed == nil {
		r.changed = make(chan struct{})
	}
	return r.changed
}

func (r *Registry) notify() {
	if r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
}

// Get returns the tool with a name, and whether there is one.
func (r *Registry) Get(name string) (Tool, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	tool, ok := r.tools[name]
	return tool, ok
}

// All returns the tools, sorted by name.
func (r *Registry) All() []Tool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	all := make([]Tool, 0, len(r.tools))
	for _, name := range slices.Sorted(maps.Keys(r.tools)) {
		all = append(all, r.tools[name])
	}
	return all
}

// Specs describes the tools, sorted by name, and marks those that are [Guarded].
func (r *Registry) Specs() []events.ToolSpec {
	var specs []events.ToolSpec
	for _, tool := range r.All() {
		spec := tool.Spec()
		_, spec.Guarded = tool.(Guarded)
		specs = append(specs, spec)
	}
	return specs
}
