package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// loginTimeout is as long as the runtime waits for the browser.
const loginTimeout = 10 * time.Minute

func (a *app) mcpLogin() *cobra.Command {
	var port uint16
	cmd := &cobra.Command{
		Use:   "login NAME",
		Short: "Log in to a remote MCP server, in the browser",
		Long: `Prints a link that logs every runtime in to a remote MCP server with OAuth, and waits for the browser to come back.
Run it on the machine that has the browser. The runtimes keep the tokens and refresh them.`,
		Example: "  kctl mcp login tickets\n  kctl mcp login tickets --port 8976",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ctx, cancel := context.WithTimeoutCause(ctx, loginTimeout, errors.New("the browser did not come back within ten minutes"))
			defer cancel()
			listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:"+strconv.Itoa(int(port)))
			if err != nil {
				return fmt.Errorf("%w; name another with --port", err)
			}
			defer listener.Close()
			redirectURL := "http://" + listener.Addr().String() + "/callback"
			status, err := client.LoginMCP(ctx, args[0], redirectURL, func(ctx context.Context, link string) (url.Values, error) {
				fmt.Fprintf(os.Stderr, "To log in, open this in a browser on this machine:\n\n  %s\n\n", text.Printable(link))
				return awaitRedirect(ctx, listener, link)
			})
			if err != nil {
				return err
			}
			if a.json {
				cli.PrintJSON(os.Stdout, status)
			} else {
				fmt.Println(cli.ServerLine(status))
			}
			if status.State == events.ServerDown {
				return errors.New("the login is stored, but the server is down")
			}
			return nil
		}),
	}
	cmd.Flags().Uint16Var(&port, "port", 0, "the `port` of http://127.0.0.1:PORT/callback, for a client that was registered with one (default any)")
	return cmd
}

// awaitRedirect returns the query with which the browser comes back from link. It ignores a request with
// another state, so that neither a stale tab nor another page can end the login.
func awaitRedirect(ctx context.Context, listener net.Listener, link string) (url.Values, error) {
	authorization, err := url.Parse(link)
	if err != nil {
		return nil, err
	}
	redirects := make(chan url.Values, 1)
	server := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		query := req.URL.Query()
		if query.Get("state") != authorization.Query().Get("state") {
			http.Error(w, "This is not the login that kctl is waiting for.", http.StatusBadRequest)
			return
		}
		fmt.Fprintln(w, "You can close this page. The terminal shows how the login went.")
		select {
		case redirects <- query:
		default:
		}
	})}
	go func() { _ = server.Serve(listener) }() // It ends with the shutdown.
	defer func() {
		ctx, cancel := context.WithTimeout(ctx, time.Second) // A browser may hold a spare connection open.
		defer cancel()
		_ = server.Shutdown(ctx)
	}()
	select {
	case query := <-redirects:
		return query, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (a *app) mcpLogout() *cobra.Command {
	return &cobra.Command{
		Use:     "logout NAME",
		Short:   "Have the runtimes forget their login to an MCP server",
		Example: "  kctl mcp logout tickets",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ctx, cancel := context.WithTimeout(ctx, mcpTimeout)
			defer cancel()
			if err := client.LogoutMCP(ctx, args[0]); err != nil {
				return err
			}
			a.confirm("logged out of", receipt{Name: args[0]})
			return nil
		}),
	}
}
