package cli

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"
)

// mostBlankLines is the longest run of blank lines that is shown as it is.
const mostBlankLines = 2

// wideGap is enough white space to push what follows it out of sight.
var wideGap = regexp.MustCompile(`[ \t]{65,}|(?: *\t){13,}`)

// listing sets out text that a person must judge. It leaves nothing out, and lets
// nothing hide: not behind control characters, and not beyond white space.
type listing struct {
	palette Palette
	out     strings.Builder
	// blanks is the blank lines that are yet to be written. They share one mark.
	blanks    []string
	blankMark string
}

// text adds lines, each after a mark: "+", "-", " " or none.
func (l *listing) text(mark, lines string) {
	for line := range strings.Lines(lines) {
		line = strings.TrimSuffix(line, "\n")
		blank := strings.Trim(line, " \t\r") == ""
		if !blank || mark != l.blankMark {
			l.flushBlanks()
		}
		if blank {
			l.blanks, l.blankMark = append(l.blanks, line), mark
		} else {
			l.marked(mark, visible(line))
		}
	}
}

func (l *listing) heading(name, remark string) {
	l.flushBlanks()
	if remark != "" {
		remark = l.palette.Dim(" (" + remark + ")")
	}
	l.line("├ ", l.palette.Bold(visible(name))+remark)
}

func (l *listing) remark(words string) {
	l.flushBlanks()
	l.line("├ ", l.palette.Dim(words))
}

func (l *listing) String() string {
	l.flushBlanks()
	return l.out.String()
}

func (l *listing) flushBlanks() {
	if len(l.blanks) > mostBlankLines {
		l.blanks = []string{fmt.Sprintf("⟨%d blank lines⟩", len(l.blanks))}
	}
	for _, line := range l.blanks {
		l.marked(l.blankMark, visible(line))
	}
	l.blanks = nil
}

func (l *listing) marked(mark, line string) {
	switch line = mark + line; mark {
	case "+":
		line = l.palette.Green(line)
	case "-":
		line = l.palette.Red(line)
	}
	l.line("│ ", line)
}

func (l *listing) line(gutter, line string) {
	l.out.WriteString(l.palette.Yellow(gutter) + line + "\n")
}

// visible spells out each character that a terminal would obey or not show.
func visible(line string) string {
	var out strings.Builder
	for _, r := range line {
		switch {
		case r == '\r':
			out.WriteString("⟨CR⟩")
		case r == '\t', unicode.IsPrint(r) && !unicode.Is(unicode.Other_Default_Ignorable_Code_Point, r):
			out.WriteRune(r)
		default:
			fmt.Fprintf(&out, "⟨%U⟩", r)
		}
	}
	return wideGap.ReplaceAllStringFunc(out.String(), func(gap string) string { return fmt.Sprintf("⟨%d blanks⟩", len(gap)) })
}
