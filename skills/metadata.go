package skills

import (
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/yamljson"
)

// portableKey is one of Keel's keys that may also be written under metadata. The Agent Skills format allows
// no other keys at the top level than its own, and only strings under metadata.
type portableKey struct {
	name string
	// isKeels reports whether a value has the shape that Keel reads, and not another client's.
	isKeels func(*yaml.Node) bool
	// yamlText matches a string that was meant as YAML, so that a mistake in it is an error. It is nil for a
	// key whose string is plain text.
	yamlText *regexp.Regexp
}

var (
	listText    = regexp.MustCompile(`^(#.*\s*)*(\[|-\s)`)
	mappingText = regexp.MustCompile(`^(#.*\s*)*([{\[]|-\s|[\w$-]+:\s)`)
	triggerText = regexp.MustCompile(`(?m)(^|[{,])[\s"'-]*(type|event|cron|patterns)["']?\s*:`)
)

var portableKeys = []portableKey{
	{"tags", isSet, listText},
	{"category", isSet, nil},
	{disableKey, isSet, nil},
	{"tools", func(n *yaml.Node) bool { return toolsOf(n) != nil }, listText},
	{"dependencies", func(n *yaml.Node) bool { return dependenciesOf(n) != nil }, listText},
	{"examples", func(n *yaml.Node) bool { return examplesOf(n) != nil }, listText},
	{"permissions", isSet, mappingText},
	{"output_schema", func(n *yaml.Node) bool { return n.Kind == yaml.MappingNode || strings.HasPrefix(textOf(n), "{") }, mappingText},
	{"trigger", func(n *yaml.Node) bool { return isKeelTrigger(n) || slices.ContainsFunc(n.Content, isKeelTrigger) }, triggerText},
}

func isSet(node *yaml.Node) bool { return len(node.Content) > 0 || textOf(node) != "" }

// withMetadata returns front matter with Keel's keys from metadata moved to the top level. One that the top
// level already has in Keel's shape stays as it is.
func withMetadata(m mapping) (mapping, error) {
	metadata := mappingOf(m.get("metadata").value)
	for _, key := range portableKeys {
		if !metadata.has(key.name) || key.isKeels(m.get(key.name).value) {
			continue
		}
		if err := metadata.checkUnique([]string{key.name}); err != nil {
			return m, err
		}
		f, err := key.read(metadata.get(key.name))
		if err != nil {
			return m, err
		}
		m = append(slices.DeleteFunc(m, func(top field) bool { return top.key == key.name }), f)
	}
	return m, nil
}

// read returns a field of metadata as if it had been written at the top level.
func (key portableKey) read(f field) (field, error) {
	written := textOf(f.value)
	switch {
	case key.yamlText != nil && key.yamlText.MatchString(written):
		value, err := parseEmbedded(f)
		if err != nil && key.name != "tags" { // Tags are also read from text that only looks like a list.
			return f, err
		}
		if err == nil {
			f.value = value
		}
	case key.name == "tools" && written != "":
		// Names between commas, or between spaces as in allowed-tools, are the natural way to write a list in
		// a string. To ignore them would leave the skill with every tool.
		f.value = &yaml.Node{Kind: yaml.SequenceNode}
		for name := range strings.FieldsSeq(strings.ReplaceAll(written, ",", " ")) {
			f.value.Content = append(f.value.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: name})
		}
	}
	return f, nil
}

// parseEmbedded parses a string of YAML. The lines of its nodes, and of an error, are those of the file.
func parseEmbedded(f field) (*yaml.Node, error) {
	inFile := func(line int) int {
		if f.value.Style == yaml.LiteralStyle { // Only a | block keeps the lines of the file.
			return f.value.Line + line
		}
		return f.line
	}
	var doc yaml.Node
	if err := yaml.Unmarshal([]byte(f.value.Value), &doc); err != nil {
		line, reason := locateError(f.value.Value, err)
		if f.value.Style == yaml.FoldedStyle {
			reason = "its lines are joined into one; begin the block with | and not >"
		}
		return nil, errorAt(inFile(line), "metadata.%s is not valid YAML: %s", f.key, reason)
	}
	if len(doc.Content) == 0 {
		return new(yaml.Node), nil
	}
	root := doc.Content[0]
	if line, err := yamljson.Check(root); err != nil {
		return nil, errorAt(inFile(line), "metadata.%s: %w", f.key, err)
	}
	renumber(root, inFile)
	return root, nil
}

func renumber(node *yaml.Node, inFile func(line int) int) {
	node.Line = inFile(node.Line)
	for _, child := range node.Content {
		renumber(child, inFile)
	}
}
