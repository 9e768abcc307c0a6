package config

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools/mcp"
)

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

// Config returns the entry with one word for each thing.
func (s MCPServer) Config() mcp.Config {
	c := mcp.Config{
		Type:    cmp.Or(s.Type, s.Transport, s.TransportType),
		Command: s.Command, Args: s.Args, Env: s.Env, Cwd: s.Cwd,
		URL: cmp.Or(s.HTTPURL, s.URL, s.ServerURL), Headers: s.Headers,
		Timeout: time.Duration(s.Timeout), Disabled: s.Disabled || s.Enabled != nil && !*s.Enabled,
		IncludeTools: s.IncludeTools, ExcludeTools: slices.Concat(s.ExcludeTools, s.DisabledTools),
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
	if number, err := strconv.ParseFloat(written, 64); err == nil && number < 1000 {
		unit = "s"
	} else if err == nil {
		unit = "ms"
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
