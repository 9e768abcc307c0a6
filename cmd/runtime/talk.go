package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/cli/dialog"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/text"
)

// talk does as kctl ask or kctl chat would.
func talk(ctx context.Context, h *host.Host, f *flags, opts host.Options) error {
	d := &dialog.Dialog{
		Client: h.Client(), Console: f.console, JSON: f.json,
		Server: h.URL(), Private: opts.NATS == "", Workspaces: map[string]string{},
	}
	for _, agent := range h.Specs() {
		// A template's folder depends on the session's state, which only the loop has.
		if agent.Host == opts.HostName && !strings.Contains(agent.Workspace, "{{") {
			d.Workspaces[agent.Name] = agent.Workspace
		}
	}
	if !f.chat {
		return d.Ask(ctx, f.agent, keel.Prompt{Text: f.prompt, Session: f.session})
	}
	if err := introduce(h, f, opts); err != nil {
		return err
	}
	return d.Chat(ctx, f.agent, f.session)
}

// introduce says what the chat's agent works with. On a shared server, that agent
// may be another runtime's.
func introduce(h *host.Host, f *flags, opts host.Options) error {
	var others []string
	for _, agent := range h.Specs() {
		if agent.Name == f.agent {
			line := fmt.Sprintf("Keel %s. Model: %s. Folder: %s.", keel.Version, models(agent), folder(agent, opts.HostName))
			fmt.Fprintln(f.console.Err, cli.Palette(f.console.Colour()).Dim(text.Printable(line)))
			return nil
		}
		others = append(others, agent.Name)
	}
	if opts.NATS != "" {
		return nil
	}
	return cli.Usage(fmt.Errorf("--agent has no %q; %s", f.agent, text.Hint(f.agent, others)))
}
