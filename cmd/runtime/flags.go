package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
)

type flags struct {
	console     *terminal.Console
	host        host.Options
	credentials cli.Credentials
	sync        string
	maxStore    string
	stopGrace   string
	roles       []string
	logLevel    string
	logJSON     bool

	// once says that --prompt was given, if only with no text.
	once, chat             bool
	prompt, agent, session string
	model, workspace       string
	resume, json           bool
}

// serves reports whether the runtime works for others, and not for its own terminal.
func (f *flags) serves() bool { return !f.once && !f.chat }

func allRoles() []string {
	return []string{string(host.RoleAgents), string(host.RoleTools), string(host.RoleTriggers)}
}

func (f *flags) register(set *pflag.FlagSet) {
	set.SortFlags = false
	set.StringVar(&f.host.Config, "config", "", "config `file` (default keel.yaml, if present)")
	set.StringVar(&f.prompt, "prompt", "", "run one prompt with this `text`, open no port, and exit")
	set.BoolVar(&f.chat, "chat", false, "hold a conversation in the terminal, open no port, and exit")
	set.StringVar(&f.agent, "agent", keel.DefaultAgent, "the agent for --prompt or --chat")
	set.StringVar(&f.session, "session", "", "the session for --prompt or --chat")
	set.BoolVar(&f.resume, "continue", false, "with --chat, go on with the agent's latest conversation in this folder")
	set.StringVar(&f.model, "model", "", "the model for --prompt or --chat: a `name` from the config, or provider/id (default: the agent's)")
	set.StringVar(&f.workspace, "workspace", "", "the `folder` that the agent works in, for --prompt or --chat (default: the agent's, or this one)")
	set.BoolVar(&f.json, "json", false, "with --prompt or --chat, print each run's events")
	set.StringVar(&f.host.Data, "data", ".keel", "the embedded server's store `folder`")
	set.StringVar(&f.host.Listen, "listen", "127.0.0.1:4222", "the embedded server's `host:port`")
	set.StringVar(&f.sync, "sync", "always", "when to flush to disk: always, or the `duration` that a power cut may lose")
	set.StringVar(&f.maxStore, "max-store", "", "refuse new prompts as the store nears this `size`, such as 20GB")
	set.StringVar(&f.host.HTTP, "http", "127.0.0.1:8420", "the `host:port` of the HTTP API and the console, or off")
	set.StringVar(&f.host.HTTPToken, "http-token", "", "the bearer `token` that the HTTP API asks for (default: the runtime makes one)")
	set.StringSliceVar(&f.host.HTTPOrigins, "http-origins", nil, "the sites whose pages may call the HTTP API, as a `list` such as https://app.example.com")
	set.StringVar(&f.host.PublicURL, "public-url", "", "the `url` at which others reach the HTTP API, for links and long jobs' results (default: that of --http)")
	set.BoolVar(&f.host.Open, "open", false, "make no token, and let in every program on this machine; for loopback only")
	set.StringVar(&f.stopGrace, "stop-grace", "", "the longest `duration` that a stop waits for tools that cannot run twice (default: their timeouts)")
	set.StringSliceVar(&f.roles, "roles", allRoles(), "the consumers to run, as a `list`")
	set.StringVar(&f.host.HostName, "host", agents.DefaultHost, "processes with one host `name` share a disk")
	set.StringVar(&f.logLevel, "log-level", "", "debug, info, warn or error (default info; warn with --prompt or --chat)")
	set.BoolVar(&f.logJSON, "log-json", false, "log as JSON")
	set.StringVar(&f.host.NATS, "nats", "", "use the NATS server or cluster at this `url`, and embed none")
	set.IntVar(&f.host.Replicas, "replicas", 1, "replicas of each new stream, with --nats")
	f.credentials.Register(set)
}

// options fills in the flags from the environment, and checks them.
func (f *flags) options(set *pflag.FlagSet) (host.Options, error) {
	typed := map[string]bool{}
	set.Visit(func(flag *pflag.Flag) { typed[flag.Name] = true })
	// The process's own variables come first, since KEEL_CONFIG says where .env is.
	if err := cli.FromEnv(set, os.Getenv); err != nil {
		return host.Options{}, err
	}
	env, err := config.LoadEnv(config.EnvFile(f.host.Config))
	if err == nil {
		err = cli.FromEnv(set, func(name string) string { return env[name] })
	}
	if err != nil {
		return host.Options{}, err
	}
	for name, value := range env {
		if strings.HasPrefix(name, "OTEL_") { // Its SDK reads only the process's own.
			_ = os.Setenv(name, value)
		}
	}
	f.once = set.Changed("prompt")
	if f.once && f.chat {
		return host.Options{}, cli.Usage(errors.New("give --prompt or --chat, and not both"))
	}
	if err := f.checkConversation(typed); err != nil {
		return host.Options{}, cli.Usage(err)
	}

	opts := f.host
	opts.Workspace = f.workspace
	if _, err := os.Stat(config.DefaultPath); opts.Config == "" && err == nil {
		opts.Config = config.DefaultPath
	}
	if opts.Config == "" {
		opts.Workspace = cmp.Or(f.workspace, ".") // To run it in a folder is to choose that folder.
	}
	if !f.serves() {
		opts.Listen = ""
	}
	if !f.serves() || strings.EqualFold(opts.HTTP, "off") {
		opts.HTTP = ""
	}
	opts.HTTPOptional = !set.Changed("http") // A second worker on a machine should need no flag.
	opts.Token = f.credentials.Token
	opts.NATSOptions, err = f.credentials.Options()
	if err != nil {
		return opts, err
	}
	if !f.serves() {
		opts.NATSOptions = append(opts.NATSOptions, nats.RetryOnFailedConnect(false)) // Someone is waiting at a terminal.
	}
	if err := errors.Join(f.setStorage(&opts), f.setStopGrace(&opts), f.setRoles(&opts), f.setLogger(&opts)); err != nil {
		return opts, cli.Usage(err)
	}
	if opts.NATS != "" && set.Changed("sync") {
		opts.Logger.Warn("--sync has no effect with --nats; that server's sync_interval decides what a power cut may lose")
	}
	return opts, nil
}

// checkConversation checks the flags of --prompt and --chat. typed names those on the command line. One that
// comes from the environment is ignored where it does not apply, since every start in the folder reads the same .env.
func (f *flags) checkConversation(typed map[string]bool) error {
	switch {
	case f.serves() && (typed["model"] || typed["workspace"]):
		return errors.New("--model and --workspace need --chat or --prompt; to serve, set the agent's model and workspace in keel.yaml")
	case f.resume && typed["continue"] && !f.chat:
		return errors.New("--continue needs --chat")
	case f.resume && typed["continue"] && typed["session"]:
		return errors.New("give --continue or --session, and not both")
	case f.host.NATS != "" && typed["workspace"]:
		return errors.New("--workspace does not go with --nats, where any runtime may run the agent; set its workspace in keel.yaml")
	}
	f.resume = f.resume && (typed["continue"] || f.session == "")
	if f.serves() || f.host.NATS != "" {
		f.workspace = ""
	}
	if f.workspace == "" {
		return nil
	}
	if info, err := os.Stat(f.workspace); err != nil || !info.IsDir() {
		return fmt.Errorf("--workspace takes a folder that exists, and not %q", f.workspace)
	}
	return nil
}

func (f *flags) setStorage(opts *host.Options) (err error) {
	if opts.Replicas < 1 || opts.Replicas > 5 || opts.Replicas > 1 && opts.NATS == "" {
		return errors.New("--replicas is from 1 to 5, and more than 1 needs a cluster at --nats")
	}
	if f.maxStore != "" {
		opts.MaxStore, err = text.ParseSize(f.maxStore)
		if err != nil || opts.MaxStore < 1<<20 {
			return fmt.Errorf("--max-store takes a size from 1MB, such as 500MB or 20GB, and not %q", f.maxStore)
		}
	}
	if !strings.EqualFold(f.sync, "always") {
		opts.Sync, err = text.ParseDuration(f.sync)
		if err != nil {
			return fmt.Errorf("--sync takes always, or a duration such as 1s, and not %q", f.sync)
		}
	}
	return nil
}

func (f *flags) setStopGrace(opts *host.Options) (err error) {
	if f.stopGrace == "" {
		return nil
	}
	opts.StopGrace, err = text.ParseDuration(f.stopGrace)
	if err != nil || opts.StopGrace <= 0 {
		return fmt.Errorf("--stop-grace takes a duration above 0, such as 30s, and not %q", f.stopGrace)
	}
	return nil
}

func (f *flags) setRoles(opts *host.Options) error {
	for _, role := range f.roles {
		role = strings.TrimSpace(role)
		if !slices.Contains(allRoles(), role) {
			return fmt.Errorf("--roles has no %q; %s", role, text.Hint(role, allRoles()))
		}
		opts.Roles = append(opts.Roles, host.Role(role))
	}
	if len(opts.Roles) == 0 {
		return errors.New("--roles is empty; " + text.Hint("", allRoles()))
	}
	enough := slices.Contains(opts.Roles, host.RoleAgents) && slices.Contains(opts.Roles, host.RoleTools)
	if !f.serves() && opts.NATS == "" && !enough {
		return errors.New("--prompt and --chat open no port for other workers, so --roles needs agents and tools")
	}
	return nil
}

func (f *flags) setLogger(opts *host.Options) error {
	level := slog.LevelInfo
	if !f.serves() {
		level = slog.LevelWarn
	}
	if f.logLevel != "" {
		if err := level.UnmarshalText([]byte(f.logLevel)); err != nil {
			return fmt.Errorf("--log-level takes debug, info, warn or error, and not %q", f.logLevel)
		}
	}
	settings := &slog.HandlerOptions{Level: level}
	if f.logJSON {
		opts.Logger = slog.New(slog.NewJSONHandler(f.console.Log, settings))
	} else {
		opts.Logger = slog.New(slog.NewTextHandler(f.console.Log, settings))
	}
	return nil
}
