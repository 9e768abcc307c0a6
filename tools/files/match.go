package files

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"iter"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"
)

// maxClues is where looking for each clue in turn stops being a saving.
const maxClues = 32

// matcher finds the lines that match a pattern. Package regexp is many times
// slower than [bytes.Index], so it sees only the lines that hold a clue.
type matcher struct {
	pattern *regexp.Regexp
	clues   clues
	next    []int  // Where each clue next occurs in the chunk at hand.
	lowered []byte // That chunk in lower case.
}

// clues are texts of which every match holds at least one.
type clues struct {
	texts []string
	// caseless says that they are to be sought, in lower case, in lower-case text.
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
	m := &matcher{pattern: compiled, clues: cluesOf(tree)}
	if m.clues.caseless {
		for i, clue := range m.clues.texts {
			m.clues.texts[i] = string(lowerASCII(nil, []byte(clue)))
		}
	}
	m.next = make([]int, len(m.clues.texts))
	return m, nil
}

// lines yields each matching line of chunk, without its ending, after its offset.
func (m *matcher) lines(chunk []byte) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		haystack := chunk
		if m.clues.caseless {
			m.lowered = lowerASCII(m.lowered, chunk)
			haystack = m.lowered
		}
		for i := range m.next {
			m.next[i] = -1
		}
		for from := 0; from < len(chunk); {
			at := m.nextClue(haystack, from)
			if at == len(chunk) {
				return
			}
			start := bytes.LastIndexByte(chunk[:at], '\n') + 1
			line, _, _ := bytes.Cut(chunk[start:], newline)
			from = start + len(line) + 1
			if line = bytes.TrimSuffix(line, []byte("\r")); m.pattern.Match(line) && !yield(start, line) {
				return
			}
		}
	}
}

// nextClue returns the first place at or after from that has a clue, or the end.
func (m *matcher) nextClue(haystack []byte, from int) int {
	for i, clue := range m.clues.texts {
		if m.next[i] >= from {
			continue
		}
		m.next[i] = len(haystack)
		if at := bytes.Index(haystack[from:], []byte(clue)); at >= 0 {
			m.next[i] = from + at
		}
	}
	return slices.Min(m.next)
}

// cluesOf falls back on the empty text, which every line holds.
func cluesOf(re *syntax.Regexp) clues {
	best := clues{texts: []string{""}}
	consider := func(c clues) {
		if len(c.texts) <= maxClues && c.shortest() > best.shortest() {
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
			consider(clues{texts: []string{part}, caseless: caseless})
		}
	case syntax.OpCapture, syntax.OpPlus, syntax.OpConcat, syntax.OpRepeat:
		if re.Op == syntax.OpRepeat && re.Min == 0 {
			break
		}
		for _, part := range re.Sub {
			consider(cluesOf(part))
		}
	case syntax.OpAlternate:
		var all clues
		for _, choice := range re.Sub {
			c := cluesOf(choice)
			all = clues{texts: append(all.texts, c.texts...), caseless: all.caseless || c.caseless}
		}
		consider(all)
	}
	return best
}

func (c clues) shortest() int {
	return len(slices.MinFunc(c.texts, func(a, b string) int { return len(a) - len(b) }))
}

// lowerASCII copies src to buffer with A to Z in lower case, eight bytes at a time.
// Unlike [bytes.ToLower], it moves nothing.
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
