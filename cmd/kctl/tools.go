package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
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
