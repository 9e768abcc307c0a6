// The kctl command sends prompts to Keel, answers approvals, and follows, replays and cancels runs.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/cli"
	"github.com/keel-agents/keel/internal/cli/console"
	"github.com/keel-agents/keel/internal/cli/dialog"
	"github.com/keel-agents/keel/internal/text"
)

const howToStart = `Start one with "runtime" (in Keel's source: go run ./cmd/runtime), or name another with --server.`

var errNoServer = errors.New("no server answers")

// app is what every command shares.
type app struct {
	console     *console.Console
	server      string
	json        bool
	credentials cli.Credentials
	twins       *pflag.FlagSet // The flags that the environment can set.
}

func main() {
	a := &app{console: console.New(), twins: pflag.NewFlagSet("", pflag.ContinueOnError)}
	root := &cobra.Command{
		Use:   "kctl",
		Short: "Send prompts to Keel, answer approvals, and follow, replay and cancel runs",
		Long: `Sends prompts to Keel, answers approvals, and follows, replays and cancels runs.

Results go to standard output, and progress to standard error.
It exits with 0 on success, 1 if a run or a request failed, and 2 on a wrong call.`,
		Example: `  kctl init                          write a starter project
  kctl ask "What files are here?"    prompt a runtime that is up
  kctl runs                          list the runs, newest first`,
	}
	a.credentials.Register(a.twins)
	flags := root.PersistentFlags()
	flags.StringVarP(&a.server, "server", "s", "", "NATS `url` (default $KEEL_NATS, $NATS_URL, or "+nats.DefaultURL+")")
	flags.BoolVar(&a.json, "json", false, "print one JSON object a line")
	flags.AddFlagSet(a.twins)
	root.AddCommand(a.ask(), a.chat(), a.runs(), a.watch(), a.replay(), a.fork(), a.retry(), a.test(), a.session(),
		a.cancel(),
		a.approvals(), a.approve(), a.deny(), a.skills(), a.triggers(), a.emit(), a.agents(), a.tools(), a.mcp(), a.llm(),
		a.doctor(), a.backup(), a.restore(), a.initProject(), a.schema())
	a.complete(root)
	os.Exit(cli.Main(root))
}

// connected makes a command of a function that needs a client.
func (a *app) connected(run func(ctx context.Context, client *keel.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		nc, err := a.connect()
		if err != nil {
			return err
		}
		defer nc.Close()
		if err := refuseNewerStore(cmd, nc); err != nil {
			return err
		}
		client, err := keel.New(nc)
		if err == nil {
			err = run(cmd.Context(), client, args)
		}
		switch {
		case errors.Is(err, keel.ErrNoStreams), errors.Is(err, keel.ErrNoRuntime):
			return fmt.Errorf("%w.\nStart one on it: runtime --nats %s", err, redact(nc.ConnectedUrl()))
		case errors.Is(err, nats.ErrNoResponders):
			return fmt.Errorf("the server at %s has no JetStream, so it is not Keel's.\n%s", redact(nc.ConnectedUrl()), howToStart)
		case errors.Is(err, keel.ErrUnknownRun) && len(args) > 0:
			return fmt.Errorf("no such run: %s; kctl runs lists them", args[0])
		}
		return err
	}
}

func (a *app) namedServer() string {
	return cmp.Or(a.server, os.Getenv("KEEL_NATS"), os.Getenv("NATS_URL"))
}

func (a *app) connect() (*nats.Conn, error) {
	if err := cli.FromEnv(a.twins, os.Getenv); err != nil {
		return nil, err
	}
	options, err := a.credentials.Options()
	if err != nil {
		return nil, err
	}
	url := cmp.Or(a.namedServer(), nats.DefaultURL)
	nc, err := nats.Connect(url, append(options,
		nats.Name("kctl"), bus.StayConnected, nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(*nats.Conn, error) { fmt.Fprintln(a.console.Log, "lost the server; waiting for it to return") }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			if !errors.Is(err, nats.ErrSlowConsumer) { // What a slow reader misses, it reads from the store.
				fmt.Fprintln(a.console.Log, err)
			}
		}))...)
	_, unreachable := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, nats.ErrAuthorization):
		return nil, fmt.Errorf("%s refused the connection; set --token, --user or --creds", redact(url))
	case errors.Is(err, nats.ErrNoServers), unreachable:
		return nil, fmt.Errorf("%w at %s.\n%s", errNoServer, redact(url), howToStart)
	case err != nil:
		return nil, fmt.Errorf("connect to %s: %s", redact(url), redact(err.Error()))
	}
	return nc, nil
}

var userInfo = regexp.MustCompile(`[^/@,\s]+@`)

func redact(urls string) string { return userInfo.ReplaceAllString(urls, "") }

func (a *app) dialog(client *keel.Client) *dialog.Dialog {
	return &dialog.Dialog{Client: client, Console: a.console, JSON: a.json, Server: redact(a.server)}
}

// receipt names what a request changed.
type receipt struct {
	Run    string `json:"run,omitempty"`
	CallID string `json:"call_id,omitempty"`
	Name   string `json:"name,omitempty"`
	OK     bool   `json:"ok"`
}

// confirm says that a request was carried out.
func (a *app) confirm(did string, r receipt) {
	if r.OK = true; a.json {
		cli.PrintJSON(a.console.Out, r)
	} else {
		fmt.Fprintln(a.console.Out, did, text.Line(r.Run+" "+r.CallID+" "+r.Name, 200))
	}
}

// printer returns the one for people, unless --json is set.
func (a *app) printer(forPeople cli.Printer) cli.Printer {
	if a.json {
		return cli.JSONLines(os.Stdout)
	}
	return forPeople
}
