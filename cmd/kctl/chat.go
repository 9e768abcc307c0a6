package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
)

func (a *app) chat() *cobra.Command {
	var agent, session string
	cmd := &cobra.Command{
		Use:   "chat",
		Short: "Hold a conversation in the terminal, approvals included",
		Long: `Holds a conversation in one session, and asks about each call that needs approval.
Ctrl-C cancels the run, and Ctrl-D or /exit leaves. Coming back to a session takes up a run that still waits.

If standard input is not a terminal, each line is a prompt, or the answer that an approval waits for.`,
		Example: `  kctl chat
  kctl chat --agent support --session order-7
  printf 'Add a README.\ny\n' | kctl chat`,
		Args: cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			return a.dialog(client).Chat(ctx, agent, session)
		}),
	}
	cmd.Flags().StringVar(&agent, "agent", keel.DefaultAgent, "the agent to talk to")
	cmd.Flags().StringVar(&session, "session", "", "the conversation to go on with (default: a new one)")
	return cmd
}
