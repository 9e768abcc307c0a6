package yamledit

import (
	"cmp"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

var (
	commaAfter  = regexp.MustCompile(`^\s*,[ \t]*`)
	commaBefore = regexp.MustCompile(`,\s*$`)
)

// writer makes edits in the manner of the document around them.
type writer struct {
	source
	indent int
	// oneLine writes values in brackets and quotes.
	oneLine bool
}

// indentOf returns how far a document indents its first nested mapping.
func indentOf(root *yaml.Node) int {
	for i := 0; i < len(root.Content); i += 2 {
		if key, value := root.Content[i], root.Content[i+1]; value.Kind == yaml.MappingNode && !isFlow(value) {
			return min(max(value.Content[0].Column-key.Column, 2), 8)
		}
	}
	return 2
}

// entry returns a key and value, for a place at a column, with a comment after its first line.
func (w writer) entry(key, value *yaml.Node, column int, comment string) string {
	bare := &yaml.Node{Kind: key.Kind, Tag: key.Tag, Value: key.Value, Style: key.Style}
	if w.oneLine {
		value = onOneLine(value)
	}
	var out strings.Builder
	enc := yaml.NewEncoder(&out)
	enc.SetIndent(w.indent)
	_ = enc.Encode(&yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{bare, value}}) // What fails here fails to verify.
	lines := strings.Split(strings.TrimSuffix(out.String(), "\n"), "\n")
	for i := 1; i < len(lines); i++ {
		if lines[i] != "" {
			lines[i] = strings.Repeat(" ", column-1) + lines[i]
		}
	}
	lines[0] += comment
	return strings.Join(lines, w.newline())
}

func onOneLine(node *yaml.Node) *yaml.Node {
	flat := *node
	flat.Content = nil
	for _, child := range node.Content {
		flat.Content = append(flat.Content, onOneLine(child))
	}
	if node.Kind != yaml.ScalarNode {
		flat.Style = yaml.FlowStyle
	} else if strings.ContainsAny(node.Value, ",:?[]{}") || lineBreak.MatchString(node.Value) {
		flat.Style = yaml.DoubleQuotedStyle
	}
	return &flat
}

func (w writer) insert(mapping, key, value *yaml.Node) source {
	switch {
	case isFlow(mapping):
		at, entry := w.endOfItems(mapping), w.entry(key, value, 1, "")
		if len(mapping.Content) > 0 {
			entry = ", " + entry
		}
		if w.source[at-1] == ':' { // The last value is left out.
			entry = " " + entry
		}
		return w.splice(at, at, entry)
	case len(mapping.Content) == 0: // The document is empty, or all comments.
		entry := w.entry(key, value, 1, "") + w.newline()
		if w.lineStart(len(w.source)) < len(w.source) {
			entry = w.newline() + entry
		}
		return w.source + source(entry)
	}
	first := mapping.Content[0]
	at := w.pastComments(w.lineEnd(w.endOfItems(mapping)), first)
	edited := w.splice(at, at, w.newline()+strings.Repeat(" ", first.Column-1)+w.entry(key, value, first.Column, ""))
	if at == len(w.source) {
		edited += source(w.newline())
	}
	return edited
}

func (w writer) replace(mapping *yaml.Node, index int, value *yaml.Node) source {
	key, old := mapping.Content[index], mapping.Content[index+1]
	from, to := w.start(key), w.endOfEntry(key, old)
	if isFlow(mapping) {
		return w.splice(from, to, w.entry(key, value, 1, ""))
	}
	comment := string(w.source[to:w.lineEnd(to)])
	if to > w.lineEnd(from) {
		if first := cmp.Or(key.LineComment, old.LineComment); first != "" && !strings.HasSuffix(comment, first) {
			comment = " " + first + comment
		}
	}
	return w.splice(from, w.lineEnd(to), w.entry(key, value, key.Column, comment))
}

func (w writer) remove(mapping *yaml.Node, index int) source {
	key := mapping.Content[index]
	from, to := w.start(key), w.endOfEntry(key, mapping.Content[index+1])
	switch {
	case !isFlow(mapping):
		from, to = w.lineStart(from), w.nextLine(w.pastComments(w.lineEnd(to), key))
	case w.skip(to, commaAfter) > to:
		to = w.skip(to, commaAfter)
		if strings.TrimSpace(string(w.source[w.lineStart(from):from])) == "" && to == w.lineEnd(to) {
			from, to = w.lineStart(from), w.nextLine(to)
		}
	case index > 0:
		previous := w.endOfEntry(mapping.Content[index-2], mapping.Content[index-1])
		if between := string(w.source[previous:from]); !strings.Contains(between, "#") {
			from -= len(commaBefore.FindString(between))
		}
	}
	return w.splice(from, to, "")
}
