package config

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/internal/notify"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools/httptool"
	"github.com/keel-agents/keel/tools/mcp"
)

// DefaultPath is the config that the runtime reads if it is there.
const DefaultPath = "keel.yaml"

// version is the newest version of keel.yaml that this build reads.
const version = 1

// File is keel.yaml. The zero value is no config at all.
type File struct {
	Version int `yaml:"version"`
	// Retention is how long ended runs are kept. Without it, they all are.
	Retention time.Duration `yaml:"retention"`
	// SealAfter is the age at which runs and sessions move to the archive. It is an hour by default.
	SealAfter time.Duration              `yaml:"seal_after"`
	Providers map[string]Provider        `yaml:"providers"`
	Models    map[string]providers.Model `yaml:"models"`
	Agents    map[string]agents.Agent    `yaml:"agents"`
	Tools     map[string]Tool            `yaml:"tools"`
	MCP       map[string]MCPServer       `yaml:"mcp"`
	Skills    Skills                     `yaml:"skills"`
	Webhooks  map[string]Webhook         `yaml:"webhooks"`
	Notify    map[string]notify.Config   `yaml:"notify"`
	Auth      Auth                       `yaml:"auth"`
	// Quotas limit what each user, tenant or agent may use in a day or a month. All that apply to a run hold.
	Quotas []quota.Quota `yaml:"quotas"`

	// path and lines, which has the line of each dotted key, are for errors.
	path  string
	lines map[string]int
}

// At gives an error the file and line of a key, such as "agents.support.model",
// or of the nearest key above it that the file has. It returns nil for a nil error.
func (f *File) At(key string, err error) error {
	for path := key; err != nil; path = path[:max(strings.LastIndex(path, "."), 0)] {
		if line, ok := f.lines[path]; ok {
			return fmt.Errorf("%s:%d: %s: %w", f.path, line, key, err)
		}
		if path == "" {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}

// Provider is an entry under providers.
type Provider struct {
	Type string `yaml:"type"`
	// BaseURL is as the vendor's SDK takes it. By default it is the vendor's own.
	BaseURL string `yaml:"base_url"`
	APIKey  string `yaml:"api_key"`
	// APIKeyFile holds the key, in place of api_key. It is read for each request, so the key can rotate.
	APIKeyFile string `yaml:"api_key_file"`
	// Headers go with every request. Write a secret as ${NAME}.
	Headers map[string]string `yaml:"headers"`
	// MergeSystem joins the parts of the system prompt for anthropic and gemini, and neighbouring prompts over Chat Completions. No server needs it.
	MergeSystem bool          `yaml:"merge_system"`
	Timeout     time.Duration `yaml:"timeout"`
	// StallTimeout bounds silence in a stream. It is 5 minutes by default.
	StallTimeout time.Duration `yaml:"stall_timeout"`
	// RetryFor is how long one step keeps trying. It is 5 minutes by default.
	RetryFor *time.Duration `yaml:"retry_for"`
	// RequestsPerMinute holds over all processes.
	RequestsPerMinute int `yaml:"requests_per_minute"`
}

// Skills is the entry skills.
type Skills struct {
	Paths        []string `yaml:"paths"`
	MaxLoadBytes int      `yaml:"max_load_bytes"`
}

// Webhook is an entry under webhooks.
type Webhook struct {
	Subject string `yaml:"subject"`
	Scheme  string `yaml:"scheme"`
	Secret  string `yaml:"secret"`
	// Header has the signature under the scheme hmac. Under bearer it has the secret, in place of Authorization.
	Header string `yaml:"header"`
	// Once, under the scheme hmac, takes each body only once in a year. That stops a replay, and suits a sender whose bodies have their own id or time.
	Once bool `yaml:"once"`
}

// Tool is an entry under tools. It has a subject or an HTTP endpoint.
type Tool struct {
	Subject     string           `yaml:"subject"`
	HTTP        *httptool.Config `yaml:"http"`
	Description string           `yaml:"description"`
	Parameters  json.RawMessage  `yaml:"parameters"`
	// Bind gives arguments that the model neither sees nor sets, as CEL over state and session.
	Bind map[string]string `yaml:"bind"`
	// Idempotent lets a call that was cut short be made again.
	Idempotent bool          `yaml:"idempotent"`
	Timeout    time.Duration `yaml:"timeout"`
	// Async has the service or endpoint only acknowledge a call, and post its result later.
	Async bool `yaml:"async"`
	// Client, in place of Subject or HTTP, has whoever sent the prompt run the tool.
	Client bool `yaml:"client"`
}

// MCPServer is an entry under mcp, in the words of any client's mcpServers.
// As JSON it is the body of a request to add a server.
type MCPServer struct {
	// Type is stdio, http or sse. Without it, a command means stdio, and a URL is
	// tried as streamable HTTP and then as SSE.
	Type string `json:"type,omitempty" yaml:"type"`

	Command string   `json:"command,omitempty" yaml:"command"`
	Args    []string `json:"args,omitempty" yaml:"args"`
	// Env is added to a clean environment.
	Env map[string]string `json:"env,omitempty" yaml:"env"`
	// Cwd is where the command starts. It is relative to the config's folder.
	Cwd string `json:"cwd,omitempty" yaml:"cwd"`

	URL     string            `json:"url,omitempty" yaml:"url"`
	Headers map[string]string `json:"headers,omitempty" yaml:"headers"`
	// OAuth is the client with which to get a remote server's tokens. A browser login often needs none.
	OAuth MCPOAuth `json:"oauth,omitzero" yaml:"oauth"`

	// Timeout bounds each call. It is a minute by default.
	Timeout mcpTimeout `json:"timeout,omitempty" yaml:"timeout"`
	// Disabled keeps the server listed, and does not start it.
	Disabled bool `json:"disabled,omitempty" yaml:"disabled"`
	// IncludeTools, if it is set, names the only tools to take from the server.
	IncludeTools []string `json:"includeTools,omitempty" yaml:"includeTools"`
	// ExcludeTools names tools to leave out.
	ExcludeTools []string `json:"excludeTools,omitempty" yaml:"excludeTools"`

	// Other clients' words for Type, URL, Disabled and ExcludeTools.
	Transport     string   `json:"transport,omitempty" yaml:"transport"`
	TransportType string   `json:"transportType,omitempty" yaml:"transportType"`
	HTTPURL       string   `json:"httpUrl,omitempty" yaml:"httpUrl"`
	ServerURL     string   `json:"serverUrl,omitempty" yaml:"serverUrl"`
	Enabled       *bool    `json:"enabled,omitempty" yaml:"enabled"`
	DisabledTools []string `json:"disabledTools,omitempty" yaml:"disabledTools"`

	// These are accepted and have no effect: approval is each agent's setting.
	Description string   `json:"description,omitempty" yaml:"description"`
	AutoApprove []string `json:"autoApprove,omitempty" yaml:"autoApprove"`
	AlwaysAllow []string `json:"alwaysAllow,omitempty" yaml:"alwaysAllow"`
	Trust       bool     `json:"trust,omitempty" yaml:"trust"`
}

// MCPOAuth is the oauth of an entry under mcp.
type MCPOAuth struct {
	// ClientID is that of a client that was registered beforehand.
	ClientID     string `json:"client_id,omitempty" yaml:"client_id"`
	ClientSecret string `json:"client_secret,omitempty" yaml:"client_secret"`
	// Grant is client_credentials, the default with a secret, or authorization_code for kctl mcp login.
	Grant string `json:"grant,omitempty" yaml:"grant"`
	// Scopes replace those that the server asks for.
	Scopes []string `json:"scopes,omitempty" yaml:"scopes"`
	// Issuer is the only authorization server that gets the client's credentials. It may have a private address.
	Issuer string `json:"issuer,omitempty" yaml:"issuer"`
	// TokenURL is where client credentials are exchanged. By default it is discovered.
	TokenURL string `json:"token_url,omitempty" yaml:"token_url"`

	// Other clients' words for ClientID and ClientSecret.
	OtherID     string `json:"clientId,omitempty" yaml:"clientId"`
	OtherSecret string `json:"clientSecret,omitempty" yaml:"clientSecret"`
}

// Config returns the entry with other clients' names for its keys mapped to Keel's.
func (s MCPServer) Config() mcp.Config {
	c := mcp.Config{
		Type:    cmp.Or(s.Type, s.Transport, s.TransportType),
		Command: s.Command, Args: s.Args, Env: s.Env, Cwd: s.Cwd,
		URL: cmp.Or(s.HTTPURL, s.URL, s.ServerURL), Headers: s.Headers,
		Timeout: time.Duration(s.Timeout), Disabled: s.Disabled || s.Enabled != nil && !*s.Enabled,
		IncludeTools: s.IncludeTools, ExcludeTools: slices.Concat(s.ExcludeTools, s.DisabledTools),
	}
	o := s.OAuth
	c.OAuth = mcp.OAuth{
		ClientID: cmp.Or(o.ClientID, o.OtherID), ClientSecret: cmp.Or(o.ClientSecret, o.OtherSecret),
		Grant: o.Grant, Scopes: o.Scopes, Issuer: o.Issuer, TokenURL: o.TokenURL,
	}
	if s.HTTPURL != "" {
		c.Type = cmp.Or(c.Type, "http")
	}
	return c
}

// mcpTimeout is a duration such as "30s", or a bare number. Other clients disagree on
// the unit, so a number is seconds below 1000, and milliseconds from there.
type mcpTimeout time.Duration

func (t *mcpTimeout) set(written string) error {
	unit := ""
	written = cmp.Or(strings.TrimSpace(written), "0")
	if number, err := strconv.ParseFloat(written, 64); err == nil {
		unit = "ms"
		if number < 1000 {
			unit = "s"
		}
	}
	d, err := text.ParseDuration(written + unit)
	if err != nil {
		return fmt.Errorf("the timeout %q is not a duration, such as 30s", text.Line(written, 40))
	}
	*t = mcpTimeout(d)
	return nil
}

// UnmarshalJSON takes a number as well as a string.
func (t *mcpTimeout) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	return t.set(strings.Trim(string(data), `"`))
}

//go:generate go test -run TestTheSchemaFollowsTheTypes -update

// Schema is the JSON Schema of keel.yaml, made from [File] and its doc comments.
//
//go:embed keel.schema.json
var Schema string
