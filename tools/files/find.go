package files

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/keel-agents/keel/internal/text"
)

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
	f := finder{matcher: m, buffer: bufio.NewReaderSize(nil, chunkSize), out: listing{room: w.room()}}
	err = w.search(ctx, start, args.IncludeIgnored, func(e entry) error {
		if !e.info.Mode().IsRegular() || !args.selects(e, start) {
			return nil
		}
		// One file that cannot be searched fails the call only if it was asked for.
		if err := f.searchFile(ctx, e); e.name == start.name {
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
			return describe(e.name, err)
		}
		if last := bytes.LastIndexByte(chunk, '\n'); last >= 0 && !atEnd {
			chunk, done = chunk[:last+1], last+1
		}
		counted := 0
		for start, line := range f.matcher.lines(chunk) {
			number += bytes.Count(chunk[counted:start], newline)
			if number > reported && !f.out.add(fmt.Sprintf("%s:%d:%s", e.name, number, f.excerpt(line))) {
				return nil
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
