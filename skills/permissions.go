package skills

import (
	"cmp"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Access is what a run may do. load_skill holds a skill's declared permissions against it.
type Access struct {
	// Tools is those that the run is offered, each with its rules for approval.
	Tools []events.ToolSpec
	// Denied names the other tools that exist.
	Denied []string
	// Exec is how its commands run.
	Exec events.ExecSpec
}

// verdict is what becomes of a declared permission. Those that allow more come first.
type verdict int

const (
	granted verdict = iota
	sometimesAsks
	asks
	denied
	unknown
)

var verdictLabels = [...]string{
	granted: "Granted", sometimesAsks: "Need approval for some calls", asks: "Need approval", denied: "Denied", unknown: "Unknown here, so not granted",
}

// permissionReport tells the model which of a skill's declared permissions its run has. It is "" if the
// skill declares none.
func (ix *Index) permissionReport(declared json.RawMessage, access Access) string {
	const lineWidth = 500
	var value any
	_ = json.Unmarshal(declared, &value) // What is not JSON declares nothing.
	var byVerdict [len(verdictLabels)][]string
	for _, p := range permissionsIn("", value) {
		v := ix.judge(p, access)
		byVerdict[v] = append(byVerdict[v], p.String())
	}
	var report strings.Builder
	for v, permissions := range byVerdict {
		if len(permissions) > 0 {
			report.WriteString("\n- " + verdictLabels[v] + ": " + text.Line(strings.Join(permissions, ", "), lineWidth))
		}
	}
	if report.Len() == 0 {
		return ""
	}
	return "\n\nIt declares permissions, which grants none of them. In this run they are:" + report.String()
}

// permission is one thing that a skill says it needs, such as {filesystem, write}, {tools, refund} or {network, ""}.
type permission struct{ kind, detail string }

func (p permission) String() string { return strings.TrimSpace(p.kind + " " + p.detail) }

// kindAndDetail splits "filesystem:read", "filesystem.read" and "Bash(git *)".
var kindAndDetail = regexp.MustCompile(`^([^:.( ]+)[:.( ]*(.*?)\)?$`)

// permissionsIn flattens a declaration. No standard fixes its shape, so it takes mappings, lists and text
// between commas, at any depth. What is false, none or under deny is not asked for.
func permissionsIn(path string, value any) (all []permission) {
	add := func(written string) {
		if m := kindAndDetail.FindStringSubmatch(strings.TrimSpace(written)); m != nil && !isNo(m[2]) && !isNo(m[1]) {
			all = append(all, permission{kind: m[1], detail: m[2]})
		}
	}
	switch v := value.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(v)) {
			switch key {
			case "deny":
			case "allow":
				all = append(all, permissionsIn(path, v[key])...)
			default:
				all = append(all, permissionsIn(path+" "+key, v[key])...)
			}
		}
	case []any:
		for _, item := range v {
			all = append(all, permissionsIn(path, item)...)
		}
	case string:
		for item := range strings.SplitSeq(v, ",") {
			add(path + " " + strings.TrimSpace(item))
		}
	case bool:
		if v {
			add(path)
		}
	}
	return all
}

func isNo(word string) bool {
	return slices.Contains([]string{"none", "no", "off", "false", "deny"}, strings.ToLower(word))
}

// judge gives a permission the verdict of the tools that it takes.
func (ix *Index) judge(p permission, a Access) verdict {
	mode, _, _ := strings.Cut(strings.ToLower(p.detail), " ")
	switch strings.ToLower(p.kind) {
	case "tools", "tool":
		return a.all(p.detail)
	case "subagents":
		return a.all(events.SubagentPrefix + cmp.Or(p.detail, "*"))
	case "mcps", "mcp":
		return a.server(cmp.Or(p.detail, "*"))
	case "skills":
		if slices.ContainsFunc(ix.ids, func(id string) bool { return text.MatchesAny([]string{cmp.Or(p.detail, "*")}, id) }) {
			return granted
		}
		return denied
	case "filesystem", "files", "file", "fs":
		read, write := a.all("read_file"), a.all("write_file")
		switch mode {
		case "read", "readonly", "read-only", "read_only", "ro", "r":
			return read
		case "write", "w":
			return write
		default:
			return max(read, write)
		}
	case "read":
		return a.all("read_file")
	case "write":
		return a.all("write_file")
	case "exec", "execute", "shell", "bash", "commands", "process", "subprocess":
		return a.all("exec")
	case "network", "net", "internet", "http", "web":
		if a.Exec.Network || a.Exec.Sandbox != nil && !*a.Exec.Sandbox {
			return min(a.all("download_file"), a.all("exec"))
		}
		return a.all("download_file")
	}
	if v := a.all(p.kind); v != denied || slices.Contains(a.Denied, p.kind) {
		return v
	}
	return unknown
}

// all returns the worst verdict of the tools that match a pattern, and denied if there are none.
func (a Access) all(pattern string) verdict {
	matches := func(name string) bool { return text.MatchesAny([]string{cmp.Or(pattern, "*")}, name) }
	if slices.ContainsFunc(a.Denied, matches) {
		return denied
	}
	return a.worst(func(tool events.ToolSpec) bool { return matches(tool.Name) })
}

func (a Access) server(pattern string) verdict {
	return a.worst(func(tool events.ToolSpec) bool {
		return tool.Server != "" && text.MatchesAny([]string{pattern}, tool.Server)
	})
}

func (a Access) worst(wanted func(events.ToolSpec) bool) verdict {
	var verdicts []verdict
	for _, tool := range a.Tools {
		switch {
		case !wanted(tool):
		case slices.ContainsFunc(tool.Approve, func(rule events.Approval) bool { return strings.TrimSpace(rule.When) == "" }):
			verdicts = append(verdicts, asks)
		case len(tool.Approve) > 0:
			verdicts = append(verdicts, sometimesAsks)
		default:
			verdicts = append(verdicts, granted)
		}
	}
	if verdicts == nil {
		return denied
	}
	return slices.Max(verdicts)
}
