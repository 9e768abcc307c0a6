package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/anthropic"
	"github.com/keel-agents/keel/providers/gemini"
	"github.com/keel-agents/keel/providers/openai"
	"github.com/keel-agents/keel/providers/openaichat"
	"github.com/keel-agents/keel/providers/scripted"
)

const offlineProvider = "offline"

// vendor is a provider type that keel.yaml can name.
type vendor struct {
	name  string
	build func(providers.Endpoint) providers.Provider
	// keys are the variables that hold a key to the vendor's own service.
	keys []string
	// model is used when nothing names one.
	model string
}

// vendors is in the order in which their keys pick the default model.
func vendors() []vendor {
	return []vendor{
		{"anthropic", builder(anthropic.New), []string{"ANTHROPIC_API_KEY"}, anthropic.DefaultModel},
		{"openai", builder(openai.New), []string{"OPENAI_API_KEY"}, openai.DefaultModel},
		{"gemini", builder(gemini.New), []string{"GOOGLE_API_KEY", "GEMINI_API_KEY"}, gemini.DefaultModel},
		{"deepseek", builder(openaichat.DeepSeek), []string{"DEEPSEEK_API_KEY"}, openaichat.DeepSeekModel},
		{"qwen", builder(openaichat.Qwen), []string{"DASHSCOPE_API_KEY"}, openaichat.QwenModel},
		{"openai-chat", builder(openaichat.New), []string{"OPENAI_API_KEY"}, openai.DefaultModel},
	}
}

func builder[P providers.Provider](build func(providers.Endpoint) P) func(providers.Endpoint) providers.Provider {
	return func(e providers.Endpoint) providers.Provider { return build(e) }
}

func (v vendor) key(env Env) string {
	for _, name := range v.keys {
		if key := strings.TrimSpace(env[name]); key != "" {
			return key
		}
	}
	return ""
}

// implicitServices need no config: the offline model, and each vendor whose key is set.
func (c Config) implicitServices() []providers.Service {
	services := []providers.Service{{Name: offlineProvider, Provider: scripted.Offline()}}
	for _, v := range vendors() {
		if key := v.key(c.Env); key != "" || c.offline {
			services = append(services, providers.Service{Name: v.name, Provider: v.build(providers.Endpoint{APIKey: key, HTTPClient: c.HTTP})})
		}
	}
	return services
}

// noKey is why a vendor is no provider.
func (v vendor) noKey() error {
	return fmt.Errorf("the provider %q has no key; put %s in the environment or in .env", v.name, strings.Join(v.keys, " or "))
}

func defaultModel(env Env) string {
	for _, v := range vendors() {
		if v.key(env) != "" {
			return v.name + "/" + v.model
		}
	}
	return offlineProvider + "/scripted"
}

// newService builds an entry under providers. Beside an error it returns the key at fault.
func (c Config) newService(name string, entry Provider) (providers.Service, string, error) {
	v, err := vendorOf(cmp.Or(entry.Type, name))
	if err != nil {
		return providers.Service{}, ".type", err
	}
	endpoint := providers.Endpoint{
		BaseURL: strings.TrimSpace(entry.BaseURL), APIKey: strings.TrimSpace(entry.APIKey), MergeSystem: entry.MergeSystem, HTTPClient: c.HTTP,
	}
	if endpoint.BaseURL == "" {
		// A vendor's key goes to that vendor's own server, and never to a base_url.
		endpoint.APIKey = cmp.Or(endpoint.APIKey, v.key(c.Env))
	} else if u, err := url.Parse(endpoint.BaseURL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return providers.Service{}, ".base_url", errors.New("expected a URL, such as http://127.0.0.1:8080/v1")
	}
	service := providers.Service{
		Name: name, Provider: v.build(endpoint),
		Timeout: entry.Timeout, StallTimeout: entry.StallTimeout, RequestsPerMinute: entry.RequestsPerMinute,
	}
	if entry.RetryFor != nil {
		service.RetryFor = cmp.Or(*entry.RetryFor, -1)
	}
	return service, "", nil
}

func vendorOf(kind string) (vendor, error) {
	all := vendors()
	if i := slices.IndexFunc(all, func(v vendor) bool { return strings.EqualFold(v.name, kind) }); i >= 0 {
		return all[i], nil
	}
	var names []string
	for _, v := range all {
		names = append(names, v.name)
	}
	return vendor{}, fmt.Errorf("unknown provider type %q; %s", kind, text.Hint(kind, names))
}
