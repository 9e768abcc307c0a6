package files

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/keel-agents/keel/internal/text"
)

// A file's encoding is known only if it is Unicode. Any other, such as Shift-JIS or Latin-1, is called legacy
// here. Its bytes do not say which one it is, so only ASCII, which they all share, can be written into it.

// inFormatOf returns content in the encoding and with the line endings of the file that it replaces. It fails
// if that cannot be done rightly.
func inFormatOf(original []byte, content string) ([]byte, error) {
	enc := encodingToKeep(original)
	decoded, _ := enc.NewDecoder().Bytes(original) // These decoders replace what is invalid.
	old := string(decoded)
	switch {
	case isBinary(decoded):
		return []byte(content), nil
	case enc != encoding.Nop:
		content = strings.TrimPrefix(content, utf8BOM) // The encoder writes the file's own.
	case isLegacy(old, content):
		if err := checkLegacyContent(old, content); err != nil {
			return nil, err
		}
	}
	return enc.NewEncoder().Bytes([]byte(withEndingsOf(old, content)))
}

// encodingToKeep also knows the encodings that can be written but not read: UTF-32, and UTF-16 with no byte
// order mark.
func encodingToKeep(data []byte) encoding.Encoding {
	switch {
	case bytes.HasPrefix(data, []byte{0xFF, 0xFE, 0, 0}):
		return utf32.UTF32(utf32.LittleEndian, utf32.ExpectBOM)
	case bytes.HasPrefix(data, []byte{0, 0, 0xFE, 0xFF}):
		return utf32.UTF32(utf32.BigEndian, utf32.ExpectBOM)
	case text.EncodingOf(data) != encoding.Nop:
		return text.EncodingOf(data)
	case isMostlyASCIIUnits(data, 0):
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case isMostlyASCIIUnits(data, 1):
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	return encoding.Nop
}

// isMostlyASCIIUnits reports whether most 16-bit units of data are ASCII text, with their low byte at an offset.
func isMostlyASCIIUnits(data []byte, low int) bool {
	ascii := 0
	for i := 0; i+1 < len(data); i += 2 {
		if c := data[i+low]; data[i+1-low] == 0 && (c >= ' ' && c <= '~' || c >= '\t' && c <= '\r') {
			ascii++
		}
	}
	return len(data)%2 == 0 && ascii > max(len(data)/4, 1)
}

var (
	// iso2022Shift begins double-byte text in the encodings that use only seven bits, such as ISO-2022-JP.
	iso2022Shift = regexp.MustCompile("\x1b\\$[@AB()]")
	// declaration is how XML, HTML, CSS, Python and Ruby files name their encoding.
	declaration = regexp.MustCompile(`(?i)\A(?:<\?xml[^>]*encoding|\s*<(?s:.*?)<meta[^>]*charset|@charset|(?:#.*\n)?#.*coding[:=])\s*=?\s*["']?([\w-]+)`)
	// legacyName keeps a heading such as "# Live coding: tips" from counting as a declaration.
	legacyName = regexp.MustCompile(`(?i)^((iso|latin|cp|ms|windows|gb|koi|big)[-_]?\d|(x-)?s(hift)?[-_]?jis|euc[-_]?(jp|kr|cn|tw)|gbk|mac[-_]?roman|(us-)?ascii$)`)
)

// isLegacy reports whether a file with no byte order mark, whose text changes from old to next, has a legacy
// encoding. One that is all ASCII so far has it only by saying so.
func isLegacy(old, next string) bool {
	return !utf8.ValidString(old) || isASCII(old) && (iso2022Shift.MatchString(old) || declaresLegacy(old) && declaresLegacy(next))
}

func declaresLegacy(content string) bool {
	const head = 1024
	match := declaration.FindStringSubmatch(content[:min(len(content), head)])
	return match != nil && legacyName.MatchString(match[1])
}

func isASCII(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r >= utf8.RuneSelf })
}

func errNotASCII(argument string) error {
	return fmt.Errorf("the file is not in UTF-8, but in an encoding such as Shift-JIS or Latin-1, so %s may have only ASCII; "+
		"write other characters as escapes, or convert the file first, as with iconv", argument)
}

// checkLegacyContent refuses new content for a legacy file if it is not ASCII, or if it has a question
// mark in a line that the file lacks: read_file shows one in place of the file's own characters.
func checkLegacyContent(old, content string) error {
	if !isASCII(content) {
		return errNotASCII("content")
	}
	if utf8.ValidString(old) {
		return nil
	}
	had := map[string]bool{}
	for line := range strings.Lines(old) {
		had[strings.TrimSpace(line)] = true
	}
	for line := range strings.Lines(content) {
		line = strings.TrimSpace(line)
		if strings.Contains(line, "?") && !had[line] {
			return fmt.Errorf("the file is not in UTF-8, and in %q a ? may stand for characters that would be lost; use edit, which keeps them", text.Line(line, 80))
		}
	}
	return nil
}

// checkLegacyEdit refuses an edit of a legacy file that would add more than ASCII, or might match half of a
// character. In Shift-JIS, GBK and Big5, a character's second byte can look like a letter or a backslash.
func checkLegacyEdit(content string, edit editArgs) error {
	content, before, after := withLF(content), withLF(edit.OldText), withLF(edit.NewText)
	head, tail := sharedEnds(before, after)
	if !isASCII(after[head : len(after)-tail]) {
		return errNotASCII("new_text")
	}
	inside := mayBeInsideCharacter(content)
	for from := 0; ; {
		gap := strings.Index(content[from:], before)
		if gap < 0 {
			return nil
		}
		start := from + gap
		from = start + len(before)
		if inside[start] || inside[from] {
			return errors.New("the file is not in UTF-8, and old_text may match a part of one of its characters; " +
				"match text that does not touch a ?, or convert the file first, as with iconv")
		}
	}
}

// mayBeInsideCharacter says for each offset, and for the end, whether some double-byte encoding has it inside
// a character.
func mayBeInsideCharacter(content string) []bool {
	inside := make([]bool, len(content)+1)
	// Shift-JIS has single bytes, for half-width katakana, where the others begin a pair.
	for _, hasKatakana := range []bool{true, false} {
		for i := 0; i+1 < len(content); i++ {
			first, second := content[i], content[i+1]
			leads := first > 0x80 && (!hasKatakana || first < 0xA0 || first >= 0xE0)
			trails := second >= '@' || !hasKatakana && second >= '0' && second <= '9' // GB18030 has digits there.
			if leads && trails {
				i++
				inside[i] = true
			}
		}
	}
	for _, run := range shiftedRun.FindAllStringIndex(content, -1) {
		for i := run[0] + 1; i < run[1]; i++ {
			inside[i] = true
		}
	}
	return inside
}

// shiftedRun is double-byte text in ISO-2022, with the codes that begin and end it.
var shiftedRun = regexp.MustCompile("\x1b\\$[@AB(][^\x1b]*(?:\x1b\\(.)?|\x0e[^\x0f]*\x0f")

// hasOnlyCR reports whether a text's lines end as on the classic Mac OS.
func hasOnlyCR(content string) bool {
	return strings.Contains(content, "\r") && !strings.Contains(content, "\n")
}

func withCR(s string) string { return strings.ReplaceAll(withLF(s), "\n", "\r") }

// withEndingsOf gives the lines of content the endings that they had in old. A line that took another's place
// ends as that did, and an added one as most do. A CRLF in content is taken as meant.
func withEndingsOf(old, content string) string {
	crlf := strings.Count(old, "\r\n")
	lf := strings.Count(old, "\n") - crlf
	switch {
	case hasOnlyCR(old):
		return withCR(content)
	case crlf == 0:
		return content
	case lf == 0:
		return strings.ReplaceAll(withLF(content), "\n", "\r\n")
	}
	usual := "\n"
	if crlf > lf {
		usual = "\r\n"
	}
	return withMixedEndings(old, content, usual)
}

func withMixedEndings(old, content, usual string) string {
	var bodies, endings []string
	places := map[string][]int{}
	for line := range strings.Lines(old) {
		body, ending := cutEnding(line)
		places[body] = append(places[body], len(bodies))
		bodies, endings = append(bodies, body), append(endings, cmp.Or(ending, usual))
	}
	kept := map[string]bool{}
	for line := range strings.Lines(content) {
		body, _ := cutEnding(line)
		kept[body] = true
	}

	var out strings.Builder
	next := 0 // The old line after the last one that was matched.
	for line := range strings.Lines(content) {
		body, ending := cutEnding(line)
		oldEnding := usual
		if same := places[body]; len(same) > 0 {
			i, _ := slices.BinarySearch(same, next)
			at := same[min(i, len(same)-1)]
			oldEnding, next = endings[at], at+1
		} else if next < len(bodies) && !kept[bodies[next]] {
			oldEnding, next = endings[next], next+1
		}
		if ending == "\n" {
			ending = oldEnding
		}
		out.WriteString(body + ending)
	}
	return out.String()
}

func cutEnding(line string) (body, ending string) {
	body, ends := strings.CutSuffix(line, "\n")
	if ends {
		body = strings.TrimSuffix(body, "\r")
	}
	return body, line[len(body):]
}
