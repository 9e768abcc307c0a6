package skills

import (
	"strings"
	"unicode"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// fold gives one spelling to texts that differ only in letter case, Unicode form,
// white space or the style of their apostrophes.
func fold(s string) string {
	const acute, dotAbove = '\u0301', '\u0307'
	last := ' '
	return strings.TrimSuffix(norm.NFC.String(strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			if r = ' '; last == ' ' {
				return -1
			}
		case r <= unicode.MaxASCII:
		case r == 'ı': // Turkish pairs I with ı, and İ with i.
			r = 'i'
		case r == '’' || r == '‘':
			r = '\''
		case r == dotAbove && last == 'i',
			r == acute && unicode.Is(unicode.Greek, last), // Greek capitals drop their accents.
			unicode.Is(unicode.Cf, r):
			return -1
		}
		last = r
		return r
	}, cases.Fold().String(norm.NFKD.String(s)))), " ")
}

// words splits text into folded words. Scripts that put no space between words
// give every pair of characters instead.
func words(s string) (all []string) {
	isBreak := func(r rune) bool { return !unicode.In(r, unicode.Letter, unicode.Number, unicode.Mark) }
	for word := range strings.FieldsFuncSeq(fold(s), isBreak) {
		for rest := []rune(word); len(rest) > 0; {
			n := 1
			for n < len(rest) && isUnspaced(rest[n]) == isUnspaced(rest[0]) {
				n++
			}
			if isUnspaced(rest[0]) {
				for i := range n {
					all = append(all, string(rest[i:min(i+2, n)]))
				}
			} else {
				all = append(all, string(rest[:n]))
			}
			rest = rest[n:]
		}
	}
	return all
}

func isUnspaced(r rune) bool {
	return r > unicode.MaxLatin1 && (r == 'ー' || unicode.In(r, unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Thai))
}
