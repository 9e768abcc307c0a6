package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) tools() *cobra.Command {
	var agent string
	cmd := &cobra.Command{
		Use:     "tools",
		Short:   "List the tools that the live processes serve",
		Example: "  kctl tools\n  kctl tools --agent support --json",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			tools, err := client.Tools(ctx)
			if err != nil {
				return err
			}
			none := "No process serves a tool."
			if agent != "" {
				tools = slices.DeleteFunc(tools, func(t keel.Tool) bool { return !slices.Contains(t.Agents, agent) })
				none = "No agent of that name may use a tool; see its permissions."
			}
			return list[keel.Tool]{columns: []string{"TOOL", "HOSTS", "AGENTS", "DESCRIPTION"}, row: toolRow, none: none}.print(tools, a.json)
		}),
	}
	cmd.Flags().StringVar(&agent, "agent", "", "only the tools that this agent may use")
	return cmd
}

func toolRow(t keel.Tool) []string {
	return []string{text.Line(t.Name, 64), cell(t.Hosts, 40), cell(t.Agents, 40), text.Line(t.Description, 70)}
}

// mcpTimeout leaves room for the runtime's own wait for a server.
const mcpTimeout = time.Minute

func (a *app) mcp() *cobra.Command {
	status := a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
		servers, err := client.MCPServers(ctx)
		if err != nil {
			return err
		}
		return list[keel.MCPServer]{
			columns: []string{"SERVER", "HOST", "STATE", "TRANSPORT", "TOOLS", "RESTARTS", "LAST ERROR"},
			row:     serverRow,
			none:    "No MCP servers; kctl mcp add connects one.",
		}.print(servers, a.json)
	})
	cmd := &cobra.Command{
		Use:     "mcp",
		Short:   "List, add, remove and log in to MCP servers",
		Example: "  kctl mcp\n  kctl mcp add files -- npx -y @modelcontextprotocol/server-filesystem .\n  kctl mcp remove files",
		Args:    cobra.NoArgs,
		RunE:    status,
	}
	cmd.AddCommand(a.mcpAdd(), a.mcpRemove(), a.mcpLogin(), a.mcpLogout(), &cobra.Command{
		Use:     "list",
		Aliases: []string{"status"},
		Short:   "Show how each MCP server stands",
		Example: "  kctl mcp list --json",
		Args:    cobra.NoArgs,
		RunE:    status,
	})
	return cmd
}

func serverRow(s keel.MCPServer) []string {
	return []string{
		text.Line(s.Name, 64), text.Line(s.Host, 64), text.Line(string(s.State), 20), text.Line(s.Transport, 20),
		strconv.Itoa(len(s.Tools)), strconv.Itoa(s.Restarts), cmp.Or(text.Line(s.Error, 200), "-"),
	}
}

func (a *app) mcpRemove() *cobra.Command {
	return &cobra.Command{
		Use:     "remove NAME",
		Short:   "Disconnect an MCP server, and end its processes",
		Long:    "Disconnects an MCP server, and ends its processes. One from keel.yaml stays off until its entry there is edited.",
		Example: "  kctl mcp remove files",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ctx, cancel := context.WithTimeout(ctx, mcpTimeout)
			defer cancel()
			if err := client.RemoveMCP(ctx, args[0]); err != nil {
				return err
			}
			a.confirm("removed", receipt{Name: args[0]})
			return nil
		}),
	}
}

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
			entry, err = mcpEntry(args[1:], env, headers)
			if err != nil {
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
