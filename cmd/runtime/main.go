// The runtime command runs Keel: a NATS server, and the agents and tools on it.
//
// It turns flags into host.Options and calls host.Start. Then it serves until it gets a
// signal, or with --prompt or --chat works for its own terminal and exits.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

func main() {
	f := flags{console: terminal.New()}
	root := &cobra.Command{
		Use:   "runtime",
		Short: "Run Keel, a durable agent runtime",
		Long: `Runs Keel until it is stopped: an embedded NATS server, and the agents and tools on it.

Each flag has a twin in the environment or .env: --data is KEEL_DATA. Flags win.`,
		Example: `  runtime --chat                             talk to an agent about this folder
  runtime --chat --continue                  go on with the latest conversation here
  runtime --prompt "What files are here?"    run one prompt and exit
  runtime                                    serve, with keel.yaml if there is one
  runtime --nats nats://127.0.0.1:4222       join a server that is already running`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			opts, err := f.options(cmd.Flags())
			if err != nil {
				return err
			}
			return run(cmd.Context(), &f, opts)
		},
	}
	f.register(root.Flags())
	for name, words := range map[string][]string{"roles": allRoles(), "log-level": {"debug", "info", "warn", "error"}} {
		_ = root.RegisterFlagCompletionFunc(name, cli.Choices(words...)) // It fails only for a flag that is missing.
	}
	os.Exit(cli.Main(root))
}

func run(ctx context.Context, f *flags, opts host.Options) error {
	embedded.PaceCollector()
	if opts.NATS == "" && opts.Sync == 0 {
		embedded.SpareProcs()
	}
	if f.chat {
		return runChat(ctx, f, opts)
	}
	return withHost(ctx, f, opts, func(ctx context.Context, h *host.Host) error {
		if f.serves() {
			return serve(ctx, h, f, opts)
		}
		d, err := newDialog(ctx, h, f, opts)
		if err != nil {
			return err
		}
		return d.Ask(ctx, f.agent, keel.Prompt{Text: f.prompt, Session: f.session, Model: f.model})
	})
}

// withHost starts a host, calls work with a context that ends if the host fails, and closes the host.
func withHost(ctx context.Context, f *flags, opts host.Options, work func(context.Context, *host.Host) error) (err error) {
	stop := f.console.Progress(func() string { return "starting" })
	h, err := host.Start(ctx, opts)
	stop()
	if err != nil {
		return withFix(err)
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() {
		select {
		case err := <-h.Failed():
			fail(failure{err})
		case <-ctx.Done():
		}
	}()
	return work(ctx, h)
}

// failure ends the context of a runtime that was not told to stop.
type failure struct{ error }

// withFix adds to an error the flag that fixes it.
func withFix(err error) error {
	for cause, fix := range map[error]string{
		embedded.ErrLocked:     "choose another store with --data; or if that process is a chat, leave it; or if it serves, use it with kctl ask or --nats",
		embedded.ErrListen:     "choose another address with --listen, or use the server there with --nats",
		embedded.ErrNeedsToken: "leave out --open, or keep --listen on 127.0.0.1",
		host.ErrHTTPListen:     "choose another address with --http, or set it to off",
		host.ErrHTTPNeedsToken: "leave out --open, or keep --http on 127.0.0.1",
		host.ErrHTTPOrigin:     "list each site in --http-origins",
		nats.ErrNoServers:      "check --nats, or leave it out to use the embedded server",
		nats.ErrTLS:            "check --tlsca, --tlscert and --tlskey",
		nats.ErrAuthorization:  "check --token, --user, --nkey or --creds",
	} {
		if errors.Is(err, cause) {
			return fmt.Errorf("%w; %s", err, fix)
		}
	}
	return err
}

// serve runs until a signal, or until the host fails.
func serve(ctx context.Context, h *host.Host, f *flags, opts host.Options) error {
	printSummary(h, f, opts)

	<-ctx.Done()
	if failed, ok := errors.AsType[failure](context.Cause(ctx)); ok {
		return failed
	}
	opts.Logger.Info("stopping once the tools that cannot run twice have finished; signal again to stop now")
	return nil
}

// newDialog prepares --prompt and --chat, which work as kctl ask and kctl chat do.
func newDialog(ctx context.Context, h *host.Host, f *flags, opts host.Options) (*cli.Dialog, error) {
	d := &cli.Dialog{
		Client: h.Client(), Console: f.console, JSON: f.json,
		Server: h.URL(), Private: opts.NATS == "", Workspaces: map[string]string{},
	}
	if d.Private { // On a shared server, another runtime may get the prompt, and know no such model.
		d.AddModel = func(provider, id string) error {
			return h.Models().Add(providers.Model{Name: provider + "/" + id, Provider: provider, ID: id})
		}
	}
	// Options.Workspace is only for agents that name none.
	if agent, _ := h.Agents().Get(f.agent); f.workspace != "" && agent.Workspace != "" {
		agent.Workspace = config.Absolute(f.workspace)
		if err := h.Agents().Add(agent); err != nil {
			return nil, fmt.Errorf("--workspace: %w", err)
		}
	}
	var names []string
	for _, agent := range h.Specs() {
		names = append(names, agent.Name)
		// A template's folder depends on the session's state, which only the loop has.
		if agent.Host == opts.HostName && !strings.Contains(agent.Workspace, "{{") {
			d.Workspaces[agent.Name] = agent.Workspace
		}
	}
	if f.chat && d.Private && !slices.Contains(names, f.agent) {
		return nil, cli.Usage(fmt.Errorf("--agent has no %q; %s", f.agent, text.Hint(f.agent, names)))
	}
	return d, checkModelFlag(ctx, d, f)
}

func checkModelFlag(ctx context.Context, d *cli.Dialog, f *flags) error {
	if f.model == "" {
		return nil
	}
	if err := d.CheckModel(ctx, f.agent, f.model); err != nil {
		return cli.Usage(fmt.Errorf("--model: %w", err))
	}
	return nil
}
