package files

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/internal/text"
)

const (
	maxLinesNamed = 10
	maxQuote      = 2000
)

// replace makes an edit in content, which may grow by room bytes, and counts the
// replacements. CRLF and LF match each other, and each line keeps its own.
func replace(content string, edit editArgs, room int) (string, int, error) {
	plain, before, after := withLF(content), withLF(edit.OldText), withLF(edit.NewText)
	n := strings.Count(plain, before)
	switch {
	case before == "":
		return "", 0, errors.New("old_text is empty; to fill a new or empty file, use write_file")
	case before == after:
		return "", 0, errors.New("old_text and new_text are the same")
	case n == 0:
		return "", 0, errNoMatch(plain, before)
	case !edit.ReplaceAll && strings.Index(plain, before) != strings.LastIndex(plain, before):
		return "", 0, errManyMatches(plain, before)
	case len(after)-len(before) > room/n:
		return "", 0, errTooLarge(maxEditBytes)
	}

	// What the two texts share at either end is not touched.
	head, tail := sharedEnds(before, after)
	removed, inserted := len(before)-head-tail, after[head:len(after)-tail]
	s := splicer{rest: content, ending: "\n"}
	for range n {
		gap, rest, _ := strings.Cut(plain, before)
		plain = rest
		s.keep(len(gap) + head)
		s.swap(removed, inserted)
		s.keep(tail)
	}
	return s.out.String() + s.rest, n, nil
}

func withLF(s string) string { return strings.ReplaceAll(s, "\r\n", "\n") }

func sharedEnds(a, b string) (head, tail int) {
	shorter := min(len(a), len(b))
	for head < shorter && a[head] == b[head] {
		head++
	}
	for head+tail < shorter && a[len(a)-1-tail] == b[len(b)-1-tail] {
		tail++
	}
	return head, tail
}

// splicer copies a text with changes. Its lengths count a CRLF as one byte.
type splicer struct {
	out    strings.Builder
	rest   string
	ending string // Of the last line that was passed.
}

func (s *splicer) take(n int) string {
	end := 0
	for range n {
		if strings.HasPrefix(s.rest[end:], "\r\n") {
			s.ending = "\r\n"
			end++
		} else if s.rest[end] == '\n' {
			s.ending = "\n"
		}
		end++
	}
	taken := s.rest[:end]
	s.rest = s.rest[end:]
	return taken
}

func (s *splicer) keep(n int) { s.out.WriteString(s.take(n)) }

// swap puts text in the place of n bytes. Its lines end as those that it replaces
// did, one for one, and any more end as the line that it lands in does.
func (s *splicer) swap(n int, text string) {
	old := s.take(n)
	for line := range strings.Lines(text) {
		line, ends := strings.CutSuffix(line, "\n")
		s.out.WriteString(line)
		if !ends {
			return
		}
		model, rest, found := strings.Cut(old, "\n")
		if old = rest; !found {
			model, _, found = strings.Cut(s.rest, "\n")
		}
		switch {
		case !found:
			s.out.WriteString(s.ending)
		case strings.HasSuffix(model, "\r"):
			s.out.WriteString("\r\n")
		default:
			s.out.WriteString("\n")
		}
	}
}

func errManyMatches(content, wanted string) error {
	var lines []string
	for from := 0; len(lines) <= maxLinesNamed; from++ {
		at := strings.Index(content[from:], wanted)
		if at < 0 {
			break
		}
		from += at
		lines = append(lines, strconv.Itoa(strings.Count(content[:from], "\n")+1))
	}
	n := max(strings.Count(content, wanted), len(lines)) // Count overlooks matches that overlap.
	if len(lines) > maxLinesNamed {
		lines[maxLinesNamed] = "…"
	}
	return fmt.Errorf("old_text matches %d times, at lines %s; add the lines around the one you mean, or set replace_all",
		n, strings.Join(lines, ", "))
}

// errNoMatch quotes the place that has most of the wanted lines, white space aside.
func errNoMatch(content, wanted string) error {
	squeeze := func(line string) string { return strings.Join(strings.Fields(line), "") }
	wantedLines := strings.Split(strings.TrimSuffix(wanted, "\n"), "\n")
	offsets := map[string]int{}
	for i, line := range wantedLines {
		offsets[squeeze(line)] = i
	}
	delete(offsets, "")

	lines := strings.SplitAfter(content, "\n")
	scores, best := make([]int, len(lines)), 0
	for i, line := range lines {
		line = squeeze(line)
		if offset, ok := offsets[line]; ok {
			start := max(i-offset, 0)
			if scores[start] += len(line); scores[start] > scores[best] {
				best = start
			}
		}
	}
	if scores[best] == 0 {
		return errors.New("old_text matches 0 times; read the file again, and copy the text exactly")
	}
	quote := strings.Join(lines[best:min(best+len(wantedLines), len(lines))], "")
	return fmt.Errorf("old_text matches 0 times; it must be exact, white space included. The nearest text is at line %d:\n%s",
		best+1, text.Cut(quote, maxQuote))
}
