package mcp

import "time"

// Config says how to reach a server: by a Command, or at a URL.
type Config struct {
	// Type is stdio, http or sse. Without it, a Command means stdio, and a URL is
	// tried as streamable HTTP and then as SSE.
	Type string

	// Command and Args start a stdio server, with no sandbox.
	Command string
	Args    []string
	// Env is added to a clean environment.
	Env map[string]string
	// Cwd is where the command starts. It is relative to the config's folder.
	Cwd string

	// URL is a remote server's address, and Headers go with each request to it.
	URL     string
	Headers map[string]string

	// Timeout bounds each call. It is a minute by default.
	Timeout time.Duration
	// Disabled keeps the server listed, and does not start it.
	Disabled bool
	// IncludeTools, unless it is nil, names the only tools to take from the server.
	IncludeTools []string
	// ExcludeTools names tools to leave out.
	ExcludeTools []string
}
