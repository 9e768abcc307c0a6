package skills

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"

	"github.com/keel-agents/keel/internal/text"
)

// Query selects the skills that meet all of its set fields, in any letter case.
type Query struct {
	// Text is words, any of which may be in the id, description, tags, category or patterns.
	Text     string `json:"text,omitempty"`
	Tag      string `json:"tag,omitempty"`
	Category string `json:"category,omitempty"`
	// Intent is a prompt that holds one of the skill's patterns, or is a part of one.
	Intent  string      `json:"intent,omitempty"`
	Trigger TriggerType `json:"trigger,omitempty"`
}

// maxQueryBytes bounds the work of one search.
const maxQueryBytes = 500

// Check returns an error if the query's Trigger is not a type of trigger.
func (q Query) Check() error {
	if q.Trigger != "" && !slices.Contains(TriggerTypes(), string(q.Trigger)) {
		return fmt.Errorf("%q is not a type of trigger; choose from %s", q.Trigger, strings.Join(TriggerTypes(), ", "))
	}
	return nil
}

// ListRequest asks a runtime for the skills that meet a query, from an offset.
type ListRequest struct {
	Query
	Offset int `json:"offset,omitempty"`
	// Problems asks for what is wrong with the skills, in place of the skills.
	Problems bool `json:"problems,omitempty"`
}

// ListResponse answers a [ListRequest] with as many skills as fit in one NATS message. If More is set, ask
// again from a later offset.
type ListResponse struct {
	Skills []Skill `json:"skills"`
	More   bool    `json:"more,omitempty"`
	// Problems is set if the request asked for them.
	Problems []ListedProblem `json:"problems,omitempty"`
}

// ListedProblem is a [Problem] as a runtime reports it.
type ListedProblem struct {
	// ID is the skill's id, or the best guess at it.
	ID string `json:"id"`
	// Message begins with the file and the line, if there are any.
	Message string `json:"message"`
}

// Find returns the skills that meet a query, in the order of their ids or, with
// Text, the best first.
func (ix *Index) Find(q Query) []Skill {
	entries := ix.find(q)
	found := make([]Skill, len(entries))
	for i, e := range entries {
		found[i] = e.Skill
	}
	return found
}

func (ix *Index) find(q Query) (found []*entry) {
	tag, category, intent := normalize(q.Tag), normalize(q.Category), normalize(q.Intent)
	isTag := func(t string) bool { return normalize(t) == tag }
	isIntent := func(pattern string) bool {
		return strings.Contains(intent, pattern) || strings.Contains(pattern, intent)
	}
	for _, e := range ix.entries {
		if (q.Trigger == "" || e.Trigger.Type == q.Trigger) &&
			(tag == "" || slices.ContainsFunc(e.Tags, isTag)) &&
			(category == "" || normalize(e.Category) == category) &&
			(intent == "" || slices.ContainsFunc(e.patterns(), isIntent)) {
			found = append(found, e)
		}
	}
	return rank(found, strings.TrimSpace(text.Prefix(q.Text, maxQueryBytes)))
}

// terms is a skill's words, each with a space on both sides.
type terms struct{ id, labels, description string }

func termsOf(s Skill) terms {
	spaced := func(texts ...string) string { return " " + strings.Join(words(strings.Join(texts, " ")), " ") + " " }
	return terms{
		id:          spaced(s.ID),
		labels:      spaced(slices.Concat(s.Tags, s.Trigger.Patterns, []string{s.Category})...),
		description: spaced(s.Description),
	}
}

// weight counts a whole word for more than the start of one, and an id for more than a description.
func (t terms) weight(word, stem string) (weight float64) {
	for i, field := range [...]string{t.description, t.labels, t.id} {
		if strings.Contains(field, word) {
			weight += 1 + float64(i)/2
		} else if strings.Contains(field, stem) {
			weight += 0.6 + float64(i)/4
		}
	}
	return weight
}

// rank keeps the entries that have any word of the query, best first. A rare word counts for more than a
// common one, and an exact match of the id beats all.
func rank(entries []*entry, query string) []*entry {
	wanted := slices.Compact(slices.Sorted(slices.Values(words(query))))
	if len(wanted) == 0 {
		return entries
	}
	scores := map[*entry]float64{}
	for _, word := range wanted {
		weights, whole, start := map[*entry]float64{}, " "+word+" ", " "+stem(word)
		for _, e := range entries {
			if weight := e.terms().weight(whole, start); weight > 0 {
				weights[e] = weight
			}
		}
		rarity := math.Log1p(float64(len(entries)) / float64(len(weights)))
		for e, weight := range weights {
			scores[e] += math.Sqrt(weight) * rarity
			if strings.EqualFold(e.ID, query) {
				scores[e] = math.Inf(1)
			}
		}
	}
	entries = slices.DeleteFunc(entries, func(e *entry) bool { return scores[e] == 0 })
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Or(cmp.Compare(scores[b], scores[a]), cmp.Compare(a.ID, b.ID)) })
	return entries
}

// stem lets "refunds" find "refund" and "refunding". One or two letters start too
// many words, and must be all of one.
func stem(word string) string {
	if len(word) <= 2 {
		return word + " "
	}
	for _, ending := range []string{"ing", "ies", "es", "ed", "s"} {
		if start, ok := strings.CutSuffix(word, ending); ok && len(start) >= 3 {
			return start
		}
	}
	return word
}

// trie holds normalized patterns byte by byte, so that the cost of a match does not
// grow with their number.
type trie struct {
	labels   []byte
	children []*trie
	// owners have the pattern that ends here, which has length characters.
	owners []*entry
	length int
}

func intentsOf(entries []*entry) *trie {
	root := new(trie)
	for _, e := range entries {
		for _, pattern := range e.patterns() {
			root.insert(pattern, e)
		}
	}
	return root
}

// patterns returns the skill's intent patterns, normalized.
func (e *entry) patterns() (normalized []string) {
	if e.Trigger.Type != TriggerIntent {
		return nil
	}
	for _, pattern := range e.Trigger.Patterns {
		pattern = normalize(pattern)
		if pattern != "" {
			normalized = append(normalized, pattern)
		}
	}
	return normalized
}

func (t *trie) insert(pattern string, owner *entry) {
	for _, label := range []byte(pattern) {
		next := t.child(label)
		if next == nil {
			next = new(trie)
			t.labels, t.children = append(t.labels, label), append(t.children, next)
		}
		t = next
	}
	t.owners, t.length = append(t.owners, owner), utf8.RuneCountInString(pattern)
}

func (t *trie) child(label byte) *trie {
	if i := bytes.IndexByte(t.labels, label); i >= 0 {
		return t.children[i]
	}
	return nil
}

// Match returns the skill with the longest intent pattern that occurs in the prompt, and whether there is
// one. A tie goes to the id that sorts first.
func (ix *Index) Match(prompt string) (Skill, bool) {
	root := ix.intents()
	if len(root.children) == 0 {
		return Skill{}, false
	}
	prompt = normalize(prompt)
	found := map[*trie]bool{}
	for start := range prompt {
		for t, i := root, start; i < len(prompt); i++ {
			t = t.child(prompt[i])
			if t == nil {
				break
			}
			if t.owners != nil {
				found[t] = true
			}
		}
	}
	var best Skill
	longest := 0
	for t := range found {
		for _, e := range t.owners {
			if (t.length > longest || t.length == longest && e.ID < best.ID) && ix.entry(e.ID) != nil {
				best, longest = e.Skill, t.length
			}
		}
	}
	return best, longest > 0
}

// normalize gives one spelling to texts that differ only in letter case, Unicode form, white space or the
// style of their apostrophes.
func normalize(s string) string {
	const acute, dotAbove = '\u0301', '\u0307'
	last := ' '
	return strings.TrimSuffix(norm.NFC.String(strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			r = ' '
			if last == ' ' {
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

// words splits text into normalized words. Scripts that put no space between words
// give every pair of characters instead.
func words(s string) (all []string) {
	isBreak := func(r rune) bool { return !unicode.In(r, unicode.Letter, unicode.Number, unicode.Mark) }
	for word := range strings.FieldsFuncSeq(normalize(s), isBreak) {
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
