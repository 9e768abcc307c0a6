package config

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// This file changes one entry of a YAML document, and leaves every other byte as it was.
// Encoding the library's tree again would drop blank lines and realign comments. So an edit
// is spliced into the text, and the result is parsed to verify that it means what it should.

// errNoKey means that a document does not have a key.
var errNoKey = errors.New("no such key")

// setKey returns a document with a value under a path of keys, which it adds as needed.
func setKey(document string, path []string, value *yaml.Node) (string, error) {
	edited, err := trySet(document, path, value, false)
	if err != nil {
		// A block of several lines would swallow an indented comment below it. One line cannot.
		return trySet(document, path, value, true)
	}
	return edited, nil
}

func trySet(document string, path []string, value *yaml.Node, oneLine bool) (string, error) {
	p, err := locate(document, path)
	if err != nil {
		return "", err
	}
	for _, key := range slices.Backward(path[p.depth+1:]) {
		value = &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{stringNode(key), value}}
	}
	w := yamlWriter{yamlText: p.text, indent: indentOf(p.root), oneLine: oneLine || isFlow(p.mapping)}
	if p.index < 0 {
		key := stringNode(path[p.depth])
		edited := w.insert(p.mapping, key, value)
		p.mapping.Content = append(p.mapping.Content, key, value)
		return p.verify(edited, path)
	}
	anchored := *value
	anchored.Anchor = p.value().Anchor
	edited := w.replace(p.mapping, p.index, &anchored)
	p.mapping.Content[p.index+1] = &anchored
	return p.verify(edited, path)
}

// deleteKey returns a document without the entry at a path. Comments above it stay.
func deleteKey(document string, path []string) (string, error) {
	p, err := locateEntry(document, path)
	if err != nil {
		return "", err
	}
	edited := yamlWriter{yamlText: p.text}.remove(p.mapping, p.index)
	p.mapping.Content = slices.Delete(p.mapping.Content, p.index, p.index+2)
	return p.verify(edited, path)
}

// excerpt returns the entry at a path as it is written, without its indentation.
func excerpt(document string, path []string) (string, error) {
	p, err := locateEntry(document, path)
	if err != nil {
		return "", err
	}
	key := p.mapping.Content[p.index]
	end := p.text.endOfEntry(key, p.value())
	if !isFlow(p.mapping) {
		end = p.text.pastComments(p.text.lineEnd(end), key)
	}
	lines := lineBreak.Split(document[p.text.start(key):end], -1)
	for i, line := range lines {
		lines[i] = strings.TrimPrefix(line, strings.Repeat(" ", key.Column-1))
	}
	return strings.Join(lines, "\n"), nil
}

// stringNode returns a node that is a string, whatever it looks like.
func stringNode(value string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value}
	// White space at either end would be invisible in a block of text.
	if strings.TrimSpace(value) != strings.TrimSuffix(value, "\n") || value == "\n" {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

// location is as far as a document has a path: the mapping for path[depth], and the
// index of that key in it, or -1.
type location struct {
	text          yamlText
	root, mapping *yaml.Node
	depth, index  int
}

func (p location) value() *yaml.Node { return p.mapping.Content[p.index+1] }

func parseMapping(document string) (*yaml.Node, error) {
	var doc yaml.Node
	if err := yaml.Unmarshal([]byte(document), &doc); err != nil {
		return nil, err
	}
	if len(doc.Content) == 0 || doc.Content[0].ShortTag() == "!!null" {
		return &yaml.Node{Kind: yaml.MappingNode}, nil
	}
	if doc.Content[0].Kind != yaml.MappingNode {
		return nil, errors.New("expected keys with values")
	}
	return doc.Content[0], nil
}

// locate follows a path as far as the document has it. It refuses to go through an alias,
// since an edit there would also change the other users of its anchor.
func locate(document string, path []string) (location, error) {
	root, err := parseMapping(document)
	if err != nil {
		return location{}, err
	}
	p := location{text: yamlText(document), root: root, mapping: root}
	for {
		p.index = indexOf(p.mapping, path[p.depth])
		here := strings.Join(path[:p.depth+1], ".")
		switch {
		case p.depth == len(path)-1:
			return p, nil
		case p.index < 0 && inherits(p.mapping, path[p.depth]), p.index >= 0 && p.value().Kind == yaml.AliasNode:
			return p, fmt.Errorf("%s comes from an anchor; set the whole of it, or change it at the anchor", here)
		case p.index < 0 || p.value().ShortTag() == "!!null":
			return p, nil
		case p.value().Kind != yaml.MappingNode:
			return p, fmt.Errorf("%s has no keys under it; set the whole of it", here)
		}
		p.mapping, p.depth = p.value(), p.depth+1
	}
}

// locateEntry is [locate] for a path that must exist.
func locateEntry(document string, path []string) (location, error) {
	p, err := locate(document, path)
	switch name := strings.Join(path, "."); {
	case err != nil:
	case p.index < 0 && inherits(p.mapping, path[p.depth]):
		err = fmt.Errorf("%s comes from an anchor; change it there", name)
	case p.index < 0 || p.depth < len(path)-1:
		err = fmt.Errorf("%s: %w", name, errNoKey)
	}
	return p, err
}

func indexOf(mapping *yaml.Node, key string) int {
	for i := 0; i < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == key {
			return i
		}
	}
	return -1
}

// inherits reports whether a mapping that lacks a key of its own merges one with <<.
func inherits(mapping *yaml.Node, key string) bool {
	var all map[string]yaml.Node
	_ = mapping.Decode(&all) // A mistake in it is for the document's reader to report.
	_, ok := all[key]
	return ok
}

// verify makes sure that the edited text says what the edited tree does, so that
// no way of writing YAML can turn an edit into another.
func (p location) verify(edited yamlText, path []string) (string, error) {
	root, err := parseMapping(string(edited))
	switch name := strings.Join(path, "."); {
	case err != nil && strings.Contains(err.Error(), "unknown anchor"):
		return "", fmt.Errorf("%s holds an anchor that is still in use: %w", name, err)
	case err != nil || !sameYAML(p.root, root):
		return "", fmt.Errorf("%s is written in a way that cannot be changed safely; edit it by hand", name)
	}
	return string(edited), nil
}

func sameYAML(want, got *yaml.Node) bool {
	switch {
	case want.Kind == yaml.MappingNode && len(want.Content) == 0 && got.ShortTag() == "!!null":
		return true // Its last line was removed.
	case want.Kind != got.Kind || want.Anchor != got.Anchor:
		return false
	case want.Kind == yaml.AliasNode:
		return want.Value == got.Value
	case isBlockText(want): // Lines added after it may end its last one.
		return strings.TrimRight(want.Value, "\n") == strings.TrimRight(got.Value, "\n")
	}
	return want.Value == got.Value && want.ShortTag() == got.ShortTag() && slices.EqualFunc(want.Content, got.Content, sameYAML)
}

var (
	commaAfter  = regexp.MustCompile(`^\s*,[ \t]*`)
	commaBefore = regexp.MustCompile(`,\s*$`)
)

// yamlWriter makes edits in the manner of the document around them.
type yamlWriter struct {
	yamlText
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

// entry returns a key and value, to be put at a column, with a comment after its first line.
func (w yamlWriter) entry(key, value *yaml.Node, column int, comment string) string {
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

func (w yamlWriter) insert(mapping, key, value *yaml.Node) yamlText {
	switch {
	case isFlow(mapping):
		at, entry := w.endOfItems(mapping), w.entry(key, value, 1, "")
		if len(mapping.Content) > 0 {
			entry = ", " + entry
		}
		if w.yamlText[at-1] == ':' { // The last value is left out.
			entry = " " + entry
		}
		return w.splice(at, at, entry)
	case len(mapping.Content) == 0: // The document is empty, or all comments.
		entry := w.entry(key, value, 1, "") + w.newline()
		if w.lineStart(len(w.yamlText)) < len(w.yamlText) {
			entry = w.newline() + entry
		}
		return w.yamlText + yamlText(entry)
	}
	first := mapping.Content[0]
	at := w.pastComments(w.lineEnd(w.endOfItems(mapping)), first)
	edited := w.splice(at, at, w.newline()+strings.Repeat(" ", first.Column-1)+w.entry(key, value, first.Column, ""))
	if at == len(w.yamlText) {
		edited += yamlText(w.newline())
	}
	return edited
}

func (w yamlWriter) replace(mapping *yaml.Node, index int, value *yaml.Node) yamlText {
	key, old := mapping.Content[index], mapping.Content[index+1]
	from, to := w.start(key), w.endOfEntry(key, old)
	if isFlow(mapping) {
		return w.splice(from, to, w.entry(key, value, 1, ""))
	}
	comment := string(w.yamlText[to:w.lineEnd(to)])
	if to > w.lineEnd(from) {
		if first := cmp.Or(key.LineComment, old.LineComment); first != "" && !strings.HasSuffix(comment, first) {
			comment = " " + first + comment
		}
	}
	return w.splice(from, w.lineEnd(to), w.entry(key, value, key.Column, comment))
}

func (w yamlWriter) remove(mapping *yaml.Node, index int) yamlText {
	key := mapping.Content[index]
	from, to := w.start(key), w.endOfEntry(key, mapping.Content[index+1])
	switch {
	case !isFlow(mapping):
		from, to = w.lineStart(from), w.nextLine(w.pastComments(w.lineEnd(to), key))
	case w.skip(to, commaAfter) > to:
		to = w.skip(to, commaAfter)
		if strings.TrimSpace(string(w.yamlText[w.lineStart(from):from])) == "" && to == w.lineEnd(to) {
			from, to = w.lineStart(from), w.nextLine(to)
		}
	case index > 0:
		previous := w.endOfEntry(mapping.Content[index-2], mapping.Content[index-1])
		if between := string(w.yamlText[previous:from]); !strings.Contains(between, "#") {
			from -= len(commaBefore.FindString(between))
		}
	}
	return w.splice(from, to, "")
}

var (
	// lineBreak is everything that the parser counts as one.
	lineBreak    = regexp.MustCompile("\r\n|[\r\n\u0085\u2028\u2029]")
	gap          = regexp.MustCompile(`^(\s|#[^\r\n]*)*`)
	gapOrComma   = regexp.MustCompile(`^([\s,]|#[^\r\n]*)*`)
	property     = regexp.MustCompile(`^[&!][^\s,\[\]{}]*`)
	doubleQuoted = regexp.MustCompile(`(?s)^"(\\.|[^"\\])*"`)
	singleQuoted = regexp.MustCompile(`^'(''|[^'])*'`)
)

// yamlText is a document's text. The parser says only where nodes begin, so this finds where they end.
type yamlText string

func (s yamlText) skip(at int, pattern *regexp.Regexp) int {
	return at + len(pattern.FindString(string(s[at:])))
}

// start is the byte offset of a node. The parser counts lines and characters.
func (s yamlText) start(node *yaml.Node) (at int) {
	if breaks := lineBreak.FindAllStringIndex(string(s), node.Line-1); len(breaks) > 0 {
		at = breaks[len(breaks)-1][1]
	}
	for range node.Column - 1 {
		_, size := utf8.DecodeRuneInString(string(s[at:]))
		at += size
	}
	return at
}

// content is where a node begins after its anchor and tag.
func (s yamlText) content(node *yaml.Node) int {
	at := s.start(node)
	for s.skip(at, property) > at {
		at = s.skip(s.skip(at, property), gap)
	}
	return at
}

// end is the byte offset just past a node's last character.
func (s yamlText) end(node *yaml.Node) int {
	switch {
	case node.Kind == yaml.AliasNode:
		return s.start(node) + len("*") + len(node.Value)
	case node.Kind != yaml.ScalarNode && isFlow(node):
		return min(s.skip(s.endOfItems(node), gapOrComma)+1, len(s))
	case node.Kind != yaml.ScalarNode:
		return s.endOfItems(node)
	case node.Style&yaml.DoubleQuotedStyle != 0:
		return s.skip(s.content(node), doubleQuoted)
	case node.Style&yaml.SingleQuotedStyle != 0:
		return s.skip(s.content(node), singleQuoted)
	case isBlockText(node):
		return s.past(s.lineEnd(s.content(node)), node.Value)
	case node.Value == "":
		return s.skip(s.start(node), property)
	}
	return s.past(s.content(node), node.Value)
}

func (s yamlText) endOfItems(node *yaml.Node) int {
	switch n := len(node.Content); {
	case n == 0:
		return s.content(node) + 1
	case node.Kind == yaml.MappingNode:
		return s.endOfEntry(node.Content[n-2], node.Content[n-1])
	default:
		return s.end(node.Content[n-1])
	}
}

func (s yamlText) endOfEntry(key, value *yaml.Node) int {
	if value.Kind != yaml.ScalarNode || value.Value != "" || value.Style != 0 || value.Anchor != "" {
		return s.end(value)
	}
	// A value that is left out has no position of its own.
	if colon := s.skip(s.end(key), gap); strings.HasPrefix(string(s[colon:]), ":") {
		return colon + 1
	}
	return s.end(key)
}

// past steps over unquoted text, which differs from its value only in white space.
func (s yamlText) past(at int, value string) int {
	for word := range strings.FieldsFuncSeq(value, unicode.IsSpace) {
		if i := strings.Index(string(s[at:]), word); i >= 0 {
			at += i + len(word)
		}
	}
	return at
}

func (s yamlText) lineStart(at int) int { return strings.LastIndexAny(string(s[:at]), "\r\n") + 1 }

// lineEnd is before the line's break, and nextLine after it.
func (s yamlText) lineEnd(at int) int {
	if i := strings.IndexAny(string(s[at:]), "\r\n"); i >= 0 {
		return at + i
	}
	return len(s)
}

func (s yamlText) nextLine(at int) int {
	at = s.lineEnd(at)
	return at + len(lineBreak.FindString(string(s[at:])))
}

// newline is the document's first line break.
func (s yamlText) newline() string {
	if end := s.lineEnd(0); end < len(s) {
		return string(s[end:s.nextLine(0)])
	}
	return "\n"
}

// pastComments steps from a line's end over the comment lines that are indented beyond a key.
func (s yamlText) pastComments(at int, key *yaml.Node) int {
	for {
		next := s.nextLine(at)
		line := string(s[next:s.lineEnd(next)])
		if comment := strings.TrimLeft(line, " "); !strings.HasPrefix(comment, "#") || len(line)-len(comment) < key.Column {
			return at
		}
		at = s.lineEnd(next)
	}
}

func (s yamlText) splice(from, to int, text string) yamlText {
	return s[:from] + yamlText(text) + s[to:]
}

func isFlow(node *yaml.Node) bool { return node.Style&yaml.FlowStyle != 0 }

func isBlockText(node *yaml.Node) bool { return node.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 }
