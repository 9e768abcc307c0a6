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

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/local"
)

const howToStart = `Start one with "runtime" (in Keel's source: go run ./cmd/runtime), or name another with --server.`

const anothersToken = `kctl finds the token of a runtime that you started on this machine. Any other keeps its own in the file "token" of its store.`

var errNoServer = errors.New("no server answers")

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
			err = run(chain.With(cmd.Context(), chain.Parse(os.Getenv(chain.Variable))), client, args)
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
	nc, err := local.Connect(url, append(options,
		nats.Name("kctl"), bus.StayConnected, nats.IgnoreAuthErrorAbort(), nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(*nats.Conn, error) { fmt.Fprintln(a.console.Log, "lost the server; waiting for it to return") }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			if !errors.Is(err, nats.ErrSlowConsumer) { // What a slow reader misses, it reads from the store.
				fmt.Fprintln(a.console.Log, err)
			}
		}))...)
	_, unreachable := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, local.ErrBadURL):
		return nil, err
	case errors.Is(err, nats.ErrAuthorization) && url == os.Getenv("NATS_URL") && url != redact(url):
		return nil, fmt.Errorf(`%s refused the credentials in NATS_URL; correct them, or for your own runtime run: eval "$(kctl env)"`, redact(url))
	case errors.Is(err, nats.ErrAuthorization):
		return nil, fmt.Errorf("%s refused the connection; set --token, --user or --creds.\n%s", redact(url), anothersToken)
	case errors.Is(err, nats.ErrNoServers), unreachable:
		return nil, fmt.Errorf("%w at %s.\n%s", errNoServer, redact(url), howToStart)
	case err != nil:
		return nil, fmt.Errorf("connect to %s: %s", redact(url), redact(err.Error()))
	}
	return nc, nil
}

var userInfo = regexp.MustCompile(`[^/@,\s]+@`)

func redact(urls string) string { return userInfo.ReplaceAllString(urls, "") }

// refuseNewerStore stops a command that would misread the store. Any other fault is the command's to explain.
func refuseNewerStore(cmd *cobra.Command, nc *nats.Conn) error {
	// These only publish, which may be all that their user is allowed.
	if detach, _ := cmd.Flags().GetBool("detach"); cmd.Name() == "emit" || cmd.Name() == "ask" && detach {
		return nil
	}
	b, err := bus.New(nc)
	if err != nil {
		return err
	}
	if err := b.Store.CheckFormat(cmd.Context()); errors.Is(err, bus.ErrNewerFormat) {
		return err
	}
	return nil
}
