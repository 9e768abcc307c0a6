package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamledit"
	"github.com/keel-agents/keel/internal/yamljson"
)

// Setting is a key of an agent, and its value or nil for none.
type Setting struct {
	Path  []string
	Value *yaml.Node
}

// ParseSetting reads KEY=VALUE, as in budget.dollars=2. A key that holds text takes
// the value as it is, a list may be one,two, and any other value is YAML.
func ParseSetting(written string) (s Setting, err error) {
	key, value, ok := strings.Cut(written, "=")
	if s.Path = strings.Split(key, "."); !ok || slices.Contains(s.Path, "") {
		return s, fmt.Errorf("expected KEY=VALUE, such as max_steps=20, and not %q", text.Line(written, 40))
	}
	if !utf8.ValidString(written) {
		return s, fmt.Errorf("%s is not UTF-8 text", text.Line(key, 40))
	}
	holds, err := typeAt(reflect.TypeFor[agents.Agent](), s.Path)
	if err != nil || value == "" {
		return s, err
	}
	switch isList := holds.Kind() == reflect.Slice && holds != reflect.TypeFor[json.RawMessage](); {
	case holds.Kind() == reflect.String:
		s.Value = yamledit.Text(value)
	case isList && !strings.HasPrefix(value, "["):
		s.Value = &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
		for item := range strings.SplitSeq(value, ",") {
			s.Value.Content = append(s.Value.Content, yamledit.Text(strings.TrimSpace(item)))
		}
	default:
		if s.Value, err = parse(value); err != nil {
			return s, fmt.Errorf("the value of %s is not YAML: %s", key, strings.TrimPrefix(err.Error(), "yaml: "))
		}
	}
	return s, nil
}

// typeAt returns the type of the field that a path of keys leads to, or into.
func typeAt(t reflect.Type, path []string) (reflect.Type, error) {
	if len(path) == 0 || t.Kind() != reflect.Struct {
		return t, nil
	}
	var keys []string
	for field := range t.Fields() {
		switch key, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); key {
		case "", "-":
		case path[0]:
			return typeAt(field.Type, path[1:])
		default:
			keys = append(keys, key)
		}
	}
	return nil, fmt.Errorf("unknown key %q; %s", path[0], text.Hint(path[0], keys))
}

// WrittenAgent is an agent as a config has it: no variable is expanded, and nothing is checked.
type WrittenAgent struct {
	Name string
	// JSON is an object of its keys, those from anchors included.
	JSON json.RawMessage
}

// WrittenAgents returns the agents in a config's source, in their order there.
func WrittenAgents(path, source string) ([]WrittenAgent, error) {
	root, err := parse(source)
	if err != nil {
		return nil, syntaxError(path, source, err)
	}
	d := &decoder{file: &File{path: path}}
	var all []WrittenAgent
	for _, section := range d.entries(root, "") {
		if section.key.Value != "agents" || yamljson.IsNull(section.value) {
			continue
		}
		for _, e := range d.entries(yamljson.Resolve(section.value), "agents") {
			agent := WrittenAgent{Name: e.key.Value, JSON: json.RawMessage("{}")}
			if value := yamljson.Resolve(e.value); !yamljson.IsNull(value) && d.expect(value, yaml.MappingNode, "agents."+agent.Name) {
				if agent.JSON, err = yamljson.Encode(value, nil); err != nil {
					d.fail(value, "agents."+agent.Name, err)
				}
			}
			all = append(all, agent)
		}
	}
	return all, errors.Join(d.errs...)
}
