package bus

import (
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/events"
)

// ModelCallSubject takes requests for one direct model call.
const ModelCallSubject = "keel.llm"

// MCPSubject takes requests to add or remove an MCP server. An empty name matches all.
func MCPSubject(verb, name string) string { return "keel.mcp." + verb + "." + Token(name) }

// GuideSubject takes requests for the AGENTS.md of a workspace on a host.
func GuideSubject(host string) string { return "keel.guide." + Escape(host) }

// GuardSubject takes requests for the reason that a call needs approval on a host.
func GuardSubject(host string) string { return "keel.guard." + Escape(host) }

const (
	promptPrefix  = "keel.prompt."
	askPrefix     = "keel.ask."
	controlPrefix = "keel.control."
)

// maxShortName bounds the names of agents and tools.
const maxShortName = 64

// CheckAgent says why a name cannot be an agent's.
func CheckAgent(name string) error {
	if name == "" || len(name) > maxShortName || Escape(name) != name {
		return fmt.Errorf("the agent name %q must have 1 to %d letters, digits, _ or -", name, maxShortName)
	}
	return nil
}

// Escape writes any text as one subject token or key: each byte outside
// [A-Za-z0-9_-] becomes =XX.
func Escape(name string) string {
	if !strings.ContainsFunc(name, needsEscape) {
		return name
	}
	var token strings.Builder
	for _, c := range []byte(name) {
		if needsEscape(rune(c)) {
			fmt.Fprintf(&token, "=%02X", c)
		} else {
			token.WriteByte(c)
		}
	}
	return token.String()
}

func needsEscape(c rune) bool {
	return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && c != '_' && c != '-'
}

// Unescape undoes [Escape]. What a publisher left unescaped stands for itself.
func Unescape(token string) string {
	var name strings.Builder
	for i := 0; i < len(token); i++ {
		if token[i] == '=' && i+2 < len(token) {
			if b, err := hex.DecodeString(token[i+1 : i+3]); err == nil {
				name.Write(b)
				i += 2
				continue
			}
		}
		name.WriteByte(token[i])
	}
	return name.String()
}

// Token is a name as a filter: an empty name matches all.
func Token(name string) string {
	if name == "" {
		return "*"
	}
	return Escape(name)
}

func inboxSubject(ref events.Ref) string {
	return promptPrefix + Escape(ref.Agent) + "." + Escape(ref.Session)
}

// The run comes first, so that its id alone finds its log.
func logSubject(e events.Event) string {
	subject := "keel.log." + e.Run + "." + Escape(e.Agent) + "." + Escape(e.Session) + "." + string(e.Type())
	if strings.HasPrefix(string(e.Type()), "tool.") {
		subject += "." + safeToken(e.Tool())
	}
	return subject
}

// safeToken suits any name that a model may invent, or a user type. No real tool
// or run has a name that it changes.
func safeToken(name string) string {
	if name == "" || len(name) > maxShortName {
		return "_invalid"
	}
	return Escape(name)
}

// runFilter is also the guard of every append. A replicated stream compares
// guards as strings, so there must be only this one spelling.
func runFilter(run string) string { return "keel.log." + safeToken(run) + ".>" }

func chunkSubject(ref events.Ref, follows int) string {
	return fmt.Sprintf("keel.chunk.%s.%s.%s.%d", ref.Run, Escape(ref.Agent), Escape(ref.Session), follows)
}

// liveFilter matches the public copies of a run's events.
func liveFilter(run, rest string) string { return "keel.run.*.*." + run + "." + rest }

// liveSubject is where the public copy of an event goes, unless that is about a tool.
func liveSubject(ref events.Ref, kind events.Type) string {
	return "keel.run." + Escape(ref.Agent) + "." + Escape(ref.Session) + "." + ref.Run + "." + string(kind)
}

// runOf returns the run of a subject in KEEL_RUNS.
func runOf(subject string) string {
	run, _, _ := strings.Cut(strings.TrimPrefix(subject, "keel.log."), ".")
	return run
}
