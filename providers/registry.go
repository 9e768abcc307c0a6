package providers

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers/internal/catalog"
)

// Service is a provider under the name that models use for it, with its limits.
type Service struct {
	Name     string
	Provider Provider
	// Timeout bounds one attempt. It is 10 minutes by default.
	Timeout time.Duration
	// StallTimeout bounds silence in a stream. It is 5 minutes by default, since
	// a model may think that long without a word.
	StallTimeout time.Duration
	// RetryFor is how long one step keeps trying while the service is
	// unavailable. It is 5 minutes by default; a negative value means one try.
	RetryFor time.Duration
	// RequestsPerMinute is a limit that all processes share. 0 is no limit.
	RequestsPerMinute int
}

// Model gives a model of a [Service] a name and settings. ContextWindow, Vision and
// Price default to the figures of [Known], or the last ones of a model that has lately
// retired, and the window then to 128,000 tokens.
// The tags are its keys in keel.yaml.
type Model struct {
	Name     string `yaml:"-"`
	Provider string `yaml:"provider"`
	// ID is the service's own id for the model. It is Name by default.
	ID              string `yaml:"id"`
	ContextWindow   int    `yaml:"context_window"`
	MaxOutputTokens int    `yaml:"max_output_tokens"`
	Vision          *bool  `yaml:"vision"`
	// PDF says whether the model takes PDFs. By default the provider goes by its service.
	PDF         *bool           `yaml:"pdf"`
	Price       *events.Price   `yaml:"price"`
	Temperature *float64        `yaml:"temperature"`
	Options     json.RawMessage `yaml:"options"`
}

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

// AddService registers a service, replacing any of the same name. It fails if the
// service has no Provider, or a name that is empty or has a slash.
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

// AddModel registers a model, replacing any of the same name. It fails if its
// service is not registered, or cannot take its settings.
func (r *Registry) AddModel(m Model) error {
	if m.Name == "" || m.Provider == "" {
		return errors.New("a model needs a name and a provider")
	}
	m.ID = cmp.Or(m.ID, m.Name)
	spec, err := r.spec(m)
	if err != nil {
		return err
	}
	if err := r.Check(spec); err != nil {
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
// any id. It fails for any other name, and if the service is not registered.
func (r *Registry) Resolve(name string) (events.ModelSpec, error) {
	provider, id, _ := strings.Cut(name, "/")
	model := Model{Provider: provider, ID: id}
	var names []string
	for _, m := range r.Models() {
		if m.Name == name {
			return r.spec(m)
		}
		// A registered model's figures apply under any name, but its settings only under its own.
		if m.Provider == provider && m.ID == id {
			model.ContextWindow, model.Vision, model.PDF, model.Price = m.ContextWindow, m.Vision, m.PDF, m.Price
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
	known, isKnown := catalog.LookupAny(m.ID)
	switch {
	case isKnown:
		m.Vision, m.Price = cmp.Or(m.Vision, &known.Vision), cmp.Or(m.Price, &known.Price)
	case catalog.FamilySees(m.ID):
		m.Vision = cmp.Or(m.Vision, new(true))
	}
	return events.ModelSpec{
		Provider:          m.Provider,
		ID:                m.ID,
		ContextWindow:     cmp.Or(m.ContextWindow, known.Window, defaultContextWindow),
		MaxOutputTokens:   m.MaxOutputTokens,
		Vision:            m.Vision,
		TryImages:         m.Vision == nil,
		PDF:               m.PDF,
		Price:             m.Price,
		Temperature:       m.Temperature,
		Options:           m.Options,
		RetryFor:          cmp.Or(service.RetryFor, defaultRetryFor),
		RequestsPerMinute: service.RequestsPerMinute,
	}, nil
}

func (r *Registry) service(name string) (Service, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if service, ok := r.services[name]; ok {
		return service, nil
	}
	if why := r.absent[name]; why != nil {
		return Service{}, why
	}
	return Service{}, fmt.Errorf("the provider %q is not under providers; %s", name, text.Hint(name, slices.Sorted(maps.Keys(r.services))))
}

// Check returns an error if a model's provider is not registered, or cannot take
// its settings.
func (r *Registry) Check(model events.ModelSpec) error { return r.check(model, Request{}) }

// CheckTools is like [Registry.Check], for a model that is to be given tools.
func (r *Registry) CheckTools(model events.ModelSpec) error {
	return r.check(model, Request{Tools: []events.ToolSpec{{Name: "tool"}}})
}

func (r *Registry) check(model events.ModelSpec, req Request) error {
	service, err := r.service(model.Provider)
	if err != nil {
		return err
	}
	if checker, ok := service.Provider.(Checker); ok {
		return checker.Check(withModel(req, model))
	}
	if len(model.Options) > 0 {
		return fmt.Errorf("the provider %s takes no options", model.Provider)
	}
	return nil
}

// Generate makes one attempt at req with a model and its settings, through the
// middleware and within the service's timeouts. It sets the usage's Dollars if the
// model has a price. An answer that is too large to store is a [Rejected] error.
func (r *Registry) Generate(ctx context.Context, model events.ModelSpec, req Request) (events.LLMResponse, error) {
	service, err := r.service(model.Provider)
	if err != nil {
		return events.LLMResponse{}, err
	}
	timeout := Timeout(cmp.Or(service.Timeout, defaultTimeout), cmp.Or(service.StallTimeout, defaultStallTimeout))
	response, err := Chain(timeout(service.Provider), r.middleware...).Generate(ctx, withModel(req, model))
	if err == nil {
		err = checkLimits(response)
	}
	if model.Price != nil {
		response.Usage.Dollars = model.Price.Of(response.Usage)
	}
	return response, withServiceName(service, err)
}

// CheckImages returns an error unless a model's provider is an [ImageGenerator].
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
	return image, withServiceName(service, err)
}

func (r *Registry) imageGenerator(model events.ModelSpec) (Service, ImageGenerator, error) {
	service, err := r.service(model.Provider)
	generator, ok := service.Provider.(ImageGenerator)
	if err == nil && !ok {
		err = fmt.Errorf("the provider %s makes no images; use one of the type openai, openai-chat or gemini", model.Provider)
	}
	return service, generator, err
}

// withServiceName completes an error's advice: a provider knows which key of the
// config to fix, but not its own name there.
func withServiceName(s Service, err error) error {
	failure, ok := err.(*Error) //nolint:errorlint // A wrapped one keeps its wrapper's words.
	if !ok {
		return err
	}
	named := *failure
	named.Message = strings.ReplaceAll(named.Message, "providers.<name>.", "providers."+s.Name+".")
	return &named
}

func withModel(r Request, model events.ModelSpec) Request {
	r.Model, r.Temperature, r.MaxOutputTokens, r.Options = model.ID, model.Temperature, model.MaxOutputTokens, model.Options
	r.PDF = model.PDF
	return r
}

// checkLimits refuses an answer that is too large to be a step, or that no event can hold.
func checkLimits(response events.LLMResponse) error {
	size := response.Message().Size()
	if response.Opaque != nil {
		size += len(response.Opaque.Data)
	}
	calls := len(response.ToolCalls)
	switch {
	case calls > events.MaxCalls:
		return &Error{Fault: Rejected, Message: fmt.Sprintf(
			"the answer has %d tool calls and the limit is %d in a step, so none ran; tell the model to work in batches", calls, events.MaxCalls)}
	case size > events.MaxContent:
		return &Error{Fault: Rejected, Message: fmt.Sprintf(
			"the answer has %d bytes and the limit is %d MiB; set max_output_tokens", size, events.MaxContent>>20)}
	case response.Opaque != nil && response.Opaque.Data != nil && (text.TooDeep(response.Opaque.Data) || !json.Valid(response.Opaque.Data)):
		return &Error{Fault: Rejected, Message: fmt.Sprintf(
			"the answer's Opaque.Data is not JSON of at most %d levels; the provider must encode it, as json.Marshal does", text.MaxDepth)}
	}
	return nil
}
