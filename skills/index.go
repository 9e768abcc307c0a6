package skills

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools/protect"
)

// Index is an immutable set of skills, from [Registry.Snapshot]. It is safe for concurrent use. The slices
// that it returns, and those in its skills, are shared: do not modify them.
type Index struct {
	*catalog
	// entries is in the order of ids.
	entries []*entry
	ids     []string
	summary func() string
}

// catalog is what an index shares with those that [Index.Filter] makes from it.
type catalog struct {
	all      []*entry
	problems []Problem
	intents  func() *trie
	policy   func() protect.Policy
}

func newIndex(entries []*entry, problems []Problem, policy func() protect.Policy) *Index {
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(a.ID, b.ID) })
	sortProblems(problems)
	c := &catalog{all: entries, problems: problems, policy: policy, intents: sync.OnceValue(func() *trie { return intentsOf(entries) })}
	return c.index(entries)
}

func sortProblems(problems []Problem) {
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Line, b.Line)) })
}

func (c *catalog) index(entries []*entry) *Index {
	ix := &Index{catalog: c, entries: entries, ids: make([]string, len(entries))}
	for i, e := range entries {
		ix.ids[i] = e.ID
	}
	ix.summary = sync.OnceValue(func() string { return summarize(entries) })
	return ix
}

// IDs returns the ids, sorted.
func (ix *Index) IDs() []string { return ix.ids }

// Problems returns what is wrong on disk, sorted by path. A skill with a problem is
// still in the index if it had a good version before.
func (ix *Index) Problems() []Problem { return ix.problems }

// Check returns [Index.Problems], and those that would fail a run: a missing dependency, and a cycle.
func (ix *Index) Check() []Problem {
	problems := slices.Clone(ix.problems)
	for _, e := range ix.entries {
		if _, err := ix.withDependencies(e.ID); err != nil {
			problems = append(problems, Problem{Path: e.Path, Line: e.dependenciesLine, ID: e.ID, Err: err})
		}
	}
	sortProblems(problems)
	return problems
}

// Get returns the skill with an id, and whether there is one. A skill from disk comes without its Body.
func (ix *Index) Get(id string) (Skill, bool) {
	if e := ix.entry(id); e != nil {
		return e.Skill, true
	}
	return Skill{}, false
}

// Read is like [Index.Get], but also reads the Body. It fails if there is no such skill, or if its file
// cannot be read and no earlier version is cached.
func (ix *Index) Read(id string) (Skill, error) {
	e := ix.entry(id)
	if e == nil {
		return Skill{}, ix.unknown(id)
	}
	s := e.Skill
	body, err := e.body()
	s.Body = body
	return s, err
}

// Filter returns an index of the skills whose ids allow accepts.
func (ix *Index) Filter(allow func(id string) bool) *Index {
	allowed := slices.DeleteFunc(slices.Clone(ix.entries), func(e *entry) bool { return !allow(e.ID) })
	if len(allowed) == len(ix.entries) {
		return ix
	}
	return ix.index(allowed)
}

// ForModel returns an index of the skills that a model may list and load: those without
// DisableModelInvocation, and the one that leads its run with its dependencies, whose files it may need.
// leading is "" if none does.
func (ix *Index) ForModel(leading string) *Index {
	if !slices.ContainsFunc(ix.entries, func(e *entry) bool { return e.DisableModelInvocation }) {
		return ix
	}
	inUse, _ := ix.withDependencies(leading) // Instructions reports the error.
	return ix.Filter(func(id string) bool {
		e := ix.entry(id)
		return !e.DisableModelInvocation || slices.Contains(inUse, e)
	})
}

func (ix *Index) entry(id string) *entry {
	if i, found := slices.BinarySearch(ix.ids, id); found {
		return ix.entries[i]
	}
	return nil
}

// unknown returns the same error for a skill that was filtered out as for one that does not exist, so that a
// model learns nothing of skills that it may not use.
func (ix *Index) unknown(id string) error {
	return fmt.Errorf("no skill %q is available%s", text.Prefix(id, maxIDBytes), suggest(id, ix.ids))
}

// suggest returns a hint with the nearest known word, or "". It never lists the choices, of which there may
// be thousands.
func suggest(word string, known []string) string {
	if nearest := text.Nearest(word, known); nearest != "" {
		return fmt.Sprintf(" (did you mean %q?)", nearest)
	}
	return ""
}

// entry is one valid version of a skill.
type entry struct {
	Skill
	// folder holds the skill's files, and has no link in its path. A skill from Go has none.
	folder string
	// frontMatter tells this version of the file from later ones.
	frontMatter      string
	dependenciesLine int
	// lastBody is used once the file is broken or gone.
	lastBody atomic.Pointer[string]
	terms    func() terms
}

func newEntry(s Skill) *entry {
	return &entry{Skill: s, terms: sync.OnceValue(func() terms { return termsOf(s) })}
}

// body reads what follows the front matter.
func (e *entry) body() (string, error) {
	if e.Path == "" {
		return e.Body, nil
	}
	doc, err := readDocument(e.Path, maxFileBytes)
	if err == nil && !doc.whole {
		err = errTooLarge
	}
	if err == nil && doc.frontMatter == e.frontMatter {
		e.lastBody.Store(&doc.body)
		return doc.body, nil
	}
	if last := e.lastBody.Load(); last != nil {
		return *last, nil
	}
	if err != nil {
		return "", fmt.Errorf("read the skill %q: %w", e.ID, withoutPath(err))
	}
	return doc.body, nil
}

// instructions is the body and the examples, as a model reads them.
func (e *entry) instructions() (string, error) {
	body, err := e.body()
	if err != nil {
		return "", err
	}
	var out strings.Builder
	out.WriteString(strings.TrimSpace(body))
	if out.Len() == 0 {
		out.WriteString(e.Description)
	}
	if len(e.Examples) > 0 {
		out.WriteString("\n\n## Examples")
	}
	for _, example := range e.Examples {
		fmt.Fprintf(&out, "\n\nInput: %s\nOutput: %s", example.Input, example.Output)
	}
	return out.String(), nil
}
