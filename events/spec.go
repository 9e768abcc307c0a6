package events

import (
	"encoding/json"
	"time"
)

// AgentSpec is an agent with every name resolved and every default filled in.
// A run pins one by its hash, and all workers obey that one, whatever their own
// config says. It holds no secret.
type AgentSpec struct {
	Name string `json:"name"`
	// System is the parts of the system prompt, in order.
	System []string `json:"system,omitempty"`
	// Models is the agent's model, then its fallbacks.
	Models        []ModelSpec     `json:"models"`
	Stream        bool            `json:"stream"`
	OutputSchema  json.RawMessage `json:"output_schema,omitempty"`
	MaxSteps      int             `json:"max_steps"`
	MaxToolOutput int             `json:"max_tool_output"`
	Workspace     string          `json:"workspace"`
	Host          string          `json:"host"`
	Exec          ExecSpec        `json:"exec"`
	Download      DownloadSpec    `json:"download"`
	// ImageModel is what generate_image calls.
	ImageModel *ModelSpec `json:"image_model,omitempty"`
	// Tools is what the agent may use, sorted by name.
	Tools []ToolSpec `json:"tools,omitempty"`
	// Denied names the tools that exist, and that the agent may not use.
	Denied []string `json:"denied,omitempty"`
}

// ModelSpec is a model and the settings to call it with.
type ModelSpec struct {
	Provider      string `json:"provider"`
	ID            string `json:"id"`
	ContextWindow int    `json:"context_window"`
	// MaxOutputTokens is 0 where the provider's default applies.
	MaxOutputTokens int `json:"max_output_tokens,omitempty"`
	// Vision is nil where it is not known whether the model takes images.
	Vision      *bool           `json:"vision,omitempty"`
	Price       *Price          `json:"price,omitempty"`
	Temperature *float64        `json:"temperature,omitempty"`
	Options     json.RawMessage `json:"options,omitempty"`
	// RetryFor is how long one step keeps trying a model that is unavailable.
	RetryFor time.Duration `json:"retry_for"`
	// RequestsPerMinute is the provider's limit over all processes, or 0.
	RequestsPerMinute int `json:"requests_per_minute,omitempty"`
}

// Name returns "provider/id".
func (m ModelSpec) Name() string { return m.Provider + "/" + m.ID }

// Price is in dollars per million tokens.
type Price struct {
	Input  float64 `json:"input" yaml:"input"`
	Output float64 `json:"output" yaml:"output"`
	// Cached and CacheWrite are the same as Input if they are 0.
	Cached     float64 `json:"cached,omitempty" yaml:"cached"`
	CacheWrite float64 `json:"cache_write,omitempty" yaml:"cache_write"`
}

// Of returns the cost of u in dollars.
func (p Price) Of(u Usage) float64 {
	micros := float64(u.Input)*p.Input + float64(u.Output)*p.Output
	if p.Cached > 0 {
		micros += float64(u.Cached) * (p.Cached - p.Input)
	}
	if p.CacheWrite > 0 {
		micros += float64(u.CacheWrite) * (p.CacheWrite - p.Input)
	}
	return micros / 1e6
}

// ToolSpec describes a tool to the model and to the loop.
type ToolSpec struct {
	Name        string `json:"name"`
	Description string `json:"description,omitempty"`
	// Parameters is the JSON Schema of the arguments. Its root is an object.
	Parameters json.RawMessage `json:"parameters"`
	// Idempotent says that a call that was cut short may be made again.
	Idempotent bool          `json:"idempotent,omitempty"`
	Timeout    time.Duration `json:"timeout,omitempty"`
	// OnHost says that the tool needs the disk of the agent's host.
	OnHost bool `json:"on_host,omitempty"`
	// Sensitive says that a call waits for approval unless the agent says otherwise.
	Sensitive bool `json:"sensitive,omitempty"`
	// Needs is what an agent must have for the tool to exist.
	Needs Need `json:"needs,omitempty"`
	// Server names the MCP server that the tool is from.
	Server string `json:"server,omitempty"`
}

// Need is something that a tool cannot work without.
type Need string

// The needs of tools.
const (
	NeedsVision     Need = "vision"
	NeedsImageModel Need = "image_model"
)

// ExecSpec is how an agent's commands run. The yaml tags are its keys in keel.yaml.
type ExecSpec struct {
	// Timeout bounds a command of exec. It is 2 minutes by default.
	Timeout time.Duration `json:"timeout,omitempty" yaml:"timeout"`
	// Network lets sandboxed commands use TCP.
	Network bool `json:"network,omitempty" yaml:"network"`
	// Env names the variables that commands get from the runtime's environment.
	Env []string `json:"env,omitempty" yaml:"env"`
	// Sandbox is true by default.
	Sandbox *bool `json:"sandbox,omitempty" yaml:"sandbox"`
	// Read and Write are paths outside the workspace that sandboxed commands may
	// read and run, or also change.
	Read  []string `json:"read,omitempty" yaml:"read"`
	Write []string `json:"write,omitempty" yaml:"write"`
}

// DownloadSpec limits download_file. The yaml tags are its keys in keel.yaml.
type DownloadSpec struct {
	// MaxBytes is 100 MiB by default.
	MaxBytes int `json:"max_bytes,omitempty" yaml:"max_bytes"`
	// Allow holds the private addresses and CIDR ranges that may be reached.
	Allow []string `json:"allow,omitempty" yaml:"allow"`
}
