package agents

import (
	"encoding/json"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Agent defines an agent. The tags are its keys in keel.yaml. Only Name and Model are required.
type Agent struct {
	// Name has 1 to 64 letters, digits, _ or -.
	Name string `yaml:"-"`
	// Description is shown to an agent that has this one as a tool.
	Description string `yaml:"description"`
	// Model is a registered model's name, or "provider/id".
	Model string `yaml:"model"`
	// Fallback is the models to call, in turn, when Model fails.
	Fallback []string `yaml:"fallback"`
	// ImageModel is what generate_image calls. Without one there is no such tool.
	ImageModel string `yaml:"image_model"`
	// System begins the system prompt, and Persona follows it. Both may hold {{ … }} over state, session,
	// caller and run.started, which is a date. Other text in braces is sent as it is written.
	System  string `yaml:"system"`
	Persona string `yaml:"persona"`
	// Workspace is the folder that file tools and commands are confined to. It may
	// hold {{ … }} over session, agent, state and caller. By default it is the config's folder,
	// and each caller has a folder of its own.
	Workspace string `yaml:"workspace"`
	// FolderPerCaller keeps Workspace for the operator, and gives each caller its [CallerFolder].
	// It is set for an agent that names no workspace.
	FolderPerCaller bool `yaml:"-"`
	// Host names the processes that have the workspace. It is "local" by default.
	Host string `yaml:"host"`
	// Exec is how commands run: their timeout, variables and sandbox.
	Exec events.ExecSpec `yaml:"exec"`
	// Download limits download_file.
	Download events.DownloadSpec `yaml:"download"`
	// Stream has answers published in chunks as they are written. It is true by default.
	Stream *bool `yaml:"stream"`
	// Temperature and Options apply to Model, and not to its fallbacks.
	Temperature *float64        `yaml:"temperature"`
	Options     json.RawMessage `yaml:"options"`
	// OutputSchema is a JSON Schema that the final answer must be valid against.
	OutputSchema json.RawMessage `yaml:"output_schema"`
	// MaxSteps bounds the steps of a run, each of which is one answer from the model. It is 100 by default.
	MaxSteps int `yaml:"max_steps"`
	// MaxToolOutput is how many bytes of a tool's output are kept. It is 16,000 by default.
	MaxToolOutput int `yaml:"max_tool_output"`
	// MaxLoadBytes bounds what a skill puts before the model at once. It is 24,000
	// by default. In keel.yaml it is skills.max_load_bytes, for all agents.
	MaxLoadBytes int `yaml:"-"`
	// MaxRunning bounds the runs that are at work, over all processes. Those that wait do not count.
	MaxRunning int `yaml:"max_running"`
	// WaitOn is the subjects that wait_for_event may name, each perhaps with a filter. Without any there is no such tool.
	WaitOn []events.WaitOn `yaml:"wait_on"`
	// Budget bounds each run, its sub-agents included.
	Budget events.Budget `yaml:"budget"`
	// WhenBusy is what becomes of a prompt whose session has a run under way.
	WhenBusy WhenBusy `yaml:"when_busy"`
	// MaxBacklog bounds the prompts in each session's inbox, the running one included. It is 10,000 by default.
	MaxBacklog int `yaml:"max_backlog"`
	// Memory is how a long session is kept within the model's window.
	Memory events.Memory `yaml:"memory"`
	// Permissions is what the agent may use. What is left out is not allowed.
	Permissions Permissions `yaml:"permissions"`
	// AutoApprove is glob patterns for the tools that need no approval after all.
	// Approve adds to those that do, and wins.
	AutoApprove []string          `yaml:"auto_approve"`
	Approve     []events.Approval `yaml:"approve"`
}

// WaitSubjects returns the subjects of WaitOn.
func (a Agent) WaitSubjects() (subjects []string) {
	for _, entry := range a.WaitOn {
		subjects = append(subjects, entry.Subject)
	}
	return subjects
}

// WatchedSubjects returns all whose events can reach the agent's runs: those of WaitOn, and of each void_on.
func (a Agent) WatchedSubjects() []string {
	subjects := a.WaitSubjects()
	for _, rule := range a.Approve {
		if rule.VoidOn.Event != "" {
			subjects = append(subjects, rule.VoidOn.Event)
		}
	}
	return subjects
}

// WhenBusy is what becomes of a prompt whose session has a run under way.
type WhenBusy string

// The choices for [Agent.WhenBusy].
const (
	// Queue, the default, runs it after that one.
	Queue WhenBusy = "queue"
	// Reject ends it at once, with an error.
	Reject WhenBusy = "reject"
	// Interrupt cancels that run, and then runs it.
	Interrupt WhenBusy = "interrupt"
	// Steer puts it into that run, before the next model call. It gets that run's answer.
	Steer WhenBusy = "steer"
)

// Permissions is what an agent may use, on four independent dimensions. The zero
// value allows nothing.
type Permissions struct {
	// Tools covers all but the tools of MCP servers and sub-agents.
	Tools Rule `yaml:"tools"`
	// Skills is by id.
	Skills Rule `yaml:"skills"`
	// MCPs is by the server's name, and covers all its tools.
	MCPs Rule `yaml:"mcps"`
	// Subagents is by the agent's name.
	Subagents Rule `yaml:"subagents"`
}

// Rule allows the names that match Allow, or all but those that match Deny.
// Both hold glob patterns. With both nil it allows nothing.
type Rule struct {
	Allow []string `yaml:"allow"`
	Deny  []string `yaml:"deny"`
}

// Allows reports whether the rule allows a name.
func (r Rule) Allows(name string) bool {
	if r.Deny != nil {
		return !text.MatchesAny(r.Deny, name)
	}
	return text.MatchesAny(r.Allow, name)
}
