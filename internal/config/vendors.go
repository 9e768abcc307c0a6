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
	"github.com/keel-agents/keel/providers/openaichat"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/providers/settings"
)

const offlineProvider = "offline"

// Constructor makes the provider for an endpoint.
type Constructor func(providers.Endpoint) providers.Provider

// AsConstructor adapts the New of a vendor's package.
func AsConstructor[P providers.Provider](build func(providers.Endpoint) P) Constructor {
	return func(e providers.Endpoint) providers.Provider { return build(e) }
}

// SDKs has the constructors of the providers that link a vendor's SDK, by type. This
// package does not import them, so that kctl stays small.
type SDKs map[string]Constructor

// vendor is a provider type that keel.yaml can name.
type vendor struct {
	name string
	// build makes a provider that only checks settings, if the real one is among the [SDKs].
	build Constructor
	// keys are the variables that hold a key to the vendor's own service.
	keys []string
	// model is used when nothing names one.
	model string
}

// vendors is in the order in which their keys pick the default model.
func vendors() []vendor {
	return []vendor{
		{"anthropic", AsConstructor(anthropic.New), []string{"ANTHROPIC_API_KEY"}, anthropic.DefaultModel},
		{"openai", AsConstructor(settings.OfflineOpenAI), []string{"OPENAI_API_KEY"}, settings.OpenAIModel},
		{"gemini", AsConstructor(settings.OfflineGemini), []string{"GOOGLE_API_KEY", "GEMINI_API_KEY"}, settings.GeminiModel},
		{"deepseek", AsConstructor(openaichat.DeepSeek), []string{"DEEPSEEK_API_KEY"}, openaichat.DeepSeekModel},
		{"qwen", AsConstructor(openaichat.Qwen), []string{"DASHSCOPE_API_KEY"}, openaichat.QwenModel},
		{"openai-chat", AsConstructor(openaichat.New), []string{"OPENAI_API_KEY"}, settings.OpenAIModel},
	}
}

func (c Config) newProvider(v vendor, endpoint providers.Endpoint) providers.Provider {
	if build, ok := c.SDKs[v.name]; ok {
		return build(endpoint)
	}
	return v.build(endpoint)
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
		key := v.key(c.Env)
		if key != "" || c.offline {
			services = append(services, providers.Service{Name: v.name, Provider: c.newProvider(v, providers.Endpoint{APIKey: key, HTTPClient: c.HTTP})})
		}
	}
	return services
}

// noKey is the error for naming a vendor whose key is not set.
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
	endpoint, key, err := c.endpoint(v, entry)
	if err != nil {
		return providers.Service{}, key, err
	}
	service := providers.Service{
		Name: name, Provider: c.newProvider(v, endpoint),
		Timeout: entry.Timeout, StallTimeout: entry.StallTimeout, RequestsPerMinute: entry.RequestsPerMinute,
	}
	// A mistake in the headers is reported here, and not at each agent that uses the provider.
	if checker, ok := service.Provider.(providers.Checker); ok && len(entry.Headers) > 0 {
		if err := checker.Check(providers.Request{Model: v.model}); err != nil {
			return providers.Service{}, "", err
		}
	}
	if entry.RetryFor != nil {
		service.RetryFor = cmp.Or(*entry.RetryFor, -1)
	}
	return service, "", nil
}

// endpoint returns how to reach an entry's service. Beside an error it returns the key at fault.
func (c Config) endpoint(v vendor, entry Provider) (providers.Endpoint, string, error) {
	endpoint := providers.Endpoint{
		BaseURL: strings.TrimSpace(entry.BaseURL), APIKey: strings.TrimSpace(entry.APIKey),
		Headers: entry.Headers, MergeSystem: entry.MergeSystem, HTTPClient: c.HTTP,
	}
	file := c.keyFile(entry)
	switch {
	case endpoint.BaseURL != "" && !isHTTPURL(endpoint.BaseURL):
		return endpoint, ".base_url", errors.New("expected a URL, such as http://127.0.0.1:8080/v1")
	case file != "" && endpoint.APIKey != "":
		return endpoint, ".api_key_file", errors.New("api_key is set too; keep one of them")
	case file != "" && !c.offline: // A config that is only checked needs no key.
		endpoint.APIKeyFunc = func() (string, error) { return readKey(file) }
		_, err := readKey(file)
		return endpoint, ".api_key_file", err
	case endpoint.BaseURL == "":
		// A vendor's key goes to that vendor's own server, and never to a base_url.
		endpoint.APIKey = cmp.Or(endpoint.APIKey, v.key(c.Env))
	}
	return endpoint, "", nil
}

func isHTTPURL(s string) bool {
	u, err := url.Parse(s)
	return err == nil && u.Host != "" && (u.Scheme == "http" || u.Scheme == "https")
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
