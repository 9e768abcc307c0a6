package loop

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// PinnedAgent is an agent as a run's first step fixed it, with its schemas and expressions
// compiled. A run obeys it to the end, whatever becomes of the config. It never changes.
type PinnedAgent struct {
	events.AgentSpec
	// Hash is the [HashSpec] that steps name it by.
	Hash      string
	workspace *expr.Template
	// prompts is System and Persona.
	prompts  [2]*expr.Prompt
	compiled map[string]compiledTool
}

type compiledTool struct {
	schema *expr.Schema
	bind   map[string]*expr.Expr
	// when has an entry for each of the tool's approval rules.
	when []*expr.Expr
	// canonical is the schema in the form in which two are compared.
	canonical string
}

// HashSpec returns the name that a run pins an agent by.
func HashSpec(spec events.AgentSpec) (string, error) {
	encoded, err := json.Marshal(spec)
	if err != nil {
		return "", fmt.Errorf("encode the agent %s: %w", spec.Name, err)
	}
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:16]), nil
}

// Compile prepares a spec for the loop. It fails if a schema, an expression or the workspace's template is invalid.
func Compile(hash string, spec events.AgentSpec) (*PinnedAgent, error) {
	workspace, err := workspaceTemplate(spec.Workspace)
	if err != nil {
		return nil, err
	}
	agent := &PinnedAgent{AgentSpec: spec, Hash: hash, workspace: workspace, compiled: map[string]compiledTool{}}
	agent.prompts = [2]*expr.Prompt{expr.ParsePrompt(spec.System, spec.CallerInPrompt), expr.ParsePrompt(spec.Persona, spec.CallerInPrompt)}
	for _, tool := range spec.Tools {
		agent.compiled[tool.Name], err = compileTool(tool)
		if err != nil {
			return nil, fmt.Errorf("the tool %s: %w", tool.Name, err)
		}
	}
	return agent, nil
}

func compileTool(tool events.ToolSpec) (c compiledTool, err error) {
	c.bind, c.when = map[string]*expr.Expr{}, make([]*expr.Expr, len(tool.Approve))
	for name, source := range tool.Bind {
		c.bind[name], err = expr.Compile(source, "state", "session", "caller")
		if err != nil {
			return c, err
		}
	}
	for i, rule := range tool.Approve {
		c.when[i], err = compileCondition(rule)
		if err != nil {
			return c, err
		}
	}
	c.canonical = string(text.CanonicalJSON(tool.Parameters))
	c.schema, err = expr.CompileSchema(tool.Parameters)
	return c, err
}

// compileCondition compiles a rule's when. It returns nil for a rule that always holds.
func compileCondition(rule events.Approval) (*expr.Expr, error) {
	if strings.TrimSpace(rule.When) == "" {
		return nil, nil
	}
	return expr.Compile(rule.When, "args", "state", "session", "caller")
}

func workspaceTemplate(source string) (*expr.Template, error) {
	return expr.ParseTemplate(source, "session", "agent", "state", "caller")
}

// CheckCondition returns the error that [Compile] would for a rule's when.
func CheckCondition(rule events.Approval) error {
	_, err := compileCondition(rule)
	return err
}

// CheckWorkspace returns the error that [Compile] would for a workspace's template.
func CheckWorkspace(source string) error {
	_, err := workspaceTemplate(source)
	return err
}

// Tool returns the tool with a name, and whether the agent may use one.
func (p *PinnedAgent) Tool(name string) (events.ToolSpec, bool) {
	i := slices.IndexFunc(p.Tools, func(t events.ToolSpec) bool { return t.Name == name })
	if i < 0 {
		return events.ToolSpec{}, false
	}
	return p.Tools[i], true
}

// Folder returns the workspace of a session that has a state, or "" if the agent has none.
// It fails if the template needs a value that the session lacks.
func (p *PinnedAgent) Folder(ref events.Ref, state json.RawMessage) (string, error) {
	session := ref.Session
	namesOwner := strings.Contains(p.Workspace, "caller.tenant") && strings.Contains(p.Workspace, "caller.user")
	if ref.Owner != (events.Owner{}) && !namesOwner {
		session += "-" + naming.Digest(ref.Tenant, ref.User) // Or two users' sessions of one name would share a folder.
	}
	vars := expr.Vars{"session": expr.String(session), "agent": expr.String(ref.Agent), "state": state, "caller": callerVar(ref.Owner)}
	return p.workspace.Render(vars, folderName)
}

func callerVar(owner events.Owner) json.RawMessage { return expr.Caller(owner.Tenant, owner.User) }

// folderName turns any text into one path element, so that no session can name another's folder or leave its own.
func folderName(_, value string) (string, error) {
	const longest = 128
	name := naming.Escape(value)
	switch {
	case name == "":
		return "", errors.New("it is empty")
	case len(name) > longest:
		return name[:longest] + "~" + naming.Digest(value), nil
	default:
		return name, nil
	}
}

// approvalFor returns the request for a call's approval, and whether a rule demands one. The first
// rule that holds gives the reason and the deadline, and all that hold must agree to Self. A condition
// that cannot be evaluated holds, and does not agree, so that a mistake lets nothing through.
func (p *PinnedAgent) approvalFor(tool events.ToolSpec, c events.ToolCall, vars expr.Vars, now time.Time) (request events.ApprovalRequested, demanded bool) {
	request = events.ApprovalRequested{CallID: c.CallID, Name: c.Name, Arguments: c.Arguments}
	for i, rule := range tool.Approve {
		reason := rule.When
		if when := p.compiled[tool.Name].when[i]; when != nil {
			holds, err := when.Bool(vars)
			if err != nil {
				reason, rule.Self = "the condition could not be evaluated: "+err.Error(), false
			} else if !holds {
				continue
			}
		}
		if demanded {
			request.Self = request.Self && (rule.Self || rule.Fallback)
			continue
		}
		request.Reason, request.Self, demanded = reason, rule.Self, true
		if rule.Timeout > 0 {
			request.Expires = now.Add(rule.Timeout)
		}
	}
	return request, demanded
}

// unwrap returns the object in arguments that a model wrote in a code fence or a string, and whether there is one.
func (p *PinnedAgent) unwrap(raw string) (json.RawMessage, bool) {
	if !p.CoerceArguments {
		return nil, false
	}
	return expr.UnwrapObject(raw)
}

// coerce corrects a model's slips in a call's arguments. That comes before middleware, so that a
// check there cannot be passed with "500" where it would have refused 500.
func (p *PinnedAgent) coerce(tool events.ToolSpec, arguments json.RawMessage) json.RawMessage {
	if !p.CoerceArguments {
		return arguments
	}
	if len(tool.Bind) > 0 {
		arguments = withoutKeys(arguments, tool.Bind)
	}
	return p.schemaOf(tool).Coerce(arguments)
}

// systemPrompt returns the agent's system prompt, or a fork's in its place, and its persona. Their
// templates read the state as the run began with it: if a tool's change altered the start of every
// later request, the provider's prompt cache would miss.
func (p *PinnedAgent) systemPrompt(s *State, history *events.View) []string {
	parts, templates := []string{p.System, p.Persona}, p.prompts
	if origin := s.Started.Origin; origin != nil && origin.System != nil {
		parts[0], templates[0] = *origin.System, expr.ParsePrompt(*origin.System, p.CallerInPrompt)
	}
	for i, part := range parts {
		if p.PromptTemplates && strings.Contains(part, "{{") {
			parts[i] = templates[i].Render(text.ApplyPatch(history.State, s.Started.State), callerVar(s.First.Owner), s.First.Session, s.First.Time)
		}
	}
	return parts
}

// finalArguments checks what the model or middleware wrote, and adds the bound arguments.
func (p *PinnedAgent) finalArguments(tool events.ToolSpec, arguments json.RawMessage, vars expr.Vars) (json.RawMessage, error) {
	if len(tool.Bind) > 0 {
		arguments = withoutKeys(arguments, tool.Bind)
	}
	compiled := p.compiled[tool.Name]
	if err := p.checkArguments(tool, arguments); err != nil {
		return nil, fmt.Errorf("invalid arguments: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(compiled.bind)) {
		value, err := compiled.bind[name].JSON(vars)
		if err != nil {
			return nil, fmt.Errorf("the session lacks what its argument %s is bound to: %w", name, err)
		}
		separator := []byte(",")
		if string(arguments) == "{}" {
			separator = nil
		}
		arguments = slices.Concat(arguments[:len(arguments)-1], separator, expr.String(name), []byte(":"), value, []byte("}"))
	}
	return arguments, nil
}

// checkArguments validates arguments that have none of the bound ones.
func (p *PinnedAgent) checkArguments(tool events.ToolSpec, arguments json.RawMessage) error {
	return errors.Join(checkKeys(json.NewDecoder(bytes.NewReader(arguments)), 0), p.schemaOf(tool).Validate(arguments))
}

// checkKeys refuses a key that comes twice, or twice but for letter case among
// the arguments themselves. A condition would read one value, and the tool might
// read the other.
func checkKeys(dec *json.Decoder, depth int) error {
	dec.UseNumber()
	open, err := dec.Token()
	if err != nil || open != json.Delim('{') && open != json.Delim('[') {
		return err
	}
	for seen := map[string]bool{}; dec.More(); {
		if open == json.Delim('{') {
			token, _ := dec.Token()
			key, _ := token.(string)
			if depth == 0 {
				key = strings.ToLower(strings.ToUpper(key))
			}
			if seen[key] {
				return fmt.Errorf("the key %q is given twice", key)
			}
			seen[key] = true
		}
		if err := checkKeys(dec, depth+1); err != nil {
			return err
		}
	}
	_, err = dec.Token()
	return err
}

// HideBound removes bound arguments from a tool's schema, so that the model is not asked for them.
func HideBound(parameters json.RawMessage, bound map[string]string) json.RawMessage {
	if len(bound) == 0 {
		return parameters
	}
	return editObject(parameters, func(key string, value json.RawMessage) json.RawMessage {
		switch key {
		case "properties":
			return withoutKeys(value, bound)
		case "required":
			var required []string
			if err := json.Unmarshal(value, &required); err == nil {
				value, _ = json.Marshal(slices.DeleteFunc(required, func(name string) bool { return bound[name] != "" }))
			}
		}
		return value
	})
}

// withoutKeys ignores letter case, as Go does when it decodes the arguments.
func withoutKeys(object json.RawMessage, bound map[string]string) json.RawMessage {
	return editObject(object, func(key string, value json.RawMessage) json.RawMessage {
		for name := range bound {
			if strings.EqualFold(name, key) {
				return nil
			}
		}
		return value
	})
}

// editObject replaces each member's value, or drops it for nil, and keeps their order.
func editObject(object json.RawMessage, edit func(key string, value json.RawMessage) json.RawMessage) json.RawMessage {
	dec := json.NewDecoder(bytes.NewReader(object))
	if open, _ := dec.Token(); open != json.Delim('{') {
		return object
	}
	var members [][]byte
	for dec.More() {
		token, _ := dec.Token()
		key, _ := token.(string)
		var value json.RawMessage
		if err := dec.Decode(&value); err != nil {
			return object
		}
		value = edit(key, value)
		if value != nil {
			members = append(members, slices.Concat(expr.String(key), []byte(":"), value))
		}
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}
