package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/local"
)

const howToStart = `Start one with "runtime" (in Keel's source: go run ./cmd/runtime), or name another with --server.`

const tokenHelp = `kctl finds the token of a runtime that you started on this machine. Any other keeps its own in the file "token" of its store.`

var errNoServer = errors.New("no server answers")

// connected adapts a function that needs a client to cobra's RunE, and adds the fix to common errors.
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
	if err := cli.FromEnv(a.envFlags, os.Getenv); err != nil {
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
		return nil, fmt.Errorf("%s refused the connection; set --token, --user or --creds.\n%s", redact(url), tokenHelp)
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

// launchTimeout is how long a runtime may take to open its port, so that `runtime &` can be the line before.
const launchTimeout = 5 * time.Second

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
have started on this machine. It waits for one that is starting. If you have several, name one with --server.

NATS.js and other clients that take no token from a URL need that part of NATS_URL as their token option.

Each runtime lists its addresses and tokens in the folder keel of your config folder: ~/.config or $XDG_CONFIG_HOME on
Linux, ~/Library/Application Support on macOS, and %AppData% on Windows. kctl, runtime --nats and Go hosts look there
when they are given no token, and send one only to the address of the live runtime that it belongs to.`,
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
	deadline := time.Now().Add(launchTimeout)
	for {
		runtimes, err := a.ownRuntimes(ctx)
		if err != nil && time.Now().After(deadline) {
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
		return nil, fmt.Errorf("you have no runtime running on this machine; start one with \"runtime\".\n%s", tokenHelp)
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
		server = strings.TrimSpace(server)
		if !strings.Contains(server, "://") {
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

func (a *app) consoleLink() *cobra.Command {
	var given environment
	cmd := &cobra.Command{
		Use:   "console",
		Short: "Print a link that signs a browser in to the console, once",
		Long: `Prints a link that signs a browser in to the console. It works once, within ten minutes.
For another user's runtime, or one on another machine, give its address and its token.`,
		Example: "  kctl console\n  KEEL_HTTP_TOKEN=… kctl console --url https://keel.example.com",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			api, err := a.findAPI(cmd.Context(), given)
			if err != nil {
				return err
			}
			link, err := newLink(cmd.Context(), api)
			if err != nil {
				return err
			}
			address := api.URL + "/#code=" + url.QueryEscape(link.Code)
			if a.json {
				cli.PrintJSON(os.Stdout, map[string]string{"url": address, "expires": link.Expires.Format(time.RFC3339)})
			} else {
				fmt.Println(address)
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&given.URL, "url", "", "the `url` of the HTTP API (default $KEEL_URL, or your runtime's)")
	cmd.Flags().StringVar(&given.HTTPToken, "http-token", "", "its bearer `token` (default $KEEL_HTTP_TOKEN, or your runtime's)")
	return cmd
}

// findAPI fills in the HTTP address and token that the flags leave out.
func (a *app) findAPI(ctx context.Context, api environment) (environment, error) {
	if a.server == "" {
		api.URL = cmp.Or(api.URL, os.Getenv("KEEL_URL"))
	}
	if api.URL == "" {
		own, err := a.awaitEnvironment(ctx)
		if err == nil && own.URL == "" {
			err = errors.New("the runtime serves no HTTP; start it with --http 127.0.0.1:8420, or with another free port")
		}
		own.HTTPToken = cmp.Or(api.HTTPToken, own.HTTPToken)
		return own, err
	}
	api.URL = strings.TrimRight(api.URL, "/")
	if !strings.HasPrefix(api.URL, "http://") && !strings.HasPrefix(api.URL, "https://") {
		return api, cli.Usage(fmt.Errorf("--url takes an address such as http://127.0.0.1:8420, and not %q", redact(api.URL)))
	}
	for _, runtime := range local.Running() {
		if local.Serves(runtime.HTTP, strings.TrimPrefix(api.URL, "http://")) {
			api.HTTPToken = cmp.Or(api.HTTPToken, runtime.HTTPToken)
		}
	}
	api.HTTPToken = cmp.Or(api.HTTPToken, os.Getenv("KEEL_HTTP_TOKEN"))
	return api, nil
}

// signInLink is the response to POST /v1/console/links.
type signInLink struct {
	Code    string    `json:"code"`
	Expires time.Time `json:"expires"`
}

func newLink(ctx context.Context, api environment) (link signInLink, err error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, api.URL+"/v1/console/links", nil)
	if err != nil {
		return link, err
	}
	req.Header.Set("Authorization", "Bearer "+api.HTTPToken)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return link, fmt.Errorf("%w; start the runtime, or name another with --url", err)
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusCreated:
		return link, json.NewDecoder(io.LimitReader(resp.Body, 1<<10)).Decode(&link)
	case http.StatusUnauthorized:
		return link, fmt.Errorf("%s refused the token; set KEEL_HTTP_TOKEN.\n%s", redact(api.URL), tokenHelp)
	default:
		return link, fmt.Errorf("%s answered %s, so it is not Keel's HTTP API; name that with --url", redact(api.URL), resp.Status)
	}
}
