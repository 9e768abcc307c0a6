package main

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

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
		Short:   "List, add and remove MCP servers",
		Example: "  kctl mcp\n  kctl mcp add files -- npx -y @modelcontextprotocol/server-filesystem .\n  kctl mcp remove files",
		Args:    cobra.NoArgs,
		RunE:    status,
	}
	cmd.AddCommand(a.mcpAdd(), a.mcpRemove(), &cobra.Command{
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
