package host

import (
	"cmp"
	"log/slog"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/host/internal/telemetry"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
)

// Options configures a [Host]. The zero value runs the default agent on an
// embedded server that stores in .keel and opens no port.
type Options struct {
	// Config is the path of a keel.yaml, or "" for none. The .env file beside it,
	// or in the current folder, is read either way. Edits to both take effect
	// from the next prompt.
	Config string

	// Workspace is the folder of the agents that name none. By default it is the
	// config's folder, and without a config they have none.
	Workspace string

	// Providers, Models, Tools, MCP and Agents add to the config's, and replace any
	// of the same name. With no agent from either, there is one named "default",
	// which may use every tool, skill and MCP server.
	Providers []providers.Service
	Models    []providers.Model
	Tools     []tools.Tool
	MCP       map[string]mcp.Config
	Agents    []agents.Agent
	// Skills adds to those found under the config's skills.paths, which by default
	// is the folder "skills" beside the config, or in Workspace.
	Skills []skills.Skill
	// ModelMiddleware wraps each attempt of every model call, the first outermost.
	ModelMiddleware []providers.Middleware
	// ToolMiddleware wraps every tool call, the first outermost.
	ToolMiddleware []tools.Middleware
	// Hooks may refuse or answer each prompt, check its answer, and hear of its end. The first is outermost.
	Hooks []agents.Hook

	// Data is the embedded server's store. It is ".keel" by default.
	Data string
	// Listen is the embedded server's HOST:PORT. If it is empty, no port is opened.
	Listen string
	// Sync is how often the embedded server flushes, and so what a power cut may
	// lose. If it is 0, each write is flushed before it is acknowledged.
	Sync time.Duration
	// MaxStore is the most bytes to store. From nine tenths of it new prompts are
	// refused, so that the runs under way can finish. By default it is the limit of the
	// NATS account, or for the embedded server three quarters of what the store holds
	// and its disk has free.
	MaxStore int64
	// Token is what the embedded server asks of clients, or what NATS asks of this one.
	// By default the host makes one, and keeps it in the store; see [Host.Token].
	Token string
	// Open has the host make no token, so that every program on the machine can use
	// its ports, which must then be on loopback. A Token or HTTPToken that is set still applies.
	Open bool

	// NATS is the URL of a server or cluster to use instead of an embedded one.
	// [Start] waits for it to come up, unless NATSOptions has nats.RetryOnFailedConnect(false).
	NATS string
	// NATSOptions are applied to the connection after the host's own: credentials, TLS and the like.
	NATSOptions []nats.Option
	// Replicas is the replica count of the streams that Start creates; those that exist keep
	// theirs. It is 1 by default.
	Replicas int

	// HTTP is the HOST:PORT for the HTTP API and the console. If it is empty, no port
	// is opened; see also [Host.Handler].
	HTTP string
	// HTTPToken is the bearer token that the HTTP API asks for. By default it is the
	// one that the host makes; see [Host.HTTPToken].
	HTTPToken string
	// HTTPOrigins is the sites, such as "https://app.example.com", whose pages may call the HTTP API
	// from a browser (CORS). They still need a token, a key or a JWT. By default there are none.
	HTTPOrigins []string
	// PublicURL is where others reach the HTTP API, such as https://keel.example.com. It is the base of
	// links and of a long job's result URL. By default it is [Host.HTTPURL].
	PublicURL string
	// HTTPOptional has the host warn and go on if it cannot listen on HTTP, as
	// when another host on the machine has that port.
	HTTPOptional bool

	// StopGrace bounds how long [Host.Close] waits for tools that are not idempotent.
	// By default each has until its own timeout.
	StopGrace time.Duration

	// Roles chooses the consumers to run. By default, all run.
	Roles []Role
	// HostName is the same for processes that share a disk, and so can run file and shell
	// tools in each other's workspaces. It is "local" by default.
	HostName string
	// Logger is [slog.Default] by default.
	Logger *slog.Logger
	// TracerProvider gets the spans of runs, and must be made with [SpanIDs]. By default
	// the OTEL_ variables say where they go, and without those there are none.
	TracerProvider trace.TracerProvider
}

func (o Options) withDefaults() Options {
	o.Logger, o.Data = cmp.Or(o.Logger, slog.Default()), cmp.Or(o.Data, ".keel")
	o.Replicas, o.HostName = max(o.Replicas, 1), cmp.Or(o.HostName, agents.DefaultHost)
	return o
}

// configPath is where the config is, or would be.
func (o Options) configPath() string { return cmp.Or(o.Config, config.DefaultPath) }

func (o Options) has(role Role) bool { return len(o.Roles) == 0 || slices.Contains(o.Roles, role) }

// Role is a kind of work that a process takes on.
type Role string

// The roles.
const (
	// RoleAgents takes prompts, runs the loop and calls models.
	RoleAgents Role = "agents"
	// RoleTools runs tool calls.
	RoleTools Role = "tools"
	// RoleTriggers turns outside events into prompts, and posts events to the endpoints under notify.
	RoleTriggers Role = "triggers"
)

// SpanIDs returns what an [Options.TracerProvider] must be made with, by
// [sdktrace.WithIDGenerator]. A run's spans end in different processes, so Keel derives
// their ids from its log. The program's other spans get random ones, as they would anyway.
func SpanIDs() sdktrace.IDGenerator { return telemetry.IDs() }
