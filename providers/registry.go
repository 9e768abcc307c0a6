// Package modelset is the registry of the providers and models that a process can call.
package providers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	defaultTimeout       = 10 * time.Minute
	defaultStallTimeout  = 5 * time.Minute
	defaultRetryFor      = 5 * time.Minute
	defaultContextWindow = 128_000
)

// Registry holds the services and models that a process can call. It is safe
// for concurrent use.
type Registry struct {
	middleware []Middleware

	mu       sync.RWMutex
	services map[string]Service
	models   map[string]Model
	absent   map[string]error
}

// NewRegistry returns an empty registry. The middleware wraps each attempt of
// every call, the first outermost.
func NewRegistry(middleware ...Middleware) *Registry {
	return &Registry{middleware: middleware, services: map[string]Service{}, models: map[string]Model{}, absent: map[string]error{}}
}

// AddService registers a service, in place of any other of its name.
func (r *Registry) AddService(s Service) error {
	if s.Name == "" || strings.Contains(s.Name, "/") || s.Provider == nil {
		return fmt.Errorf("the provider %q needs an implementation, and a name without a slash", s.Name)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.services[s.Name] = s
	return nil
}

// ExplainAbsent sets the error for a service's name while none is registered under it.
func (r *Registry) ExplainAbsent(name string, why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.absent[name] = why
}

// AddModel checks a model and registers it, in place of any other of its name.
func (r *Registry) AddModel(m Model) error {
	if m.Name == "" || m.Provider == "" {
		return errors.New("a model needs a name and a provider")
	}
	m.ID = cmp.Or(m.ID, m.Name)
	spec, err := r.spec(m)
	if err == nil {
		err = r.Check(spec)
	}
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.models[m.Name] = m
	return nil
}

// Replace makes the registry hold the services and models of another.
func (r *Registry) Replace(other *Registry) {
	other.mu.RLock()
	services, models, absent := maps.Clone(other.services), maps.Clone(other.models), maps.Clone(other.absent)
	other.mu.RUnlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.services, r.models, r.absent = services, models, absent
}

// Services returns the names of the registered services, sorted.
func (r *Registry) Services() []string {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Sorted(maps.Keys(r.services))
}

// AllServices returns the registered services, in no order.
func (r *Registry) AllServices() []Service {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Collect(maps.Values(r.services))
}

// Models returns the registered models, sorted by name.
func (r *Registry) Models() []Model {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.SortedFunc(maps.Values(r.models), func(a, b Model) int { return cmp.Compare(a.Name, b.Name) })
}

// Resolve returns the model with a name: a registered one, or "provider/id" for
// any id.
func (r *Registry) Resolve(name string) (events.ModelSpec, error) {
	provider, id, _ := strings.Cut(name, "/")
	model := Model{Provider: provider, ID: id}
	var names []string
	for _, m := range r.Models() {
		if m.Name == name {
			return r.spec(m)
		}
		// An entry's facts are the model's by any name. Its settings are the entry's alone.
		if m.Provider == provider && m.ID == id {
			model.ContextWindow, model.Vision, model.Price = m.ContextWindow, m.Vision, m.Price
		}
		names = append(names, m.Name)
	}
	if id != "" {
		return r.spec(model)
	}
	if nearest := text.Nearest(name, names); nearest != "" {
		return events.ModelSpec{}, fmt.Errorf("unknown model %q; did you mean %q?", name, nearest)
	}
	return events.ModelSpec{}, fmt.Errorf("unknown model %q; write provider/id, or add it under models", name)
}

func (r *Registry) spec(m Model) (events.ModelSpec, error) {
	service, err := r.service(m.Provider)
	if err != nil {
		return events.ModelSpec{}, err
	}
	known, _ := Known(m.ID)
	return events.ModelSpec{
		Provider:          m.Provider,
		ID:                m.ID,
		ContextWindow:     cmp.Or(m.ContextWindow, known.ContextWindow, defaultContextWindow),
		MaxOutputTokens:   m.MaxOutputTokens,
		Vision:            cmp.Or(m.Vision, known.Vision),
		Price:             cmp.Or(m.Price, known.Price),
		Temperature:       m.Temperature,
		Options:           m.Options,
		RetryFor:          cmp.Or(service.RetryFor, defaultRetryFor),
		RequestsPerMinute: service.RequestsPerMinute,
	}, nil
}

func (r *Registry) service(name string) (Service, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	service, ok := r.services[name]
	if why := r.absent[name]; !ok && why != nil {
		return Service{}, why
	}
	if !ok {
		return Service{}, fmt.Errorf("the provider %q is not under providers; %s", name, text.Hint(name, slices.Sorted(maps.Keys(r.services))))
	}
	return service, nil
}

// Check says why a model's provider cannot take its settings.
func (r *Registry) Check(model events.ModelSpec) error {
	service, err := r.service(model.Provider)
	if err != nil {
		return err
	}
	if checker, ok := service.Provider.(Checker); ok {
		return checker.Check(addressed(Request{}, model))
	}
	if len(model.Options) > 0 {
		return fmt.Errorf("the provider %s takes no options", model.Provider)
	}
	return nil
}

// Generate makes one attempt at req with a model and its settings, through the
// middleware and within the service's timeouts. It prices the usage if it can.
func (r *Registry) Generate(ctx context.Context, model events.ModelSpec, req Request) (events.LLMResponse, error) {
	service, err := r.service(model.Provider)
	if err != nil {
		return events.LLMResponse{}, err
	}
	timeout := Timeout(cmp.Or(service.Timeout, defaultTimeout), cmp.Or(service.StallTimeout, defaultStallTimeout))
	response, err := Chain(timeout(service.Provider), r.middleware...).Generate(ctx, addressed(req, model))
	if err == nil {
		err = checkLimits(response)
	}
	if model.Price != nil {
		response.Usage.Dollars = model.Price.Of(response.Usage)
	}
	return response, named(service, err)
}

// CheckImages says why a model's provider makes no images.
func (r *Registry) CheckImages(model events.ModelSpec) error {
	_, _, err := r.imageGenerator(model)
	return err
}

// GenerateImage makes one attempt at an image, within the service's timeout.
func (r *Registry) GenerateImage(ctx context.Context, model events.ModelSpec, prompt string) (events.Attachment, error) {
	service, generator, err := r.imageGenerator(model)
	if err != nil {
		return events.Attachment{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(service.Timeout, defaultTimeout))
	defer cancel()
	image, err := generator.GenerateImage(ctx, model.ID, prompt)
	return image, named(service, err)
}

func (r *Registry) imageGenerator(model events.ModelSpec) (Service, ImageGenerator, error) {
	service, err := r.service(model.Provider)
	generator, ok := service.Provider.(ImageGenerator)
	if err == nil && !ok {
		err = fmt.Errorf("the provider %s makes no images; use one of the type openai, openai-chat or gemini", model.Provider)
	}
	return service, generator, err
}

// named completes an error's advice: a provider knows which key of the config to
// mend, but not its own name there.
func named(s Service, err error) error {
	failure, ok := err.(*Error) //nolint:errorlint // A wrapped one keeps its wrapper's words.
	if !ok {
		return err
	}
	mended := *failure
	mended.Message = strings.ReplaceAll(mended.Message, "providers.<name>.", "providers."+s.Name+".")
	return &mended
}

func addressed(r Request, model events.ModelSpec) Request {
	r.Model, r.Temperature, r.MaxOutputTokens, r.Options = model.ID, model.Temperature, model.MaxOutputTokens, model.Options
	return r
}
