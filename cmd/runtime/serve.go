package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/text"
)

// serve runs until a signal, or until the host fails.
func serve(ctx context.Context, h *host.Host, f *flags, opts host.Options) error {
	probes, stopProbes, err := serveProbes(f.http, h)
	if err != nil {
		return err
	}
	defer stopProbes()
	printSummary(h, f, opts, probes)

	<-ctx.Done()
	if failed, ok := errors.AsType[failure](context.Cause(ctx)); ok {
		return failed
	}
	opts.Logger.Info("stopping once the tools that cannot run twice have finished; signal again to stop now")
	return nil
}

func printSummary(h *host.Host, f *flags, opts host.Options, probes string) {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer w.Flush()
	fmt.Fprintf(w, "Keel is ready.\n  nats\t%s\n", h.URL())
	if probes != "" {
		fmt.Fprintf(w, "  http\t%s\n", probes)
	}
	if opts.NATS == "" {
		flushed := "flushed on every write"
		if opts.Sync > 0 {
			flushed = "flushed every " + opts.Sync.String()
		}
		fmt.Fprintf(w, "  store\t%s, %s\n", opts.Data, flushed)
	}
	fmt.Fprintf(w, "  config\t%s\n", cmp.Or(opts.Config, "none"))
	fmt.Fprintf(w, "  roles\t%s, on the host %s\n", strings.Join(f.roles, ", "), opts.HostName)
	for _, server := range h.MCPServers() {
		fmt.Fprintf(w, "  mcp\t%s\n", text.Line(fmt.Sprintf("%s is %s, with %d tools. %s", server.Name, server.State, len(server.Tools), server.Error), 300))
	}
	for _, agent := range h.Agents() {
		fmt.Fprintf(w, "agent %s\n", agent.Name)
		fmt.Fprintf(w, "  model\t%s\n", join(agent.Models, events.ModelSpec.Name, ", then "))
		fmt.Fprintf(w, "  tools\t%s\n", cmp.Or(join(agent.Tools, toolName, ", "), "none (see permissions.tools)"))
		if waiting := slices.DeleteFunc(slices.Clone(agent.Tools), func(t events.ToolSpec) bool { return t.Approve == nil }); len(waiting) > 0 {
			fmt.Fprintf(w, "  approval\t%s\n", join(waiting, toolName, ", "))
		}
		fmt.Fprintf(w, "  folder\t%s, on the host %s\n", agent.Workspace, agent.Host)
	}
}

func toolName(t events.ToolSpec) string { return t.Name }

func join[T any](items []T, name func(T) string, separator string) string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = name(item)
	}
	return strings.Join(names, separator)
}
