package skills

import (
	"encoding/json"
	"regexp"
	"sort"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/yamljson"
)

// noBreakSpace comes with text copied from a web page, and YAML takes it for a letter.
const noBreakSpace = "\u00A0"

var (
	beforeValue   = regexp.MustCompile(`(?m)(^|[:,])[- \x{A0}]+`)
	topLevelValue = regexp.MustCompile(`^([\pL\pN_][\pL\pN_. -]*):[ \t]+(\S.*)$`)
	errorPrefix   = regexp.MustCompile(`^yaml: (line \d+: )?`)
	wantsQuotes   = regexp.MustCompile(`^\s*[\w-]+:\s+([*!@&>%]|\{\{|[^"'{\[\s].*: )`)
)

// field is a key of a mapping, and its value.
type field struct {
	key   string
	line  int
	value *yaml.Node
}

// mapping is a YAML mapping, in the order in which it was written.
type mapping []field

func parseMapping(front string) (mapping, error) {
	if strings.Contains(front, noBreakSpace) {
		front = beforeValue.ReplaceAllStringFunc(front, strings.NewReplacer(noBreakSpace, " ").Replace)
	}
	var doc yaml.Node
	if yaml.Unmarshal([]byte(front), &doc) != nil {
		front = repair(front)
		if err := yaml.Unmarshal([]byte(front), &doc); err != nil {
			return nil, explain(front, err)
		}
	}
	if len(doc.Content) == 0 {
		return nil, nil
	}
	root := doc.Content[0]
	if root.Kind != yaml.MappingNode {
		return nil, errorAt(root.Line, "the front matter must be lines of key: value, with a name and a description")
	}
	if line, err := yamljson.Check(root); err != nil {
		return nil, lineError{line, err}
	}
	return mappingOf(root), nil
}

// explain finds the first line that brings on the error, since the library names
// the start of the enclosing block, or no line.
func explain(front string, cause error) error {
	lines := strings.SplitAfter(front, "\n")
	at := sort.Search(len(lines)-1, func(i int) bool {
		err := yaml.Unmarshal([]byte(strings.Join(lines[:i+1], "")), new(yaml.Node))
		return err != nil && err.Error() == cause.Error()
	})
	reason := errorPrefix.ReplaceAllString(cause.Error(), "")
	if strings.HasPrefix(strings.TrimLeft(lines[at], " "), "\t") {
		reason += "; indent with spaces, not tabs"
	} else if wantsQuotes.MatchString(lines[at]) {
		reason += "; put the value in quotes"
	}
	return errorAt(at+1, "the front matter is not valid YAML: %s", reason)
}

// repair quotes each one-line top-level value that is not YAML, such as
// "description: Use when: asked". Other clients read those as plain text.
func repair(front string) string {
	lines := strings.Split(front, "\n")
	for i, line := range lines {
		parts := topLevelValue.FindStringSubmatch(line)
		if parts == nil || continues(lines[i+1:]) || yaml.Unmarshal([]byte(line), new(yaml.Node)) == nil {
			continue
		}
		key, value := parts[1], strings.TrimSpace(parts[2])
		isAlias := strings.HasPrefix(value, "*") && strings.Contains(front, " &"+value[1:])
		// As text these would pass for another client's, and the mistake would go unseen.
		isKeels := (key == "trigger" || key == "output_schema") && strings.HasPrefix(value, "{")
		if !isAlias && !isKeels {
			lines[i] = key + ": " + strconv.Quote(value)
		}
	}
	return strings.Join(lines, "\n")
}

// continues reports whether these lines carry on the value before them.
func continues(lines []string) bool {
	for _, line := range lines {
		if trimmed := strings.TrimSpace(line); trimmed != "" && trimmed[0] != '#' {
			return strings.ContainsAny(line[:1], " \t]}")
		}
	}
	return false
}

// mappingOf is empty for any other kind of node.
func mappingOf(node *yaml.Node) (m mapping) {
	if node = yamljson.Resolve(node); node.Kind != yaml.MappingNode {
		return nil
	}
	for i := 0; i < len(node.Content); i += 2 {
		key := node.Content[i]
		m = append(m, field{key: key.Value, line: key.Line, value: yamljson.Resolve(node.Content[i+1])})
	}
	return m
}

// get returns a null if the key is absent.
func (m mapping) get(key string) field {
	for _, f := range m {
		if f.key == key {
			return f
		}
	}
	return field{key: key, value: new(yaml.Node)}
}

func (m mapping) has(key string) bool { return m.get(key).line > 0 }

func (m mapping) text(key string) string { return textOf(m.get(key).value) }

// checkUnique refuses a second use of any of the keys.
func (m mapping) checkUnique(keys []string) error {
	for _, key := range keys {
		first := m.get(key)
		for _, f := range m {
			if f.key == key && f != first {
				return errorAt(f.line, "%s is already given on line %d", key, first.line)
			}
		}
	}
	return nil
}

// textOf returns a scalar as it was written, so that 1.10 stays 1.10, and "" for all else.
func textOf(node *yaml.Node) string {
	if node = yamljson.Resolve(node); node.Kind != yaml.ScalarNode || yamljson.IsNull(node) {
		return ""
	}
	return strings.TrimSpace(node.Value)
}

// textsOf returns the scalars in a list, and whether the node is a list of nothing else.
func textsOf(node *yaml.Node) (texts []string, ok bool) {
	if node.Kind != yaml.SequenceNode {
		return nil, false
	}
	texts = []string{}
	for _, item := range node.Content {
		if s := textOf(item); s != "" {
			texts = append(texts, s)
		}
	}
	return texts, len(texts) == len(node.Content)
}

// jsonOf is nil for a null.
func jsonOf(node *yaml.Node) (json.RawMessage, error) {
	if yamljson.IsNull(node) {
		return nil, nil
	}
	return yamljson.Encode(node, nil)
}
