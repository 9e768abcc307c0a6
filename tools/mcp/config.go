// Package mcp describes the Model Context Protocol servers whose tools a host offers.
//
// A stdio server runs under a supervisor, which is the program's own executable
// started again. It takes over during package initialisation, so main needs no
// call, but the init functions of packages that do not import host may run in it.
package mcp

import "encoding/json"

// Config says how to reach a server: by a command, or at a URL. The tags are its
// keys in keel.yaml, and in the mcpServers of other clients.
type Config struct {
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
	Timeout Timeout `json:"timeout,omitempty" yaml:"timeout"`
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

// Timeout is a duration such as "30s", or a bare number. Other clients disagree on
// the unit, so a number is seconds below 1000, and milliseconds from there.
type Timeout string

// UnmarshalJSON takes a number as well as a string.
func (t *Timeout) UnmarshalJSON(data []byte) error {
	var number json.Number
	if json.Unmarshal(data, &number) == nil {
		*t = Timeout(number)
		return nil
	}
	return json.Unmarshal(data, (*string)(t))
}
