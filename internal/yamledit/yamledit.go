// Package yamledit changes one entry of a YAML document, and leaves every other
// byte as it was. Encoding the tree again would drop blank lines, and realign comments.
package yamledit

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// ErrNoKey means that a document does not have a key.
var ErrNoKey = errors.New("no such key")

// Set returns a document with a value under a path of keys, which it adds as needed.
func Set(document string, path []string, value *yaml.Node) (edited string, err error) {
	// Text is set out over several lines if it can be. Comments below it may forbid that.
	for _, oneLine := range []bool{false, true} {
		if edited, err = set(document, path, value, oneLine); err == nil {
			break
		}
	}
	return edited, err
}

func set(document string, path []string, value *yaml.Node, oneLine bool) (string, error) {
	p, err := find(document, path)
	if err != nil {
		return "", err
	}
	for _, key := range slices.Backward(path[p.depth+1:]) {
		value = &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{Text(key), value}}
	}
	w := writer{source: p.source, indent: indentOf(p.root), oneLine: oneLine || isFlow(p.mapping)}
	if p.index < 0 {
		key := Text(path[p.depth])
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

// Delete returns a document without the entry at a path. Comments above it stay.
func Delete(document string, path []string) (string, error) {
	p, err := findEntry(document, path)
	if err != nil {
		return "", err
	}
	edited := writer{source: p.source}.remove(p.mapping, p.index)
	p.mapping.Content = slices.Delete(p.mapping.Content, p.index, p.index+2)
	return p.verify(edited, path)
}

// Excerpt returns the entry at a path as it is written, without its indentation.
func Excerpt(document string, path []string) (string, error) {
	p, err := findEntry(document, path)
	if err != nil {
		return "", err
	}
	key := p.mapping.Content[p.index]
	end := p.source.endOfEntry(key, p.value())
	if !isFlow(p.mapping) {
		end = p.source.pastComments(p.source.lineEnd(end), key)
	}
	lines := lineBreak.Split(document[p.source.start(key):end], -1)
	for i, line := range lines {
		lines[i] = strings.TrimPrefix(line, strings.Repeat(" ", key.Column-1))
	}
	return strings.Join(lines, "\n"), nil
}

// Text returns a node that is a string, whatever it looks like.
func Text(value string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value}
	// White space at either end would be invisible in a block of text.
	if strings.TrimSpace(value) != strings.TrimSuffix(value, "\n") || value == "\n" {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

// place is as far as a document has a path: the mapping for path[depth], and the
// index of that key in it, or -1.
type place struct {
	source        source
	root, mapping *yaml.Node
	depth, index  int
}

func (p place) value() *yaml.Node { return p.mapping.Content[p.index+1] }

func parse(document string) (*yaml.Node, error) {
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

func find(document string, path []string) (place, error) {
	root, err := parse(document)
	if err != nil {
		return place{}, err
	}
	for p := (place{source: source(document), root: root, mapping: root}); ; p.mapping, p.depth = p.value(), p.depth+1 {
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
	}
}

func findEntry(document string, path []string) (place, error) {
	p, err := find(document, path)
	switch name := strings.Join(path, "."); {
	case err != nil:
	case p.index < 0 && inherits(p.mapping, path[p.depth]):
		err = fmt.Errorf("%s comes from an anchor; change it there", name)
	case p.index < 0 || p.depth < len(path)-1:
		err = fmt.Errorf("%s: %w", name, ErrNoKey)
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
func (p place) verify(edited source, path []string) (string, error) {
	root, err := parse(string(edited))
	switch name := strings.Join(path, "."); {
	case err != nil && strings.Contains(err.Error(), "unknown anchor"):
		return "", fmt.Errorf("%s holds an anchor that is still in use: %w", name, err)
	case err != nil || !same(p.root, root):
		return "", fmt.Errorf("%s is written in a way that cannot be changed safely; edit it by hand", name)
	}
	return string(edited), nil
}

func same(want, got *yaml.Node) bool {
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
	return want.Value == got.Value && want.ShortTag() == got.ShortTag() && slices.EqualFunc(want.Content, got.Content, same)
}
