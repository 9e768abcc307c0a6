package expr

import (
	"encoding/json"
	"fmt"
	"strings"
)

// Template is text with {{ … }} in it. It is safe for concurrent use.
type Template struct {
	literals []string // One more than there are expressions.
	exprs    []*Expr
}

// ParseTemplate checks a template whose expressions may use the named variables.
func ParseTemplate(source string, variables ...string) (*Template, error) {
	t := &Template{}
	for rest := source; ; {
		literal, after, opened := strings.Cut(rest, "{{")
		if t.literals = append(t.literals, literal); !opened {
			return t, nil
		}
		inside, after, closed := strings.Cut(after, "}}")
		if !closed {
			return nil, fmt.Errorf("%q has a {{ with no }}", source)
		}
		e, err := Compile(strings.TrimSpace(inside), variables...)
		if err != nil {
			return nil, err
		}
		t.exprs, rest = append(t.exprs, e), after
	}
}

// Render fills in the template: a string as it is, and any other value as JSON.
// Each goes through escape, with all that is rendered before it, so that a value
// stays text wherever it lands.
func (t *Template) Render(vars Input, escape func(before, value string) (string, error)) (string, error) {
	var out strings.Builder
	for i, e := range t.exprs {
		out.WriteString(t.literals[i])
		raw, err := e.JSON(vars)
		if err != nil {
			return "", err
		}
		value := string(raw)
		_ = json.Unmarshal(raw, &value) // Only a string is unquoted.
		if value, err = escape(out.String(), value); err != nil {
			return "", fmt.Errorf("%s: %w", e.source, err)
		}
		out.WriteString(value)
	}
	return out.String() + t.literals[len(t.exprs)], nil
}

// Text fills in the template, and escapes nothing.
func (t *Template) Text(vars Input) (string, error) {
	return t.Render(vars, func(_, value string) (string, error) { return value, nil })
}

// JSON fills in the template as a string, unless it is one whole expression,
// whose value keeps its type.
func (t *Template) JSON(vars Input) (json.RawMessage, error) {
	if len(t.exprs) == 1 && t.literals[0] == "" && t.literals[1] == "" {
		return t.exprs[0].JSON(vars)
	}
	text, err := t.Text(vars)
	return String(text), err
}
