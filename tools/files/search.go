package files

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"path"
	"path/filepath"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/keel-agents/keel/internal/text"
)

type globArgs struct {
	Pattern        string `json:"pattern" jsonschema:"such as src/**/*.{js,ts}; * stays in one folder, and ** goes into any"`
	Path           string `json:"path,omitempty" jsonschema:"the folder that the pattern starts in; by default the workspace"`
	IncludeIgnored bool   `json:"include_ignored,omitempty" jsonschema:"also find what git ignores"`
}

func (w *workspace) glob(ctx context.Context, args globArgs) (string, error) {
	whole, foldersOnly := strings.CutSuffix(filepath.ToSlash(args.Pattern), "/")
	if err := checkGlob(whole); err != nil {
		return "", err
	}
	folder, pattern := doublestar.SplitPattern(whole)
	if !filepath.IsAbs(folder) {
		folder = path.Join(args.Path, folder)
	}
	start, err := w.find(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Sprintf("(no matches: %v)", err), nil
	}
	if err != nil {
		return "", err
	}

	out := listing{limit: w.outputLimit()}
	err = w.search(ctx, start, args.IncludeIgnored, func(e entry) error {
		if e.name == start.name {
			return nil
		}
		below := e.below(start)
		if (e.info.IsDir() || !foldersOnly) && doublestar.MatchUnvalidated(pattern, below) {
			out.add(e.String())
		}
		if out.full {
			return fs.SkipAll
		}
		if !strings.Contains(pattern, "**") && strings.Count(below, "/") >= strings.Count(pattern, "/") {
			return fs.SkipDir
		}
		return nil
	})
	return out.result(noMatches(args.IncludeIgnored), "there are more; narrow the pattern"), err
}

func checkGlob(pattern string) error {
	if !doublestar.ValidatePattern(pattern) {
		return fmt.Errorf("%q is not a glob pattern; close each [ and {", pattern)
	}
	return nil
}

func noMatches(includeIgnored bool) string {
	if includeIgnored {
		return "(no matches)"
	}
	return "(no matches outside what git ignores)"
}

// below returns e's name relative to a folder that contains it.
func (e entry) below(folder entry) string { return strings.TrimPrefix(e.name, folder.name+"/") }

const (
	// chunkSize is how much of a file is searched at once. A longer line is
	// searched in pieces, which share pieceOverlap bytes.
	chunkSize    = 256 << 10
	pieceOverlap = 4 << 10
	maxExcerpt   = 300
)

var newline = []byte("\n")

type findArgs struct {
	Text           string `json:"text,omitempty" jsonschema:"the exact text to find; give this or pattern"`
	Pattern        string `json:"pattern,omitempty" jsonschema:"a regular expression (RE2) that is matched against each line"`
	Path           string `json:"path,omitempty" jsonschema:"the folder or file to search; by default the workspace"`
	Glob           string `json:"glob,omitempty" jsonschema:"search only files that match, such as *.go"`
	IgnoreCase     bool   `json:"ignore_case,omitempty"`
	IncludeIgnored bool   `json:"include_ignored,omitempty" jsonschema:"also search what git ignores"`
}

func (args findArgs) matcher() (*matcher, error) {
	if (args.Text == "") == (args.Pattern == "") {
		return nil, errors.New("give either text or pattern")
	}
	if strings.Contains(args.Text, "\n") {
		return nil, errors.New("the search is line by line; give one line of the text")
	}
	return newMatcher(regexp.QuoteMeta(args.Text)+args.Pattern, args.IgnoreCase)
}

// selects applies the glob: to a file's own name if it has no slash, and else to
// its path, from either the workspace or the folder searched.
func (args findArgs) selects(file, start entry) bool {
	if !strings.Contains(args.Glob, "/") {
		return args.Glob == "" || doublestar.MatchUnvalidated(args.Glob, file.info.Name())
	}
	glob := path.Clean(args.Glob)
	return doublestar.MatchUnvalidated(glob, file.name) || doublestar.MatchUnvalidated(glob, file.below(start))
}

func (w *workspace) findText(ctx context.Context, args findArgs) (string, error) {
	m, err := args.matcher()
	if err != nil {
		return "", err
	}
	if err := checkGlob(args.Glob); err != nil {
		return "", err
	}
	start, err := w.find(args.Path)
	if err != nil {
		return "", err
	}
	f := finder{matcher: m, buffer: bufio.NewReaderSize(nil, chunkSize), out: listing{limit: w.outputLimit()}}
	err = w.search(ctx, start, args.IncludeIgnored, func(e entry) error {
		if !e.info.Mode().IsRegular() || !args.selects(e, start) {
			return nil
		}
		// One file that cannot be searched fails the call only if it was asked for.
		err := f.searchFile(ctx, e)
		if e.name == start.name {
			return err
		}
		if f.out.full {
			return fs.SkipAll
		}
		return ctx.Err()
	})
	return f.out.result(noMatches(args.IncludeIgnored), "there are more; narrow the search with path or glob"), err
}

// finder searches one file after another through one buffer.
type finder struct {
	matcher *matcher
	buffer  *bufio.Reader
	out     listing
}

func (f *finder) searchFile(ctx context.Context, e entry) error {
	file, err := e.openText(ctx, f.buffer)
	if err != nil {
		return err
	}
	defer file.Close()

	for number, reported := 1, 0; ; {
		chunk, err := f.buffer.Peek(chunkSize)
		atEnd, done := errors.Is(err, io.EOF), len(chunk)-pieceOverlap
		if err != nil && !atEnd {
			return pathError(e.name, err)
		}
		if last := bytes.LastIndexByte(chunk, '\n'); last >= 0 && !atEnd {
			chunk, done = chunk[:last+1], last+1
		}
		counted := 0
		for start, line := range f.matcher.lines(chunk) {
			number += bytes.Count(chunk[counted:start], newline)
			if number > reported {
				f.out.add(fmt.Sprintf("%s:%d:%s", e.name, number, f.excerpt(line)))
				if f.out.full {
					return nil
				}
			}
			counted, reported = start, number
		}
		if atEnd {
			return nil
		}
		number += bytes.Count(chunk[counted:], newline)
		_, _ = f.buffer.Discard(done) // They are buffered.
	}
}

// excerpt shortens a long line to the part around its first match.
func (f *finder) excerpt(line []byte) string {
	if len(line) <= maxExcerpt {
		return string(line)
	}
	from := max(f.matcher.pattern.FindIndex(line)[0]-maxExcerpt/3, 0)
	for from > 0 && from < len(line) && !utf8.RuneStart(line[from]) {
		from++
	}
	part := text.Prefix(string(line[from:]), maxExcerpt)
	if from+len(part) < len(line) {
		part += "…"
	}
	if from > 0 {
		part = "…" + part
	}
	return part
}

// maxLiterals is the count beyond which searching for each literal is no faster than the regexp.
const maxLiterals = 32

// matcher finds the lines that match a pattern. Package regexp is many times slower than [bytes.Index], so it
// runs only on the lines that contain one of the pattern's required literals.
type matcher struct {
	pattern  *regexp.Regexp
	literals literals
	next     []int  // Where each literal next occurs in the current chunk.
	lowered  []byte // That chunk in lower case.
}

// literals are texts of which every match contains at least one.
type literals struct {
	texts []string
	// caseless means that they are in lower case, and must be searched for in lower-cased text.
	caseless bool
}

func newMatcher(pattern string, ignoreCase bool) (*matcher, error) {
	if ignoreCase {
		pattern = "(?i)" + pattern
	}
	compiled, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("%w; to find text as it is, give text and not pattern", err)
	}
	tree, _ := syntax.Parse(pattern, syntax.Perl) // It compiled.
	m := &matcher{pattern: compiled, literals: literalsOf(tree)}
	if m.literals.caseless {
		for i, literal := range m.literals.texts {
			m.literals.texts[i] = string(lowerASCII(nil, []byte(literal)))
		}
	}
	m.next = make([]int, len(m.literals.texts))
	return m, nil
}

// lines yields each matching line of chunk, without its ending, after its offset.
func (m *matcher) lines(chunk []byte) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		haystack := chunk
		if m.literals.caseless {
			m.lowered = lowerASCII(m.lowered, chunk)
			haystack = m.lowered
		}
		for i := range m.next {
			m.next[i] = -1
		}
		for from := 0; from < len(chunk); {
			at := m.nextLiteral(haystack, from)
			if at == len(chunk) {
				return
			}
			start := bytes.LastIndexByte(chunk[:at], '\n') + 1
			line, _, _ := bytes.Cut(chunk[start:], newline)
			from = start + len(line) + 1
			line = bytes.TrimSuffix(line, []byte("\r"))
			if !m.pattern.Match(line) {
				continue
			}
			if !yield(start, line) {
				return
			}
		}
	}
}

// nextLiteral returns the offset of the first literal at or after from, or the length of haystack.
func (m *matcher) nextLiteral(haystack []byte, from int) int {
	for i, literal := range m.literals.texts {
		if m.next[i] >= from {
			continue
		}
		m.next[i] = len(haystack)
		if at := bytes.Index(haystack[from:], []byte(literal)); at >= 0 {
			m.next[i] = from + at
		}
	}
	return slices.Min(m.next)
}

// literalsOf returns a pattern's required literals. If it has none, that is the empty text, which every line
// contains.
func literalsOf(re *syntax.Regexp) literals {
	best := literals{texts: []string{""}}
	consider := func(c literals) {
		if len(c.texts) <= maxLiterals && c.shortest() > best.shortest() {
			best = c
		}
	}
	switch re.Op {
	case syntax.OpLiteral:
		// Only ASCII is lowered (so a k misses the Kelvin sign), and U+FFFD also
		// matches bytes that are not UTF-8.
		caseless := re.Flags&syntax.FoldCase != 0
		unreliable := func(r rune) bool { return r == utf8.RuneError || caseless && r >= utf8.RuneSelf }
		for part := range strings.FieldsFuncSeq(string(re.Rune), unreliable) {
			consider(literals{texts: []string{part}, caseless: caseless})
		}
	case syntax.OpCapture, syntax.OpPlus, syntax.OpConcat, syntax.OpRepeat:
		if re.Op == syntax.OpRepeat && re.Min == 0 {
			break
		}
		for _, part := range re.Sub {
			consider(literalsOf(part))
		}
	case syntax.OpAlternate:
		var all literals
		for _, choice := range re.Sub {
			c := literalsOf(choice)
			all = literals{texts: append(all.texts, c.texts...), caseless: all.caseless || c.caseless}
		}
		consider(all)
	}
	return best
}

func (c literals) shortest() int {
	return len(slices.MinFunc(c.texts, func(a, b string) int { return len(a) - len(b) }))
}

// lowerASCII copies src to buffer with A to Z in lower case, eight bytes at a time. Unlike [bytes.ToLower],
// it never changes a character's length, so offsets stay valid.
func lowerASCII(buffer, src []byte) []byte {
	const ones, tops = 0x0101010101010101, 0x8080808080808080
	buffer = append(append(buffer[:0], src...), make([]byte, 7)...)
	for rest := buffer; len(rest) >= 8; rest = rest[8:] {
		word := binary.LittleEndian.Uint64(rest)
		// Each sum sets the top bit of the bytes that are at or past a letter.
		fromA, pastZ := word&^tops+(0x80-'A')*ones, word&^tops+(0x7F-'Z')*ones
		binary.LittleEndian.PutUint64(rest, word|(fromA&^pastZ&^word&tops)>>2)
	}
	return buffer[:len(src)]
}
