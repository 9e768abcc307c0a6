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
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/text"
)

func main() {
	f := flags{console: terminal.New()}
	root := &cobra.Command{
		Use:   "runtime",
		Short: "Run Keel, a durable agent runtime",
		Long: `Runs Keel until it is stopped: an embedded NATS server, and the agents and tools on it.

Each flag has a twin in the environment or .env: --data is KEEL_DATA. Flags win.`,
		Example: `  runtime --chat                             talk to an agent about this folder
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

func run(ctx context.Context, f *flags, opts host.Options) (err error) {
	embedded.PaceCollector()
	if opts.NATS == "" && opts.Sync == 0 {
		embedded.SpareProcs()
	}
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

	if f.serves() {
		return serve(ctx, h, f, opts)
	}
	return runInTerminal(ctx, h, f, opts)
}

// failure ends the context of a runtime that was not told to stop.
type failure struct{ error }

// withFix adds to an error the flag that fixes it.
func withFix(err error) error {
	for cause, fix := range map[error]string{
		embedded.ErrLocked:     "choose another store with --data, or use that process: kctl ask, or --nats with its URL",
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

// runInTerminal is --prompt and --chat, which work as kctl ask and kctl chat do.
func runInTerminal(ctx context.Context, h *host.Host, f *flags, opts host.Options) error {
	d := &cli.Dialog{
		Client: h.Client(), Console: f.console, JSON: f.json,
		Server: h.URL(), Private: opts.NATS == "", Workspaces: map[string]string{},
	}
	for _, agent := range h.Specs() {
		// A template's folder depends on the session's state, which only the loop has.
		if agent.Host == opts.HostName && !strings.Contains(agent.Workspace, "{{") {
			d.Workspaces[agent.Name] = agent.Workspace
		}
	}
	if !f.chat {
		return d.Ask(ctx, f.agent, keel.Prompt{Text: f.prompt, Session: f.session})
	}
	if err := printChatHeader(h, f, opts); err != nil {
		return err
	}
	return d.Chat(ctx, f.agent, f.session)
}

// printChatHeader says what the chat's agent works with. On a shared server, that agent
// may be another runtime's.
func printChatHeader(h *host.Host, f *flags, opts host.Options) error {
	var others []string
	for _, agent := range h.Specs() {
		if agent.Name == f.agent {
			line := fmt.Sprintf("Keel %s. Model: %s. Folder: %s.", keel.Version, models(agent), folder(agent, opts.HostName))
			fmt.Fprintln(f.console.Err, cli.Palette(f.console.Colour()).Dim(text.Printable(line)))
			return nil
		}
		others = append(others, agent.Name)
	}
	if opts.NATS != "" {
		return nil
	}
	return cli.Usage(fmt.Errorf("--agent has no %q; %s", f.agent, text.Hint(f.agent, others)))
}
