package skills

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamljson"
)

const (
	// headBytes holds nearly any front matter.
	headBytes           = 4 << 10
	maxFrontMatterBytes = 128 << 10
	maxFileBytes        = 16 << 20
)

var (
	errNoFrontMatter   = errors.New("no front matter: begin the file with a line of ---, a name and a description, and another line of ---")
	errUnclosed        = errors.New("the front matter is not closed by a line of ---")
	errLongFrontMatter = fmt.Errorf("the front matter is not closed within %d KiB, which is the limit", maxFrontMatterBytes>>10)
	errTooLarge        = fmt.Errorf("the file is larger than %d MiB", maxFileBytes>>20)
)

// document is the start of a SKILL.md, or all of it.
type document struct {
	// frontMatter is padded so that its lines have the numbers that they have in the file.
	frontMatter string
	// body is set only if the whole file was read.
	body  string
	whole bool
}

// readFrontMatter reads little more of a file than its front matter.
func readFrontMatter(path string) (document, error) {
	doc, err := readDocument(path, headBytes)
	if errors.Is(err, errUnclosed) && !doc.whole {
		doc, err = readDocument(path, maxFrontMatterBytes)
	}
	if errors.Is(err, errUnclosed) && !doc.whole {
		err = errLongFrontMatter
	}
	return doc, err
}

func readDocument(path string, limit int64) (document, error) {
	data, whole, err := readHead(os.Stat, os.Open, path, limit)
	if err != nil {
		return document{}, err
	}
	content := decode(data)
	if !whole {
		content = content[:strings.LastIndexByte(content, '\n')+1]
	}
	frontMatter, body, err := split(content)
	if !whole {
		return document{frontMatter: frontMatter}, err
	}
	return document{frontMatter: frontMatter, body: strings.ToValidUTF8(body, "\uFFFD"), whole: true}, err
}

// readHead reads up to limit bytes of a regular file. It calls stat first, since opening a pipe would block.
func readHead(
	stat func(string) (os.FileInfo, error), open func(string) (*os.File, error), name string, limit int64,
) (data []byte, whole bool, err error) {
	info, err := stat(name)
	if err != nil {
		return nil, false, err
	}
	if !info.Mode().IsRegular() {
		return nil, false, errors.New("not a regular file")
	}
	file, err := open(name)
	if err != nil {
		return nil, false, err
	}
	defer file.Close()
	data = make([]byte, min(info.Size(), limit))
	_, err = io.ReadFull(file, data)
	return data, info.Size() <= limit, err
}

// decode gives UTF-8 with \n line ends. It leaves invalid bytes in place, since the
// data may end in the middle of a character.
func decode(data []byte) string {
	// UTF-16 shows by its mark, or by its first dash. These decoders replace what they cannot read.
	switch string(data[:min(len(data), 2)]) {
	case "\xFF\xFE", "-\x00":
		data, _ = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewDecoder().Bytes(data)
	case "\xFE\xFF", "\x00-":
		data, _ = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM).NewDecoder().Bytes(data)
	}
	return text.LF(strings.TrimLeft(string(data), "\uFEFF"))
}

// split separates front matter from the body. If the front matter is not closed, it returns all of the
// content as front matter, with an error.
func split(content string) (frontMatter, body string, err error) {
	var number, opened, start, end int
	for line := range strings.Lines(content) {
		number++
		end += len(line)
		trimmed := strings.TrimRight(line, " \t\n"+noBreakSpace)
		switch {
		case trimmed == "---" && opened > 0:
			return strings.Repeat("\n", opened) + content[start:end-len(line)], content[end:], nil
		case trimmed == "---":
			opened, start = number, end
		case trimmed != "" && opened == 0:
			return "", "", lineError{number, errNoFrontMatter}
		case !utf8.ValidString(line):
			return "", "", errorAt(number, "not UTF-8 or UTF-16 text: save the file as UTF-8")
		}
	}
	if opened == 0 {
		return "", "", errNoFrontMatter
	}
	return content, "", lineError{opened, errUnclosed}
}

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

func parseMapping(frontMatter string) (mapping, error) {
	if strings.Contains(frontMatter, noBreakSpace) {
		frontMatter = beforeValue.ReplaceAllStringFunc(frontMatter, strings.NewReplacer(noBreakSpace, " ").Replace)
	}
	var doc yaml.Node
	if err := yaml.Unmarshal([]byte(frontMatter), &doc); err != nil {
		frontMatter = quoteInvalidValues(frontMatter)
		if err := yaml.Unmarshal([]byte(frontMatter), &doc); err != nil {
			line, reason := locateError(frontMatter, err)
			return nil, errorAt(line, "the front matter is not valid YAML: %s", reason)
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

// locateError finds the first line that causes a YAML error. The library names the start of the enclosing
// block, or no line at all.
func locateError(source string, cause error) (line int, reason string) {
	lines := strings.SplitAfter(source, "\n")
	at := sort.Search(len(lines)-1, func(i int) bool {
		err := yaml.Unmarshal([]byte(strings.Join(lines[:i+1], "")), new(yaml.Node))
		return err != nil && err.Error() == cause.Error()
	})
	reason = errorPrefix.ReplaceAllString(cause.Error(), "")
	if strings.HasPrefix(strings.TrimLeft(lines[at], " "), "\t") {
		reason += "; indent with spaces, not tabs"
	} else if wantsQuotes.MatchString(lines[at]) {
		reason += "; put the value in quotes"
	}
	return at + 1, reason
}

// quoteInvalidValues quotes each one-line top-level value that is not YAML, such as
// "description: Use when: asked". Other clients read those as plain text.
func quoteInvalidValues(frontMatter string) string {
	lines := strings.Split(frontMatter, "\n")
	for i, line := range lines {
		parts := topLevelValue.FindStringSubmatch(line)
		if parts == nil || continues(lines[i+1:]) {
			continue
		}
		if err := yaml.Unmarshal([]byte(line), new(yaml.Node)); err == nil {
			continue
		}
		key, value := parts[1], strings.TrimSpace(parts[2])
		isAlias := strings.HasPrefix(value, "*") && strings.Contains(frontMatter, " &"+value[1:])
		// As text these would pass for another client's, and the mistake would go unseen.
		isKeelKey := (key == "trigger" || key == "output_schema" || key == "metadata" && strings.Contains(value, "trigger")) &&
			strings.HasPrefix(value, "{")
		if !isAlias && !isKeelKey {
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
	node = yamljson.Resolve(node)
	if node.Kind != yaml.MappingNode {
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
	node = yamljson.Resolve(node)
	if node.Kind != yaml.ScalarNode || yamljson.IsNull(node) {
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
