package listing

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"

	"github.com/keel-agents/keel/internal/text"
)

// Terms is a set of the words of a run's text, and of its facets: its agent, its tools and the
// like. A term has no ASCII but lower-case letters and digits, so SQLite's "ascii" tokenizer
// keeps it whole, and it needs no escaping in a query.
type Terms map[string]struct{}

// String returns the terms in order, with a space between them.
func (t Terms) String() string { return strings.Join(slices.Sorted(maps.Keys(t)), " ") }

func (t Terms) add(term string) { t[term] = struct{}{} }

func (t Terms) has(term string) bool {
	_, ok := t[term]
	return ok
}

// The kinds of facet.
const (
	facetAgent   = "a"
	facetSession = "c"
	facetOrigin  = "f"
	facetTrigger = "g"
	facetLabel   = "l"
	facetModel   = "m"
	facetTenant  = "o"
	facetStatus  = "s"
	facetSkill   = "k"
	facetTool    = "t"
	facetUser    = "u"
)

// facetMark begins every facet. It is punctuation, which no word has, so text cannot pass for a facet.
const facetMark = "§"

// errorMark begins each word of a run's error, so that a search can leave those out.
const errorMark = "¶"

const (
	unknownCallTerm = facetMark + "unknown"
	// absentTerm is one that no run has.
	absentTerm = facetMark + "absent"
)

// facet returns the term for a value, which may be any text. The hash is too long for
// anyone to find a name with the term of another tenant's.
func facet(kind, value string) string {
	sum := sha256.Sum256([]byte(value))
	return facetMark + kind + hex.EncodeToString(sum[:12])
}

func labelTerm(name, value string) string { return facet(facetLabel, name+"\x00"+value) }

func (t Terms) addFacet(kind, value string) {
	if value != "" {
		t.add(facet(kind, value))
	}
}

func (t Terms) addError(message string) {
	words := Terms{}
	words.addText(message)
	for word := range words {
		t.add(errorMark + word)
	}
}

// addJSON adds the keys and values of a JSON value, with their escapes decoded.
func (t Terms) addJSON(raw json.RawMessage) { t.addValue(gjson.ParseBytes(raw)) }

func (t Terms) addValue(value gjson.Result) {
	switch value.Type {
	case gjson.String:
		t.addText(value.Str)
	case gjson.JSON:
		value.ForEach(func(key, member gjson.Result) bool {
			t.addText(key.Str)
			t.addValue(member)
			return true
		})
	default:
		t.addText(value.Raw)
	}
}

// maxWord is how many bytes of a word count.
const maxWord = 64

// addText adds the words of a text. A word is a run of letters and digits, or one symbol such as an
// emoji. In a script that has no spaces between words, every short sequence of characters is one.
func (t Terms) addText(s string) {
	for s = fold(s); s != ""; {
		first, size := utf8.DecodeRuneInString(s)
		kind := classOf(first)
		end := size
		if kind == spaced || kind == unspaced {
			end = lengthOf(s, kind)
		}
		switch kind {
		case spaced, symbol:
			t.addWord(text.Prefix(s[:end], maxWord))
		case unspaced:
			t.addGrams(s[:end])
		}
		s = s[end:]
	}
}

func (t Terms) addWord(word string) {
	if !t.has(word) {
		t.add(strings.Clone(word)) // Or it would keep the whole text alive.
	}
}

// addGrams adds every sequence of up to three characters, or of two from a Chinese or Korean
// one, since each of those says more. A text then has all the terms of any part of it.
func (t Terms) addGrams(s string) {
	for start, first := range s {
		longest := 3
		if unicode.In(first, unicode.Han, unicode.Hangul) {
			longest = 2
		}
		for end := start; longest > 0 && end < len(s); longest-- {
			_, size := utf8.DecodeRuneInString(s[end:])
			end += size
			t.addWord(s[start:end])
		}
	}
}

// class is the part that a character plays in words.
type class int

const (
	separator class = iota
	spaced
	unspaced
	symbol
)

// unspacedScripts has Hangul too, since Korean joins particles to its words.
var unspacedScripts = []*unicode.RangeTable{
	unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Hangul, unicode.Bopomofo, unicode.Yi,
	unicode.Thai, unicode.Lao, unicode.Khmer, unicode.Myanmar, unicode.Tibetan, unicode.Javanese, unicode.Balinese,
}

// prolongedSound is part of Japanese words, and Unicode gives it to no script.
const prolongedSound = 'ー'

func classOf(r rune) class {
	switch {
	case 'a' <= r && r <= 'z', '0' <= r && r <= '9':
		return spaced
	case r < utf8.RuneSelf, r == utf8.RuneError:
		return separator
	case unicode.In(r, unicode.So, unicode.Sc):
		return symbol
	case !unicode.In(r, unicode.L, unicode.N, unicode.M):
		return separator
	case r == prolongedSound, unicode.In(r, unspacedScripts...):
		return unspaced
	default:
		return spaced
	}
}

// lengthOf returns how many bytes at the start of s are characters of a class.
func lengthOf(s string, kind class) int {
	for i, r := range s {
		if classOf(r) != kind {
			return i
		}
	}
	return len(s)
}

// fold removes the differences that a search ignores: case, accents, width and ligatures.
func fold(s string) string {
	if !strings.ContainsFunc(s, func(r rune) bool { return r >= utf8.RuneSelf }) {
		return strings.ToLower(s)
	}
	return norm.NFC.String(strings.Map(withoutAccent, cases.Fold().String(norm.NFKD.String(s))))
}

// withoutAccent maps a decomposed character. It drops the marks that people often leave out, and
// keeps those that make another letter, as in Hindi, Thai or Japanese.
func withoutAccent(r rune) rune {
	switch {
	case r < utf8.RuneSelf:
		return unicode.ToLower(r)
	case r == '\u200b': // A space of no width parts words.
		return ' '
	case 0x300 <= r && r <= 0x36f, // Latin, Greek and Cyrillic.
		0x591 <= r && r <= 0x6ed && unicode.Is(unicode.Mn, r), r == 'ـ', // Hebrew and Arabic.
		unicode.In(r, unicode.Cf, unicode.Variation_Selector):
		return -1
	}
	if plain, ok := undecomposed[r]; ok {
		return plain
	}
	return r
}

// undecomposed has the letters whose accent Unicode does not count as one.
var undecomposed = map[rune]rune{'ø': 'o', 'ł': 'l', 'đ': 'd', 'ħ': 'h', 'ı': 'i'}
