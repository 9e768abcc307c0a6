package yamledit

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

var (
	// lineBreak is all that the parser counts as one.
	lineBreak  = regexp.MustCompile("\r\n|[\r\n\u0085\u2028\u2029]")
	gap        = regexp.MustCompile(`^(\s|#[^\r\n]*)*`)
	gapOrComma = regexp.MustCompile(`^([\s,]|#[^\r\n]*)*`)
	property   = regexp.MustCompile(`^[&!][^\s,\[\]{}]*`)
	doubled    = regexp.MustCompile(`(?s)^"(\\.|[^"\\])*"`)
	single     = regexp.MustCompile(`^'(''|[^'])*'`)
)

// source is a document's text. The parser says only where nodes begin, so this finds where they end.
type source string

func (s source) skip(at int, pattern *regexp.Regexp) int {
	return at + len(pattern.FindString(string(s[at:])))
}

func (s source) start(node *yaml.Node) (at int) {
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
func (s source) content(node *yaml.Node) int {
	at := s.start(node)
	for s.skip(at, property) > at {
		at = s.skip(s.skip(at, property), gap)
	}
	return at
}

func (s source) end(node *yaml.Node) int {
	switch {
	case node.Kind == yaml.AliasNode:
		return s.start(node) + len("*") + len(node.Value)
	case node.Kind != yaml.ScalarNode && isFlow(node):
		return min(s.skip(s.endOfItems(node), gapOrComma)+1, len(s))
	case node.Kind != yaml.ScalarNode:
		return s.endOfItems(node)
	case node.Style&yaml.DoubleQuotedStyle != 0:
		return s.skip(s.content(node), doubled)
	case node.Style&yaml.SingleQuotedStyle != 0:
		return s.skip(s.content(node), single)
	case isBlockText(node):
		return s.past(s.lineEnd(s.content(node)), node.Value)
	case node.Value == "":
		return s.skip(s.start(node), property)
	}
	return s.past(s.content(node), node.Value)
}

func (s source) endOfItems(node *yaml.Node) int {
	switch n := len(node.Content); {
	case n == 0:
		return s.content(node) + 1
	case node.Kind == yaml.MappingNode:
		return s.endOfEntry(node.Content[n-2], node.Content[n-1])
	default:
		return s.end(node.Content[n-1])
	}
}

func (s source) endOfEntry(key, value *yaml.Node) int {
	if value.Kind != yaml.ScalarNode || value.Value != "" || value.Style != 0 || value.Anchor != "" {
		return s.end(value)
	}
	// A value that is left out has no place of its own.
	if colon := s.skip(s.end(key), gap); strings.HasPrefix(string(s[colon:]), ":") {
		return colon + 1
	}
	return s.end(key)
}

// past steps over unquoted text, which differs from its value only in white space.
func (s source) past(at int, value string) int {
	for word := range strings.FieldsFuncSeq(value, unicode.IsSpace) {
		if i := strings.Index(string(s[at:]), word); i >= 0 {
			at += i + len(word)
		}
	}
	return at
}

func (s source) lineStart(at int) int { return strings.LastIndexAny(string(s[:at]), "\r\n") + 1 }

// lineEnd is before the line's break, and nextLine after it.
func (s source) lineEnd(at int) int {
	if i := strings.IndexAny(string(s[at:]), "\r\n"); i >= 0 {
		return at + i
	}
	return len(s)
}

func (s source) nextLine(at int) int {
	at = s.lineEnd(at)
	return at + len(lineBreak.FindString(string(s[at:])))
}

// newline is the document's first line break.
func (s source) newline() string {
	if end := s.lineEnd(0); end < len(s) {
		return string(s[end:s.nextLine(0)])
	}
	return "\n"
}

// pastComments steps from a line's end over the comment lines that are indented beyond a key.
func (s source) pastComments(at int, key *yaml.Node) int {
	for {
		next := s.nextLine(at)
		line := string(s[next:s.lineEnd(next)])
		if comment := strings.TrimLeft(line, " "); !strings.HasPrefix(comment, "#") || len(line)-len(comment) < key.Column {
			return at
		}
		at = s.lineEnd(next)
	}
}

func (s source) splice(from, to int, text string) source { return s[:from] + source(text) + s[to:] }

func isFlow(node *yaml.Node) bool { return node.Style&yaml.FlowStyle != 0 }

func isBlockText(node *yaml.Node) bool { return node.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 }
