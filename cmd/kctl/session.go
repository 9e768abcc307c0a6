package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// sessionCommands shares --agent, which is empty unless it is given, and --tenant and --user.
type sessionCommands struct {
	*app
	agent, as string
	caller    events.Caller
}

func (a *app) session() *cobra.Command {
	s := &sessionCommands{app: a}
	cmd := &cobra.Command{
		Use: "session", Aliases: []string{"sessions"}, Short: "List, show, copy, rewind and erase sessions",
		Example: "  kctl session list\n  kctl session show --agent support order-7\n  kctl session show --tenant acme --user ann main",
		Args:    cobra.NoArgs, RunE: s.forCaller(s.list),
	}
	cmd.PersistentFlags().StringVar(&s.agent, "agent", "", `the sessions' agent (default "default"; for list all, and for import the file's)`)
	callerFlags(cmd.PersistentFlags(), &s.caller, "the sessions are those of")
	add := func(use, short, example string, run func(context.Context, *keel.Client, []string) error) *cobra.Command {
		sub := &cobra.Command{Use: use, Short: short, Example: "  kctl session " + example, Args: cobra.ExactArgs(strings.Count(use, " ")), RunE: s.forCaller(run)}
		cmd.AddCommand(sub)
		return sub
	}
	add("list", "List sessions, the last to change first", "list --agent support", s.list)
	add("show SESSION", "List a session's turns, with input, output, usage and time", "show order-7", s.show)
	add("export SESSION", "Write a session to standard output as JSON", "export order-7 > order-7.json", s.export)
	add("import FILE", "Store an exported session; - is standard input", "import order-7.json --as copy", s.load).
		Flags().StringVar(&s.as, "as", "", "the session's `name` (default: the file's)")
	add("snapshot SESSION NAME", "Name a session as it stands now", "snapshot order-7 before-refund", s.snapshot)
	add("restore SESSION NAME", "Take a session's history and state to a snapshot", "restore order-7 before-refund", s.restore)
	add("delete SESSION", "Cancel a session's runs, and erase all that is stored of it", "delete order-7", s.erase)
	return cmd
}

// forCaller gives a command a client for the sessions of --tenant and --user.
func (s *sessionCommands) forCaller(run func(context.Context, *keel.Client, []string) error) func(*cobra.Command, []string) error {
	return s.connected(func(ctx context.Context, client *keel.Client, args []string) error {
		return run(ctx, client.For(s.caller), args)
	})
}

func (s *sessionCommands) list(ctx context.Context, client *keel.Client, _ []string) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	heading := "AGENT\tSESSION\tTURNS\tUPDATED\tACTIVE RUN\tCALLER\n"
	for info, err := range client.Sessions(ctx, s.agent) {
		if err != nil {
			return err
		}
		if s.json {
			cli.PrintJSON(os.Stdout, info)
			continue
		}
		fmt.Fprintf(table, "%s%s\t%s\t%d\t%s\t%s\t%s\n", heading, text.Line(info.Agent, 64), text.Line(info.Name, 80), info.TurnCount,
			info.Updated.Local().Format(time.DateTime), info.ActiveRun, text.Line(info.Owner.Caller().String(), 80))
		heading = ""
	}
	if heading != "" && !s.json {
		fmt.Fprintln(os.Stderr, "No sessions.")
	}
	return table.Flush()
}

func (s *sessionCommands) show(ctx context.Context, client *keel.Client, args []string) error {
	session, err := client.Session(ctx, s.agent, args[0])
	if err != nil {
		return err
	}
	if s.json {
		cli.PrintJSON(os.Stdout, session)
		return nil
	}
	fmt.Printf("session  %s\nagent    %s\n", text.Line(session.Name, 200), session.Agent)
	if caller := session.Caller().String(); caller != "" {
		fmt.Printf("caller   %s\n", text.Line(caller, 400))
	}
	if session.State != nil {
		fmt.Printf("state    %s\n", text.Line(string(session.State), 500))
	}
	for _, snapshot := range session.Snapshots {
		fmt.Printf("snapshot %s, after %s\n", text.Line(snapshot.Name, 128), text.Count(snapshot.TurnCount, "turn"))
	}
	quote := func(mark, words string) {
		for line := range strings.Lines(text.Printable(words)) {
			fmt.Println(mark, strings.TrimSuffix(line, "\n"))
		}
	}
	for i, turn := range session.Turns {
		fmt.Printf("\nturn %d  %s  %s  %s in %s: %s\n", i+1, turn.Started.Local().Format(time.DateTime), text.Line(turn.Run, 40),
			text.Line(string(turn.Status), 20), cli.Duration(turn.Ended.Sub(turn.Started)), cli.Tokens(turn.Usage))
		quote("  >", turn.Input)
		quote("   ", turn.Output)
		if turn.Cut {
			quote("   ", cli.CutLine)
		}
	}
	if session.ActiveRun != "" {
		fmt.Printf("\n%s is under way.\n", session.ActiveRun)
	}
	return nil
}

func (s *sessionCommands) export(ctx context.Context, client *keel.Client, args []string) error {
	if !s.json {
		return client.ExportSession(ctx, os.Stdout, s.agent, args[0])
	}
	var file bytes.Buffer
	err := client.ExportSession(ctx, &file, s.agent, args[0])
	if err == nil {
		cli.PrintJSON(os.Stdout, json.RawMessage(file.Bytes()))
	}
	return err
}

func (s *sessionCommands) load(ctx context.Context, client *keel.Client, args []string) error {
	var file io.Reader = os.Stdin
	if args[0] != "-" {
		opened, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer opened.Close()
		file = opened
	}
	var read meter
	stop := s.console.Progress(func() string { return "importing: " + text.Size(read.Load()) })
	info, err := client.ImportSession(ctx, io.TeeReader(file, &read), s.agent, s.as)
	stop()
	return s.done(err, "imported "+text.Count(info.TurnCount, "turn")+" for the agent "+info.Agent+" as", info.Name)
}

func (s *sessionCommands) snapshot(ctx context.Context, client *keel.Client, args []string) error {
	return s.done(client.Snapshot(ctx, s.agent, args[0], args[1]), "took a snapshot of", args[0])
}

func (s *sessionCommands) restore(ctx context.Context, client *keel.Client, args []string) error {
	return s.done(client.Restore(ctx, s.agent, args[0], args[1]), "restored", args[0])
}

func (s *sessionCommands) erase(ctx context.Context, client *keel.Client, args []string) error {
	return s.done(client.DeleteSession(ctx, s.agent, args[0]), "deleted", args[0])
}

func (s *sessionCommands) done(err error, did, session string) error {
	if err == nil {
		s.confirm(did, receipt{Name: session})
	}
	return err
}
