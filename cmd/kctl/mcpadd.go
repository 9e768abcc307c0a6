package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) mcpAdd() *cobra.Command {
	var (
		env, headers []string
		entry        json.RawMessage
	)
	cmd := &cobra.Command{
		Use:   "add NAME (-- COMMAND [ARG]... | URL | JSON)",
		Short: "Connect an MCP server, in place of any of its name",
		Long: "Connects an MCP server, in place of any of its name. A command runs where the runtime does, with no sandbox.\n" +
			"JSON is an entry as under mcp in keel.yaml. It fails if the server is down, which the runtime keeps trying.\n\n" +
			"The entry is kept in the store, and so in backups. To keep a secret out of it, write '${env:VARIABLE}' in single quotes.",
		Example: `  kctl mcp add files -- npx -y @modelcontextprotocol/server-filesystem .
  kctl mcp add tickets https://example.com/mcp --header 'Authorization: Bearer ${env:TOKEN}'
  kctl mcp add notes '{"command": "notes-mcp", "timeout": "10s"}'`,
		Args: cobra.MinimumNArgs(2),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if entry, err = mcpEntry(args[1:], env, headers); err != nil {
				return cli.Usage(err)
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ctx, cancel := context.WithTimeout(ctx, mcpTimeout)
			defer cancel()
			status, err := client.AddMCP(ctx, args[0], entry)
			if err != nil {
				return err
			}
			if a.json {
				cli.PrintJSON(os.Stdout, status)
			} else {
				fmt.Println(cli.ServerLine(status))
			}
			if status.State == events.ServerDown {
				return fmt.Errorf("the runtime keeps trying the server, until: kctl mcp remove %s", text.Line(args[0], 64))
			}
			return nil
		}),
	}
	cmd.Flags().StringArrayVarP(&env, "env", "e", nil, "a variable for the command, as `NAME=VALUE`")
	cmd.Flags().StringArrayVarP(&headers, "header", "H", nil, "a header for the URL, as `'Name: value'`")
	return cmd
}

// mcpEntry makes a server's config of the words after its name.
func mcpEntry(words, env, headers []string) (json.RawMessage, error) {
	var entry struct {
		Command string            `json:"command,omitempty"`
		Args    []string          `json:"args,omitempty"`
		Env     map[string]string `json:"env,omitempty"`
		URL     string            `json:"url,omitempty"`
		Headers map[string]string `json:"headers,omitempty"`
	}
	var err error
	switch first := strings.TrimSpace(words[0]); {
	case strings.HasPrefix(first, "{"):
		if len(words) > 1 || len(env)+len(headers) > 0 || !json.Valid([]byte(first)) {
			return nil, errors.New("an entry must be one valid JSON object, with its env or headers inside it")
		}
		return json.RawMessage(first), nil
	case strings.Contains(first, "://"):
		if len(words) > 1 || len(env) > 0 {
			return nil, errors.New("a URL takes no arguments and no --env")
		}
		entry.URL = first
		entry.Headers, err = pairs("--header", headers, ":")
	default:
		if len(headers) > 0 {
			return nil, errors.New("a command takes no --header")
		}
		entry.Command, entry.Args = words[0], words[1:]
		entry.Env, err = pairs("--env", env, "=")
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(entry)
}

// pairs splits names from values. Its error quotes neither, since they may be secrets.
func pairs(flag string, values []string, separator string) (map[string]string, error) {
	byName := map[string]string{}
	for _, pair := range values {
		name, value, found := strings.Cut(pair, separator)
		if !found || name == "" {
			return nil, fmt.Errorf("%s takes a name and a value, with %q between them", flag, separator)
		}
		byName[name] = strings.TrimLeft(value, " ")
	}
	return byName, nil
}
