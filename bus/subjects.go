package bus

import (
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// The subjects of requests that a client sends with [Requests.Send] and a runtime serves.
const (
	// ModelCallSubject takes requests for one direct model call.
	ModelCallSubject = "keel.llm"
	// ListSkillsSubject takes a skills.ListRequest, and gives a skills.ListResponse.
	ListSkillsSubject = "keel.skills.list"
	// ShowSkillSubject takes a skill's id as plain text, and gives a skills.Skill.
	ShowSkillSubject = "keel.skills.show"
	// RefreshTriggersSubject takes the requests of [Bus.RefreshTriggers].
	RefreshTriggersSubject = "keel.triggers.refresh"
)

// The keys of the metadata in a runtime's answer to $SRV.PING.keel.
const (
	// MetadataRoles holds its roles, separated by commas.
	MetadataRoles = "roles"
	// MetadataSync holds "always" or a duration, and is set only if it embeds the server.
	MetadataSync = "sync"
	// MetadataMaxStore holds the bytes that it lets the store use, or 0 for no limit.
	MetadataMaxStore = "max_store"
)

// MCPSubject returns the subject of requests to "add" or "remove" an MCP server. An empty
// name gives the pattern for all servers.
func MCPSubject(verb, name string) string { return "keel.mcp." + verb + "." + naming.Token(name) }

// MCPLogin answers a request to log in to an MCP server.
type MCPLogin struct {
	// URL is for a person to visit.
	URL string `json:"url"`
	// ID ends the subject that takes the query of the browser's redirect: MCPSubject("redirect", ID).
	ID string `json:"id"`
}

// InstructionsSubject returns the subject on which a host serves the AGENTS.md of a workspace.
func InstructionsSubject(host string) string { return "keel.guide." + naming.Escape(host) }

// ApprovalCheckSubject returns the subject on which a host says why a tool call needs approval there.
func ApprovalCheckSubject(host string) string { return "keel.guard." + naming.Escape(host) }

// Each prefix is followed by the tokens in its comment.
const (
	promptPrefix  = "keel.prompt."  // agent, session
	askPrefix     = "keel.ask."     // agent, session
	controlPrefix = "keel.control." // agent, run, verb
	erasedPrefix  = "keel.erased."  // run
	// deletingSubject has the session in its body.
	deletingSubject = "keel.deleting"
	// logPrefix is where an event is stored. The run comes first, so that its id alone finds its log.
	logPrefix = "keel.log." // run, agent, session, type
	// publicPrefix is where the server republishes an event once it is stored.
	publicPrefix = "keel.run." // agent, session, run, type
)

// maxShortName bounds the names of agents and tools.
const maxShortName = 64

func inboxSubject(ref events.Ref) string {
	return promptPrefix + naming.Escape(ref.Agent) + "." + naming.Escape(ref.SessionKey())
}

func logSubject(e events.Event) string {
	subject := logPrefix + e.Run + "." + naming.Escape(e.Agent) + "." + naming.Escape(e.SessionKey()) + "." + string(e.Type())
	if endsWithTool(e.Type()) {
		subject += "." + safeToken(e.Tool())
	}
	return subject
}

// endsWithTool reports whether the subjects of a type of event have the tool's name as one more token.
func endsWithTool(kind events.Type) bool { return strings.HasPrefix(string(kind), "tool.") }

// safeToken makes one token of any name that a model may invent or a user may type. It
// changes the name of no real tool or run.
func safeToken(name string) string {
	if name == "" || len(name) > maxShortName {
		return "_invalid"
	}
	return naming.Escape(name)
}

// runFilter matches a run's log, and is the subject in the guard of every append. A
// replicated stream compares guards as strings, so there must be only this one spelling.
func runFilter(run string) string { return logPrefix + safeToken(run) + ".>" }

// logOf selects a run's log.
func logOf(run string) selection {
	return selection{stream: RunStream, owner: "run." + safeToken(run), filter: runFilter(run)}
}

// isType reports whether a subject of [RunStream] is that of a type of event that is not about a tool.
func isType(subject string, kind events.Type) bool { return naming.Within(subject, typeFilter(kind)) }

// typeFilter matches the logged events of one type, in all runs.
func typeFilter(kind events.Type) string { return logPrefix + "*.*.*." + string(kind) }

// chunkSubject holds the chunks that follow the event with a number.
func chunkSubject(ref events.Ref, follows int) string {
	return fmt.Sprintf("keel.chunk.%s.%s.%s.%d", ref.Run, naming.Escape(ref.Agent), naming.Escape(ref.SessionKey()), follows)
}

// liveFilter matches the republished copies of a run's events.
func liveFilter(run, rest string) string { return publicPrefix + "*.*." + run + "." + rest }

// liveSubject is where an event that is not about a tool is republished.
func liveSubject(ref events.Ref, kind events.Type) string {
	return publicPrefix + naming.Escape(ref.Agent) + "." + naming.Escape(ref.SessionKey()) + "." + ref.Run + "." + string(kind)
}

// runOf returns the run of a subject in [RunStream].
func runOf(subject string) string {
	run, _, _ := strings.Cut(strings.TrimPrefix(subject, logPrefix), ".")
	return run
}

// Logged returns the run and the type of event that a message of [RunStream] is stored under,
// without decoding it.
func Logged(msg Msg) (run string, kind events.Type) {
	run, rest, _ := strings.Cut(strings.TrimPrefix(msg.Subject, logPrefix), ".")
	_, rest, _ = strings.Cut(rest, ".") // The agent.
	_, rest, _ = strings.Cut(rest, ".") // The session.
	if strings.Count(rest, ".") > 1 {   // The tool.
		rest = rest[:strings.LastIndexByte(rest, '.')]
	}
	return run, events.Type(rest)
}

// RefOfLogged returns the run that a message of [RunStream] is stored under. It reads only
// the subject, so it works on a corrupt message too.
func RefOfLogged(msg Msg) events.Ref {
	run, rest, _ := strings.Cut(strings.TrimPrefix(msg.Subject, logPrefix), ".")
	agent, rest, _ := strings.Cut(rest, ".")
	session, _, _ := strings.Cut(rest, ".")
	return RefOfTokens(agent, session, run)
}

// RefOfTokens returns the run that three tokens of a subject or a key name. The run may be empty.
func RefOfTokens(agent, session, run string) events.Ref {
	ref := events.Ref{Agent: naming.Unescape(agent), Run: run}
	ref.Owner, ref.Session = events.ParseSessionKey(naming.Unescape(session))
	return ref
}

// StoredPattern returns the filter that finds, in its stream, what a subscriber to pattern
// receives. That is pattern itself unless it is under keel.run., which is stored in
// [RunStream] with its tokens in another order. The pattern must pass [CheckPattern].
func StoredPattern(pattern string) string {
	rest, public := strings.CutPrefix(pattern, publicPrefix)
	if !public {
		return pattern
	}
	t := strings.Split(rest, ".")
	for len(t) < 4 { // It ends in >, which must not stand for the tokens that move.
		t = slices.Insert(t, len(t)-1, "*")
	}
	return logPrefix + strings.Join(append([]string{t[2], t[0], t[1]}, t[3:]...), ".")
}

// publicSubject is where [RunStream] republishes a subject.
func publicSubject(stored string) string {
	t := strings.SplitN(strings.TrimPrefix(stored, logPrefix), ".", 4)
	if len(t) < 4 {
		return stored
	}
	return publicPrefix + strings.Join([]string{t[1], t[2], t[0], t[3]}, ".")
}
