package events

import (
	"encoding/json"
	"slices"
	"time"
)

// AgentSpec is an agent with every name resolved and every default filled in. A run pins
// one by its hash at its first step, and all workers obey that one, whatever their own
// config says. It holds no secret.
type AgentSpec struct {
	Name string `json:"name"`
	// System and Persona go in the system prompt.
	System  string `json:"system,omitempty"`
	Persona string `json:"persona,omitempty"`
	// PromptTemplates says that their {{ … }} are filled in. Older runs lack it, and sent them as written.
	PromptTemplates bool `json:"prompt_templates,omitempty"`
	// CallerInPrompt says that they may read caller too. Older runs lack it, and sent those as written.
	CallerInPrompt bool `json:"caller_in_prompt,omitempty"`
	// CoerceArguments says that a model's slips in a tool's arguments are corrected where the schema
	// leaves one reading. Older runs lack it, and refused them.
	CoerceArguments bool `json:"coerce_arguments,omitempty"`
	// Models is the agent's model, then its fallbacks.
	Models []ModelSpec `json:"models"`
	// Stream says whether answers are published in chunks as they arrive.
	Stream bool `json:"stream"`
	// OutputSchema is the JSON Schema that the answer must fit, if any.
	OutputSchema json.RawMessage `json:"output_schema,omitempty"`
	// MaxSteps bounds the steps of a run.
	MaxSteps int `json:"max_steps"`
	// MaxToolOutput bounds the bytes of a tool's output that the model sees.
	MaxToolOutput int `json:"max_tool_output"`
	// MaxRunning bounds the agent's runs that are at work, over all processes. 0 is no limit.
	MaxRunning int `json:"max_running,omitempty"`
	// Steer says that a run takes in the later prompts of its session, by when_busy: steer.
	Steer bool `json:"steer,omitempty"`
	// MaxLoadBytes bounds what a skill puts before the model at once.
	MaxLoadBytes int `json:"max_load_bytes"`
	// WaitOn is the subjects that wait_for_event may name.
	WaitOn []string `json:"wait_on,omitempty"`
	// WaitFilters is the entries of wait_on that have a filter.
	WaitFilters []WaitOn `json:"wait_filters,omitempty"`
	Budget      Budget   `json:"budget,omitzero"`
	Memory      Memory   `json:"memory"`
	// MemoryModel is the one that Memory names, if any.
	MemoryModel *ModelSpec `json:"memory_model,omitempty"`
	// Workspace is an absolute path, perhaps with {{ … }} in it, or "" for none.
	Workspace string `json:"workspace"`
	// FolderPerCaller says that only the operator works in Workspace, and each caller in a folder of its own.
	FolderPerCaller bool `json:"folder_per_caller,omitempty"`
	// Host names the machine whose disk has the workspace.
	Host     string       `json:"host"`
	Exec     ExecSpec     `json:"exec"`
	Download DownloadSpec `json:"download"`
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

// TextModels returns all that a run's steps may call: Models, and then MemoryModel.
func (a AgentSpec) TextModels() []ModelSpec {
	if a.MemoryModel == nil {
		return a.Models
	}
	return append(slices.Clip(a.Models), *a.MemoryModel)
}

// ModelSpec is a model and the settings to call it with.
type ModelSpec struct {
	// Provider is the provider's name in the config, and ID what that provider calls the model.
	Provider string `json:"provider"`
	ID       string `json:"id"`
	// ContextWindow is in tokens.
	ContextWindow int `json:"context_window"`
	// MaxOutputTokens is 0 where the provider's default applies.
	MaxOutputTokens int `json:"max_output_tokens,omitempty"`
	// Vision is nil where it is not known whether the model takes images.
	Vision *bool `json:"vision,omitempty"`
	// TryImages sends tools' images to a model whose Vision is not known. Older runs lack it,
	// and leave such images out.
	TryImages bool `json:"try_images,omitempty"`
	// PDF says whether the model takes PDFs. It is nil where that is left to the provider.
	PDF *bool `json:"pdf,omitempty"`
	// Price is nil where it is not known.
	Price *Price `json:"price,omitempty"`
	// Temperature is nil where the provider's default applies.
	Temperature *float64 `json:"temperature,omitempty"`
	// Options is a JSON object of the provider's own settings.
	Options json.RawMessage `json:"options,omitempty"`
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

// Budget bounds a run, its sub-agents included. A limit of 0 is off. The yaml
// tags are its keys in keel.yaml.
type Budget struct {
	// Tokens counts input and output.
	Tokens  int     `json:"tokens,omitempty" yaml:"tokens"`
	Dollars float64 `json:"dollars,omitempty" yaml:"dollars"`
	// Time counts model and tool calls, and no waiting.
	Time time.Duration `json:"time,omitempty" yaml:"time"`
}

// ToolSpec describes a tool to the model and to the loop.
type ToolSpec struct {
	// Name and Description are what the model sees.
	Name        string `json:"name"`
	Description string `json:"description,omitempty"`
	// Parameters is the JSON Schema of the arguments. Its root is an object.
	Parameters json.RawMessage `json:"parameters"`
	// Idempotent says that a call that was cut short may be made again.
	Idempotent bool `json:"idempotent,omitempty"`
	// Timeout bounds each call.
	Timeout time.Duration `json:"timeout,omitempty"`
	// Async says that the tool only starts a long job, which posts the call's result later. Timeout bounds the whole job.
	Async bool `json:"async,omitempty"`
	// Client says that whoever sent the prompt runs the tool, and answers the call.
	Client bool `json:"client,omitempty"`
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
	// state, session and caller.
	Bind map[string]string `json:"bind,omitempty"`
	// ActsAs maps an argument to another tool whose work a call does when it has that argument. Such
	// a call also needs that tool's permission, and waits by its rules for approval.
	ActsAs map[string]string `json:"acts_as,omitempty"`

	// Approve is when a call waits for a person. An agent's spec sets it.
	Approve []Approval `json:"approve,omitempty"`
	// Guarded marks the built-in tools that may ask for a person's approval themselves. Keel sets it.
	Guarded bool `json:"guarded,omitempty"`
	// InLoop marks the waits, ask_user, todo, the skill tools and sub-agents, which the loop does itself so that
	// waiting for them holds nothing.
	InLoop bool `json:"in_loop,omitempty"`
}

// Approval makes calls wait for a person. The yaml tags are its keys in keel.yaml,
// where a plain string stands for its Tool.
type Approval struct {
	// Tool is a name or a glob pattern.
	Tool string `json:"tool" yaml:"tool,shorthand"`
	// When is a CEL condition over args, state, session and caller. If it is empty, or
	// cannot be evaluated, the call waits.
	When string `json:"when,omitempty" yaml:"when"`
	// Timeout denies the call if nobody answers in time. By default it waits for ever.
	Timeout time.Duration `json:"timeout,omitempty" yaml:"timeout"`
	// Self lets the run's own user answer, unless another rule or a warning also holds the call.
	Self bool `json:"self,omitempty" yaml:"self"`
	// VoidOn withdraws the approval, even once it is given, if a matching event comes before the tool starts.
	VoidOn VoidOn `json:"void_on,omitzero" yaml:"void_on"`
	// Fallback marks a rule that counts only if no earlier one holds. Keel sets it on a sensitive
	// tool's own rule, which would otherwise overrule every Self.
	Fallback bool `json:"fallback,omitempty" yaml:"-"`
}

// WaitOn lets an agent wait for events. The yaml tags are its keys in keel.yaml, where a
// plain string stands for its Subject.
type WaitOn struct {
	// Subject is a NATS subject, perhaps with wildcards.
	Subject string `json:"subject" yaml:"subject,shorthand"`
	// Filter is a CEL condition over data, subject, headers, event, caller, state and session. An event
	// on this subject ends a wait only if it holds, whatever the model asks for or other entries say.
	Filter string `json:"filter,omitempty" yaml:"filter"`
}

// Need is something that a tool cannot work without.
type Need string

// The needs of tools.
const (
	// NeedsVision is a model that takes images.
	NeedsVision Need = "vision"
	// NeedsWaitOn is at least one subject under wait_on.
	NeedsWaitOn Need = "wait_on"
	// NeedsNotes is memory: {notes: true}, which is also the permission for such a tool.
	NeedsNotes Need = "notes"
	// NeedsImageModel is an image_model.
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

// ServerStatus is the state of an MCP server in one process. It holds no secret.
type ServerStatus struct {
	// Name is its key in the config.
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

// ServerState is whether an MCP server is connected.
type ServerState string

// The states of an MCP server.
const (
	// ServerStarting lasts until the first attempt to connect has succeeded or failed.
	ServerStarting ServerState = "starting"
	// ServerUp means that its tools can be called.
	ServerUp ServerState = "up"
	// ServerDown means that it failed. It is retried with a growing backoff.
	ServerDown ServerState = "down"
	// ServerDisabled means that the config lists it, and says not to start it.
	ServerDisabled ServerState = "disabled"
)
