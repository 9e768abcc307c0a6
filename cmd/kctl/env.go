package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/local"
)

// launchPatience is how long a runtime may take to open its port, so that `runtime &` can be the line before.
const launchPatience = 5 * time.Second

// environment is what other programs need to reach a runtime.
type environment struct {
	NATSURL   string `json:"NATS_URL"`
	URL       string `json:"KEEL_URL"`
	HTTPToken string `json:"KEEL_HTTP_TOKEN"`
}

func (a *app) env() *cobra.Command {
	return &cobra.Command{
		Use:   "env",
		Short: "Print the shell lines that let nats and curl reach your runtime",
		Long: `Prints shell lines that set NATS_URL (with the token), KEEL_URL and KEEL_HTTP_TOKEN, for a runtime that you
have started on this machine. It waits for one that is starting. If you have several, name one with --server.`,
		Example: `  eval "$(kctl env)"
  curl -H "Authorization: Bearer $KEEL_HTTP_TOKEN" $KEEL_URL/v1/runs`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			env, err := a.awaitEnvironment(cmd.Context())
			if err != nil {
				return err
			}
			if a.json {
				cli.PrintJSON(os.Stdout, env)
				return nil
			}
			fmt.Printf("export NATS_URL=%s\nexport KEEL_URL=%s\nexport KEEL_HTTP_TOKEN=%s\n",
				shellQuote(env.NATSURL), shellQuote(env.URL), shellQuote(env.HTTPToken))
			return nil
		},
	}
}

func shellQuote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

func (a *app) awaitEnvironment(ctx context.Context) (environment, error) {
	giveUp := time.Now().Add(launchPatience)
	for {
		runtimes, err := a.ownRuntimes(ctx)
		if err != nil && time.Now().After(giveUp) {
			return environment{}, err
		}
		if slices.ContainsFunc(runtimes, func(r local.Runtime) bool { return r.Ready }) {
			return a.environmentOf(runtimes), nil
		}
		if err := bus.Pause(ctx, 50*time.Millisecond); err != nil {
			return environment{}, err
		}
	}
}

// ownRuntimes returns the user's runtimes that are on one server: the named one, else
// the default one, else the only one that they have.
func (a *app) ownRuntimes(ctx context.Context) ([]local.Runtime, error) {
	running := local.Running()
	named := a.namedServer()
	addresses := resolve(ctx, cmp.Or(named, nats.DefaultURL))
	var chosen []local.Runtime
	var servers []string
	for _, runtime := range running {
		if slices.ContainsFunc(addresses, func(address string) bool { return local.Serves(runtime.NATS, address) }) {
			chosen = append(chosen, runtime)
		}
		if runtime.NATS != "" {
			servers = append(servers, "nats://"+dialable(runtime.NATS))
		}
	}
	servers = slices.Compact(slices.Sorted(slices.Values(servers)))
	switch {
	case len(chosen) > 0:
		return chosen, nil
	case len(running) == 0:
		return nil, fmt.Errorf("you have no runtime running on this machine; start one with \"runtime\".\n%s", anothersToken)
	case named != "":
		return nil, fmt.Errorf("you have no runtime on %s; name one with --server: %s", redact(named), strings.Join(servers, ", "))
	case len(servers) > 1 || len(servers) == 0 && len(running) > 1:
		return nil, fmt.Errorf("you have several runtimes; name one with --server: %s", strings.Join(servers, ", "))
	case len(servers) == 1:
		return slices.DeleteFunc(running, func(r local.Runtime) bool { return r.NATS == "" }), nil
	default:
		return running, nil
	}
}

// environmentOf describes runtimes that share a server, and prefers the HTTP port of the one that embeds it.
func (a *app) environmentOf(runtimes []local.Runtime) (env environment) {
	if server := runtimes[0].NATS; server != "" {
		env.NATSURL = cmp.Or(a.namedServer(), "nats://"+server) // For a server that is not Keel's, the user has the credentials.
	}
	for _, runtime := range runtimes {
		if runtime.Embedded && runtime.NATS != "" {
			server := url.URL{Scheme: "nats", Host: dialable(runtime.NATS)}
			if runtime.Token != "" {
				server.User = url.User(runtime.Token)
			}
			env.NATSURL = server.String()
		}
		if runtime.HTTP != "" && (env.URL == "" || runtime.Embedded) {
			env.URL, env.HTTPToken = "http://"+dialable(runtime.HTTP), runtime.HTTPToken
		}
	}
	return env
}

// resolve returns each IP:PORT that a list of NATS URLs names.
func resolve(ctx context.Context, urls string) (addresses []string) {
	for server := range strings.SplitSeq(urls, ",") {
		if server = strings.TrimSpace(server); !strings.Contains(server, "://") {
			server = "nats://" + server
		}
		parsed, err := url.Parse(server)
		if err != nil {
			continue
		}
		ips, _ := net.DefaultResolver.LookupHost(ctx, parsed.Hostname()) // A name with no address is no runtime's.
		for _, ip := range ips {
			addresses = append(addresses, net.JoinHostPort(ip, cmp.Or(parsed.Port(), strconv.Itoa(nats.DefaultPort))))
		}
	}
	return addresses
}

// dialable turns a listener on every address into one on loopback.
func dialable(listener string) string {
	address, err := netip.ParseAddrPort(listener)
	if err == nil && address.Addr().IsUnspecified() {
		return fmt.Sprint("127.0.0.1:", address.Port())
	}
	return listener
}
