package main

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/listing"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

const (
	// completionTimeout is how long Tab may hold up a shell.
	completionTimeout = 3 * time.Second
	maxCompletions    = 50
)

// plainName needs no quoting in any shell. Others are not offered, since anyone who can prompt can name a session.
var plainName = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.:/-]*$`)

// candidate is a completion, and a few words about it.
type candidate struct{ name, about string }

// lookup finds candidates on the server.
type lookup func(ctx context.Context, client *keel.Client, cmd *cobra.Command) ([]candidate, error)

// complete sets up completion for a tree of commands, by their flags' names and their first argument's.
func (a *app) complete(cmd *cobra.Command) {
	for name, complete := range map[string]cobra.CompletionFunc{
		"agent":   a.fromServer(agentCandidates),
		"run":     a.fromServer(runCandidates),
		"session": a.fromServer(sessionCandidates),
		"sort":    cli.Choices(listing.SortNames()...),
		"status":  cli.Choices(listing.StatusNames()...),
		"trigger": cli.Choices(skills.TriggerTypes()...),
	} {
		if cmd.LocalFlags().Lookup(name) != nil {
			_ = cmd.RegisterFlagCompletionFunc(name, complete) // It fails only for a flag that is missing, or has one.
		}
	}
	cmd.ValidArgsFunction = a.completeArgs(cmd)
	for _, sub := range cmd.Commands() {
		a.complete(sub)
	}
}

func (a *app) completeArgs(cmd *cobra.Command) cobra.CompletionFunc {
	first := append(strings.Fields(cmd.Use), "")[1]
	var complete cobra.CompletionFunc
	switch kind, path := strings.Trim(first, "[]."), cmd.CommandPath(); {
	case kind == "FILE":
		return nil
	case kind == "DIR":
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	case path == "kctl approve", path == "kctl deny":
		complete = a.fromServer(approvalCandidates)
	case path == "kctl answer":
		complete = a.fromServer(unansweredCandidates)
	case kind == "RUN":
		complete = a.fromServer(runCandidates)
	case kind == "SESSION":
		complete = a.fromServer(sessionCandidates)
	case kind == "ID" && cmd.Parent().Name() == "triggers":
		complete = a.fromServer(triggerCandidates)
	case kind == "ID" && cmd.Parent().Name() == "skills":
		complete = a.fromServer(skillCandidates)
	case path == "kctl mcp remove", path == "kctl mcp login", path == "kctl mcp logout":
		complete = a.fromServer(serverCandidates)
	case kind == "NAME" && cmd.Parent().Name() == "agents" && cmd.Name() != "add":
		complete = configuredAgents
	default:
		return cobra.NoFileCompletions
	}
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 && !strings.Contains(first, "...") {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd, args, typed)
	}
}

// fromServer offers nothing if the server is away or slow.
func (a *app) fromServer(find lookup) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (found []string, _ cobra.ShellCompDirective) {
		_ = a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			ctx, cancel := context.WithTimeout(ctx, completionTimeout)
			defer cancel()
			candidates, err := find(ctx, client, cmd)
			for _, o := range candidates {
				if strings.HasPrefix(o.name, typed) && plainName.MatchString(o.name) && !slices.Contains(args, o.name) {
					found = append(found, cobra.CompletionWithDesc(o.name, text.Line(o.about, 60)))
				}
			}
			return err
		})(cmd, nil)
		return found, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveKeepOrder
	}
}

func candidatesOf[T any](items []T, describe func(T) candidate) (candidates []candidate) {
	for _, item := range items {
		candidates = append(candidates, describe(item))
	}
	return candidates
}

func agentCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) ([]candidate, error) {
	all, err := client.Agents(ctx)
	return candidatesOf(all, func(a keel.Agent) candidate { return candidate{name: a.Name} }), err
}

// configuredAgents completes from the config, which is what kctl agents edits.
func configuredAgents(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	_, all, _ := (&agentsFile{path: cmd.Flag("config").Value.String()}).read() // A broken one offers what it can.
	for _, agent := range all {
		if plainName.MatchString(agent.Name) {
			names = append(names, agent.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func serverCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) ([]candidate, error) {
	all, err := client.MCPServers(ctx)
	return candidatesOf(all, func(s keel.MCPServer) candidate { return candidate{s.Name, string(s.State)} }), err
}

func approvalCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) (candidates []candidate, _ error) {
	for a, err := range client.Approvals(ctx, keel.ApprovalFilter{}) {
		if err != nil || len(candidates) == maxCompletions {
			return candidates, err
		}
		candidates = append(candidates, candidate{a.Run, a.Agent + " asks to run " + a.Name})
	}
	return candidates, nil
}

func unansweredCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) ([]candidate, error) {
	waiting, _, err := firstCalls(client.Unanswered(ctx, keel.ApprovalFilter{}), maxCompletions)
	return candidatesOf(waiting, func(w keel.Unanswered) candidate { return candidate{w.Run, w.Name + " " + briefRequest(w)} }), err
}

func triggerCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) ([]candidate, error) {
	all, err := client.Triggers(ctx)
	return candidatesOf(all, func(t keel.Trigger) candidate { return candidate{t.ID, t.Subject + t.Cron} }), err
}

func skillCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) ([]candidate, error) {
	all, err := client.Skills(ctx, skills.Query{})
	return candidatesOf(all, func(s skills.Skill) candidate { return candidate{s.ID, s.Description} }), err
}

func runCandidates(ctx context.Context, client *keel.Client, _ *cobra.Command) (candidates []candidate, _ error) {
	for run, err := range client.Runs(ctx, keel.Filter{Brief: true}) {
		if err != nil || len(candidates) == maxCompletions {
			return candidates, err
		}
		candidates = append(candidates, candidate{run.ID, string(run.Status) + ": " + run.Input})
	}
	return candidates, nil
}

func sessionCandidates(ctx context.Context, client *keel.Client, cmd *cobra.Command) (candidates []candidate, _ error) {
	agent, _ := cmd.Flags().GetString("agent") // Without the flag, it is any agent.
	for session, err := range client.Sessions(ctx, agent) {
		if err != nil || len(candidates) == maxCompletions {
			return candidates, err
		}
		candidates = append(candidates, candidate{session.Name, session.Agent})
	}
	return candidates, nil
}
