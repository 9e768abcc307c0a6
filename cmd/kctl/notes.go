package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) notes() *cobra.Command {
	var whose events.Caller
	printNotes := a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
		notes, err := client.For(whose).Notes(ctx)
		if err != nil {
			return err
		}
		return list[events.Note]{
			columns: []string{"ID", "CALLER", "MADE", "RUN", "TEXT"},
			none:    "There are no notes. An agent with memory: {notes: true} can make them.",
			row: func(n events.Note) []string {
				caller := cmp.Or(text.Line(n.Caller().String(), 60), "-")
				return []string{n.ID, caller, n.Time.Local().Format(time.DateOnly), n.Run, text.Line(n.Text, events.MaxNote)}
			},
		}.print(notes, a.json)
	})
	cmd := &cobra.Command{
		Use: "notes", Short: "List and remove what agents remember of users",
		Example: "  kctl notes list --tenant acme --user ann", Args: cobra.NoArgs, RunE: printNotes,
	}
	callerFlags(cmd.PersistentFlags(), &whose, "only the notes of")
	cmd.AddCommand(&cobra.Command{
		Use: "list", Short: "List notes, oldest first", Example: "  kctl notes list --tenant acme", Args: cobra.NoArgs, RunE: printNotes,
	}, &cobra.Command{
		Use: "rm ID", Short: "Remove a note", Example: "  kctl notes rm n_3kq7x2m4ab", Args: cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			err := client.For(whose).RemoveNote(ctx, args[0])
			if errors.Is(err, keel.ErrUnknownNote) {
				return fmt.Errorf("%w; kctl notes list lists them", err)
			}
			if err == nil {
				a.confirm("removed", receipt{Name: args[0]})
			}
			return err
		}),
	})
	return cmd
}
