package skills

import (
	"bytes"
	"unicode/utf8"
)

// trie holds folded patterns byte by byte, so that the cost of a match does not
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

// patterns returns the skill's intent patterns, folded.
func (e *entry) patterns() (folded []string) {
	if e.Trigger.Type != TriggerIntent {
		return nil
	}
	for _, pattern := range e.Trigger.Patterns {
		if pattern = fold(pattern); pattern != "" {
			folded = append(folded, pattern)
		}
	}
	return folded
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

// Match returns the skill with the longest intent pattern that occurs in the
// prompt. Of two as long, the one with the lesser id wins.
func (ix *Index) Match(prompt string) (Skill, bool) {
	root := ix.intents()
	if len(root.children) == 0 {
		return Skill{}, false
	}
	prompt = fold(prompt)
	found := map[*trie]bool{}
	for start := range prompt {
		for t, i := root, start; i < len(prompt); i++ {
			if t = t.child(prompt[i]); t == nil {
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
