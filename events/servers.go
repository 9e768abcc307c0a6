package events

// ServerStatus is how an MCP server stands in one process. It holds no secret.
type ServerStatus struct {
	Name  string      `json:"name"`
	State ServerState `json:"state"`
	// Transport is stdio, http or sse.
	Transport string `json:"transport"`
	// Prefix begins the name of each of its tools, and of no other server's.
	Prefix string `json:"prefix"`
	// Tools is the sorted names of its tools, as of when it was last up.
	Tools []string `json:"tools"`
	// Error is why it was last down.
	Error string `json:"error,omitempty"`
	// Restarts counts the times that it was lost after being up.
	Restarts int `json:"restarts"`
}

// Up reports whether the server's tools can be called.
func (s ServerStatus) Up() bool { return s.State == ServerUp }

// ServerState is where an MCP server is in its life.
type ServerState string

// The states of an MCP server.
const (
	// ServerStarting lasts until the first attempt to connect has succeeded or failed.
	ServerStarting ServerState = "starting"
	ServerUp       ServerState = "up"
	// ServerDown is tried again, at ever longer intervals.
	ServerDown     ServerState = "down"
	ServerDisabled ServerState = "disabled"
)
