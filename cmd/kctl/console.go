package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/host/httpapi"
	"github.com/keel-agents/keel/internal/local"
)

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

func newLink(ctx context.Context, api environment) (link httpapi.ConsoleLink, err error) {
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
		return link, fmt.Errorf("%s refused the token; set KEEL_HTTP_TOKEN.\n%s", redact(api.URL), anothersToken)
	default:
		return link, fmt.Errorf("%s answered %s, so it is not Keel's HTTP API; name that with --url", redact(api.URL), resp.Status)
	}
}
