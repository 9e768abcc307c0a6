package main

import (
	"cmp"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/text"
)

const (
	labelWidth   = 12
	maxLineWidth = 100
)

// summary is labelled lines, wrapped to a width.
type summary struct {
	strings.Builder
	width int
}

// printSummary says what the runtime serves. It is one write, so whoever waits
// for the first line has the rest.
func printSummary(h *host.Host, f *flags, opts host.Options) {
	s := &summary{width: min(f.console.Width(), maxLineWidth)}
	s.WriteString("Keel is ready.\n")
	s.add("nats", h.URL())
	if opts.HTTP != "" {
		s.add("http", cmp.Or(h.HTTPURL(), "off, because "+opts.HTTP+" is taken; choose another address with --http"))
	}
	s.add("access", access(h, opts))
	if opts.NATS == "" {
		flushed := "flushed on every write"
		if opts.Sync > 0 {
			flushed = "flushed every " + opts.Sync.String()
		}
		s.add("store", opts.Data+", "+flushed)
	}
	s.add("config", cmp.Or(opts.Config, "none"))
	s.add("roles", strings.Join(f.roles, ", ")+", on the host "+opts.HostName)
	for _, server := range h.MCPServers() {
		s.add("mcp", cli.ServerLine(server))
	}
	for _, agent := range h.Specs() {
		s.addAgent(agent, opts.HostName)
	}
	fmt.Fprint(f.console.Out, text.Printable(s.String()))
}

func (s *summary) addAgent(agent events.AgentSpec, hostName string) {
	var tools, waiting []string
	for _, tool := range agent.Tools {
		tools = append(tools, tool.Name)
		if tool.Approve != nil {
			waiting = append(waiting, tool.Name)
		}
	}
	if tools == nil {
		tools = []string{"none (see permissions.tools)"}
	}
	fmt.Fprintf(s, "agent %s\n", agent.Name)
	s.add("model", models(agent))
	s.add("tools", tools...)
	s.add("approval", waiting...)
	s.add("folder", folder(agent, hostName))
}

// add writes a list after its label, unless it is empty. It breaks lines only between items.
func (s *summary) add(label string, items ...string) {
	if len(items) == 0 || items[0] == "" {
		return
	}
	line := fmt.Sprintf("%-*s%s", labelWidth, "  "+label, items[0])
	for _, item := range items[1:] {
		if longer := line + ", " + item; utf8.RuneCountInString(longer) < s.width {
			line = longer
		} else {
			s.WriteString(line + ",\n")
			line = strings.Repeat(" ", labelWidth) + item
		}
	}
	s.WriteString(line + "\n")
}

// access says how to get in, and never what the token is.
func access(h *host.Host, opts host.Options) string {
	embeds, servesHTTP := opts.NATS == "", h.HTTPURL() != ""
	switch {
	case embeds && h.Token() == "", servesHTTP && h.HTTPToken() == "":
		return "open to every program on this machine"
	case servesHTTP:
		return `by token; eval "$(kctl env)" sets up a shell, and kctl console a browser`
	case embeds:
		return `by token; eval "$(kctl env)" sets up a shell`
	default:
		return ""
	}
}

func models(agent events.AgentSpec) string {
	var names []string
	for _, model := range agent.Models {
		names = append(names, model.Name())
	}
	return strings.Join(names, ", then ")
}

func folder(agent events.AgentSpec, hostName string) string {
	switch {
	case agent.Workspace == "":
		return "none, so it cannot use files or commands (see workspace)"
	case agent.Host != hostName:
		return agent.Workspace + ", on the host " + agent.Host
	default:
		return agent.Workspace
	}
}
