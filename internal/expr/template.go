package expr

import (
	"bytes"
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
	rest := source
	for {
		literal, after, opened := strings.Cut(rest, "{{")
		t.literals = append(t.literals, literal)
		if !opened {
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
		value, err = escape(out.String(), value)
		if err != nil {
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

// Document is JSON whose string values are templates. It is safe for concurrent use.
type Document struct {
	literals  [][]byte // One more than there are templates.
	templates []*Template
}

// ParseDocument checks a document whose expressions may use the named variables.
func ParseDocument(source json.RawMessage, variables ...string) (*Document, error) {
	var compact bytes.Buffer
	if err := json.Compact(&compact, source); err != nil {
		return nil, err
	}
	source = compact.Bytes()
	d, dec := &Document{}, json.NewDecoder(bytes.NewReader(source))
	dec.UseNumber()
	var copied int64
	for from := int64(0); from < int64(len(source)); from = dec.InputOffset() {
		token, err := dec.Token()
		if err != nil {
			return nil, err
		}
		text, isString := token.(string)
		isKey := bytes.HasPrefix(source[dec.InputOffset():], []byte(":"))
		if !isString || isKey {
			continue
		}
		t, err := ParseTemplate(text, variables...)
		if err != nil {
			return nil, err
		}
		opens := from + int64(bytes.IndexByte(source[from:], '"'))
		d.literals, d.templates = append(d.literals, source[copied:opens]), append(d.templates, t)
		copied = dec.InputOffset()
	}
	d.literals = append(d.literals, source[copied:])
	return d, nil
}

// Render fills in each string as [Template.JSON] does.
func (d *Document) Render(vars Input) (json.RawMessage, error) {
	var out json.RawMessage
	for i, t := range d.templates {
		value, err := t.JSON(vars)
		if err != nil {
			return nil, err
		}
		out = append(append(out, d.literals[i]...), value...)
	}
	return append(out, d.literals[len(d.templates)]...), nil
}
