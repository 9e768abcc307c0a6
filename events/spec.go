package events

import (
	"encoding/json"
	"time"
)

// AgentSpec is an agent with every name resolved and every default filled in.
// A run pins one by its hash, and all workers obey that one, whatever their own
// config says. It holds no secret.
type AgentSpec struct {
	Name    string `json:"name"`
	System  string `json:"system,omitempty"`
	Persona string `json:"persona,omitempty"`
	// Models is the agent's model, then its fallbacks.
	Models        []ModelSpec     `json:"models"`
	Stream        bool            `json:"stream"`
	OutputSchema  json.RawMessage `json:"output_schema,omitempty"`
	MaxSteps      int             `json:"max_steps"`
	MaxToolOutput int             `json:"max_tool_output"`
	// MaxRunning bounds the agent's runs that are at work, over all processes. 0 is no limit.
	MaxRunning int `json:"max_running,omitempty"`
	// MaxLoadBytes bounds what a skill puts before the model at once.
	MaxLoadBytes int `json:"max_load_bytes"`
	// WaitOn is the subjects that wait_for_event may name.
	WaitOn []string `json:"wait_on,omitempty"`
	Budget Budget   `json:"budget,omitzero"`
	Memory Memory   `json:"memory"`
	// Workspace is an absolute path, perhaps with {{ … }} in it, or "" for none.
	Workspace string       `json:"workspace"`
	Host      string       `json:"host"`
	Exec      ExecSpec     `json:"exec"`
	Download  DownloadSpec `json:"download"`
	// ImageModel is what generate_image calls.
	ImageModel *ModelSpec `json:"image_model,omitempty"`
	// Tools is what the agent may use, sorted by name.
	Tools []ToolSpec `json:"tools,omitempty"`
	// Denied names the tools that exist, and that the agent may not use.
	Denied []string `json:"denied,omitempty"`
	// DownServers names, by the prefix of their tools, the MCP servers that the
	// agent may use and that are not up.
	DownServers map[string]string `json:"down_servers,omitempty"`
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
	// Subject is the NATS subject that the tool sends its calls to, if any. Keel
	// sends no answer to a request there. A run does not pin it.
	Subject string `json:"-"`
	// Bind gives arguments that the model neither sees nor sets, each as CEL over
	// state and session.
	Bind map[string]string `json:"bind,omitempty"`

	// Approve is when a call waits for a person. An agent's spec sets it.
	Approve []Approval `json:"approve,omitempty"`
	// Guarded marks the built-in tools that may ask for a person's approval themselves. Keel sets it.
	Guarded bool `json:"guarded,omitempty"`
	// InLoop marks the waits, todo, the skill tools and sub-agents, which the loop does itself so that
	// waiting for them holds nothing.
	InLoop bool `json:"in_loop,omitempty"`
}

// Approval makes calls wait for a person. The yaml tags are its keys in keel.yaml,
// where a plain string stands for its Tool.
type Approval struct {
	// Tool is a name or a glob pattern.
	Tool string `json:"tool" yaml:"tool,shorthand"`
	// When is a CEL condition over args, state and session. If it is empty, or
	// cannot be evaluated, the call waits.
	When string `json:"when,omitempty" yaml:"when"`
	// Timeout denies the call if nobody answers in time. By default it waits for ever.
	Timeout time.Duration `json:"timeout,omitempty" yaml:"timeout"`
}

// Need is something that a tool cannot work without.
type Need string

// The needs of tools.
const (
	NeedsVision     Need = "vision"
	NeedsWaitOn     Need = "wait_on"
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
