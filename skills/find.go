package skills

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/keel-agents/keel/internal/text"
)

// maxQueryBytes bounds the work of one search.
const maxQueryBytes = 500

// CheckQuery says why no skill could ever meet a query.
func CheckQuery(q Query) error {
	if q.Trigger != "" && !slices.Contains(TriggerTypes(), string(q.Trigger)) {
		return fmt.Errorf("%q is not a type of trigger; choose from %s", q.Trigger, strings.Join(TriggerTypes(), ", "))
	}
	return nil
}

// PageRequest asks a runtime for the skills that meet a query, from an offset.
type PageRequest struct {
	Query
	Offset int `json:"offset,omitempty"`
}

// Page answers it with as many skills as any NATS server takes in one message.
type Page struct {
	Skills []Skill `json:"skills"`
	More   bool    `json:"more,omitempty"`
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
	tag, category, intent := fold(q.Tag), fold(q.Category), fold(q.Intent)
	isTag := func(t string) bool { return fold(t) == tag }
	isIntent := func(pattern string) bool {
		return strings.Contains(intent, pattern) || strings.Contains(pattern, intent)
	}
	for _, e := range ix.entries {
		if (q.Trigger == "" || e.Trigger.Type == q.Trigger) &&
			(tag == "" || slices.ContainsFunc(e.Tags, isTag)) &&
			(category == "" || fold(e.Category) == category) &&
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

// rank keeps the entries that have any word of the query. A rare word counts for
// more than a common one, and the very id for more than all.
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
