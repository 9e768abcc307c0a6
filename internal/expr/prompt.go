package expr

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"cel.dev/cel-go/cel"

	"github.com/keel-agents/keel/internal/text"
)

const (
	// maxPromptExprBytes bounds the search for the }} of a {{ that may be only text.
	maxPromptExprBytes = 1000
	// maxPromptValueBytes keeps a large state from making every request of a session too long.
	maxPromptValueBytes = 16 << 10
)

var (
	// promptVariables has types, so that another language's {{ session.user }} or {{ run.id }} does not compile.
	promptVariables = map[string]*cel.Type{"state": cel.DynType, "session": cel.StringType, "run.started": cel.StringType}
	// mentionsCaller leaves another language's {{ caller }} or {{ caller.name }} as text.
	mentionsCaller = regexp.MustCompile(`\bcaller\.\??(tenant|user)\b`)
	// mentionsVariable saves compiling most of what is only text.
	mentionsVariable = regexp.MustCompile(`\b(state|session|run)\b`)
	placeholder      = regexp.MustCompile(`\{\{\s*(\w+)\s*\}\}`)
)

// Prompt is a system prompt. It differs from a [Template] in that prompts quote JSON and other
// template languages: a {{ … }} is an expression only if it is valid CEL that reads state, session,
// run.started, caller.tenant or caller.user, or is {{ "{{" }}. All else is text.
// It is safe for concurrent use.
//
// Replays depend on what it renders: a new rule needs a new field in the pinned agent.
type Prompt struct {
	literals []string // One more than there are expressions.
	exprs    []*Expr
}

// ParsePrompt finds the expressions in a prompt. Without withCaller, those that read caller are
// text, as they were in older runs.
func ParsePrompt(source string, withCaller bool) *Prompt {
	// In "{{city}}, {{state}}" the word is a sample's, and must not show the model all of the session's state.
	hasSamples := slices.ContainsFunc(placeholder.FindAllStringSubmatch(source, -1), func(m []string) bool { return promptVariables[m[1]] == nil })
	p, copied := &Prompt{}, 0
	for at := 0; at < len(source); at++ {
		if !strings.HasPrefix(source[at:], "{{") {
			continue
		}
		inside, _, closed := strings.Cut(text.Prefix(source[at+2:], maxPromptExprBytes), "}}")
		written := strings.TrimSpace(inside)
		if !closed || hasSamples && written == "state" {
			continue
		}
		if e := compileInPrompt(written, withCaller); e != nil {
			p.literals, p.exprs = append(p.literals, source[copied:at]), append(p.exprs, e)
			copied = at + len("{{") + len(inside) + len("}}")
			at = copied - 1
		}
	}
	p.literals = append(p.literals, source[copied:])
	return p
}

// compileInPrompt returns nil for what is only text.
func compileInPrompt(source string, withCaller bool) *Expr {
	isEscape := source == `"{{"` || source == `'{{'`
	isGoTemplate := strings.HasPrefix(source, ".") // CEL too would read .state.
	readsCaller := withCaller && mentionsCaller.MatchString(source)
	if isGoTemplate || !isEscape && !readsCaller && !mentionsVariable.MatchString(source) {
		return nil
	}
	variables := promptVariables
	if readsCaller {
		variables = maps.Clone(variables)
		variables["caller"] = cel.MapType(cel.StringType, cel.StringType)
	}
	ast, env, err := check(source, variables)
	if err != nil || !isEscape && !readsAny(ast, variables) {
		return nil
	}
	e, _ := newExpr(source, ast, env) // It is nil with an error.
	return e
}

func readsAny(ast *cel.Ast, variables map[string]*cel.Type) bool {
	for _, reference := range ast.NativeRep().ReferenceMap() {
		if variables[reference.Name] != nil {
			return true
		}
	}
	return false
}

// Render fills in the prompt: a string as it is, and any other value as JSON. run.started is the
// date in UTC, without the time, so that a provider's cache of the prompt lasts the day. Null, and an
// expression that fails, as for a key that the state lacks, give no text: an error would fail every
// run of the session.
func (p *Prompt) Render(state, caller json.RawMessage, session string, started time.Time) string {
	if len(p.exprs) == 0 {
		return p.literals[0]
	}
	scope := Vars{"state": state, "caller": caller, "session": String(session), "run.started": String(started.UTC().Format(time.DateOnly))}.scope()
	var out strings.Builder
	for i, e := range p.exprs {
		out.WriteString(p.literals[i])
		raw, err := e.JSON(scope)
		if err != nil || string(raw) == "null" {
			continue
		}
		value := string(raw)
		_ = json.Unmarshal(raw, &value) // Only a string is unquoted.
		out.WriteString(text.Cut(value, maxPromptValueBytes))
	}
	return out.String() + p.literals[len(p.exprs)]
}
