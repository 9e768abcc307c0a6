package listing

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

var (
	// ErrBadFilter means that a filter passes a limit, or has a value that means nothing.
	ErrBadFilter = errors.New("bad filter")
	// ErrBadCursor means that a cursor is not one that the list gave.
	ErrBadCursor = errors.New("the cursor is not one of this list's")
)

// maxSearch bounds the bytes of a search.
const maxSearch = 256

// maxSessions bounds the names of a filter's Sessions.
const maxSessions = 100

// Filter says which runs a list has. The client's Filter documents its fields.
type Filter struct {
	Agent, Session     string
	Agents, Sessions   []string
	Origin, Trigger    string
	Tenant, User       string
	NoTenant           bool
	Labels             map[string]string
	Statuses           []events.Status
	Since, Until       time.Time
	Unknown            bool
	Search             string
	SkipErrors         bool
	Skill, Tool, Model string
	Scores             []string
	OwnScores          bool
}

// Check returns [ErrBadFilter], with the cause, for a filter that cannot be used.
func (f Filter) Check() error {
	if err := CheckSearch(f.Search); err != nil {
		return fmt.Errorf("%w: the search %w", ErrBadFilter, err)
	}
	if err := CheckScores(f.Scores); err != nil {
		return fmt.Errorf("%w: Scores %w", ErrBadFilter, err)
	}
	if err := events.CheckLabels(f.Labels); err != nil {
		return fmt.Errorf("%w: %w", ErrBadFilter, err)
	}
	if len(f.Sessions) > maxSessions {
		return fmt.Errorf("%w: it names %d sessions and the limit is %d", ErrBadFilter, len(f.Sessions), maxSessions)
	}
	for _, pattern := range f.Agents {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("%w: %q is not an agent's name or a glob pattern", ErrBadFilter, text.Line(pattern, 80))
		}
	}
	return nil
}

// Conditions is what a filter asks of a run's [Terms]: one or more from each of its lists.
type Conditions [][]string

// Conditions returns all of the filter but its times. It is given the names of the agents
// that there are, for the patterns of Agents.
func (f Filter) Conditions(agents []string) Conditions {
	c := f.fixedConditions()
	if f.Agents == nil {
		return c
	}
	allowed := []string{absentTerm}
	for _, agent := range agents {
		if f.allows(agent) {
			allowed = append(allowed, facet(facetAgent, agent))
		}
	}
	return append(c, allowed)
}

func (f Filter) allows(agent string) bool {
	return f.Agents == nil || text.MatchesAny(f.Agents, agent)
}

func (f Filter) fixedConditions() (c Conditions) {
	words, required := Terms{}, Terms{}
	words.addText(f.Search)
	if f.Search != "" && len(words) == 0 {
		required.add(absentTerm) // A search with no word must not pass for no search.
	}
	for _, word := range slices.Sorted(maps.Keys(words)) {
		if f.SkipErrors {
			required.add(word)
		} else {
			c = append(c, []string{word, errorMark + word})
		}
	}
	for kind, value := range map[string]string{
		facetAgent: f.Agent, facetSession: f.Session, facetTenant: f.Tenant, facetUser: f.User,
		facetSkill: f.Skill, facetTool: f.Tool, facetModel: f.Model, facetOrigin: f.Origin, facetTrigger: f.Trigger,
	} {
		required.addFacet(kind, value)
	}
	for name, value := range f.Labels {
		required.add(labelTerm(name, value))
	}
	if f.NoTenant {
		required.add(facet(facetTenant, ""))
	}
	if f.Unknown {
		required.add(unknownCallTerm)
	}
	for _, term := range slices.Sorted(maps.Keys(required)) {
		c = append(c, []string{term})
	}
	statuses, sessions := Terms{}, Terms{}
	for _, status := range f.Statuses {
		statuses.add(facet(facetStatus, string(status)))
	}
	for _, session := range f.Sessions {
		sessions.add(facet(facetSession, session))
	}
	for _, oneOf := range []Terms{statuses, sessions} {
		if len(oneOf) > 0 {
			c = append(c, slices.Sorted(maps.Keys(oneOf)))
		}
	}
	return c
}

// matcher returns the filter as a test of one run.
func (f Filter) matcher() func(*Summary) bool {
	conditions := f.fixedConditions()
	return func(s *Summary) bool {
		if s.Time.Before(f.Since) || !f.Until.IsZero() && s.Time.After(f.Until) || !f.allows(s.Agent) {
			return false
		}
		terms := s.Terms()
		return !slices.ContainsFunc(conditions, func(oneOf []string) bool { return !slices.ContainsFunc(oneOf, terms.has) })
	}
}

// needsLog reports whether the filter asks about more than a run's start and end.
func (f Filter) needsLog() bool { return cmp.Or(f.Search, f.Skill, f.Tool, f.Model) != "" }

// admits reports whether the filter takes runs with a status.
func (f Filter) admits(status events.Status) bool {
	return len(f.Statuses) == 0 || slices.Contains(f.Statuses, status)
}

// onlyUnended reports whether no run that has ended can match.
func (f Filter) onlyUnended() bool {
	unended := []events.Status{events.StatusQueued, events.StatusRunning, events.StatusWaiting}
	return len(f.Statuses) > 0 && !slices.ContainsFunc(f.Statuses, func(s events.Status) bool { return !slices.Contains(unended, s) })
}

// sessionKey returns the one stored session that the filter names, or "" if it may be anyone's.
func (f Filter) sessionKey() string {
	if f.Session == "" || f.User == "" || f.Tenant == "" && !f.NoTenant {
		return ""
	}
	return events.Ref{Session: f.Session, Owner: events.Owner{Tenant: f.Tenant, User: f.User}}.SessionKey()
}

var statuses = []string{
	string(events.StatusQueued), string(events.StatusRunning), string(events.StatusWaiting), string(events.StatusCompleted),
	string(events.StatusMaxSteps), string(events.StatusOverBudget), string(events.StatusCancelled), string(events.StatusError),
}

// StatusNames returns the statuses that a filter may name.
func StatusNames() []string { return slices.Clone(statuses) }

// ParseStatuses reads the values of a flag or a parameter, each a list with commas or empty.
// The error's message follows the name of that flag or parameter.
func ParseStatuses(lists []string) (parsed []events.Status, _ error) {
	for _, list := range lists {
		if list == "" {
			continue
		}
		for status := range strings.SplitSeq(list, ",") {
			status = strings.TrimSpace(status)
			if !slices.Contains(statuses, status) {
				return nil, fmt.Errorf("has no %q; %s", text.Line(status, 40), text.Hint(status, statuses))
			}
			parsed = append(parsed, events.Status(status))
		}
	}
	return parsed, nil
}

// ParseLabels reads the values of a flag or a parameter, each NAME=VALUE. The error's message
// follows the name of that flag or parameter.
func ParseLabels(pairs []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, pair := range pairs {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, fmt.Errorf("takes NAME=VALUE, and not %q", text.Line(pair, 80))
		}
		if earlier, given := labels[name]; given && earlier != value {
			return nil, fmt.Errorf("gives %q two values, and a run has only one", text.Line(name, 80))
		}
		labels[name] = value
	}
	if err := events.CheckLabels(labels); err != nil {
		return nil, fmt.Errorf("matches no run: %w", err)
	}
	return labels, nil
}

// ParseUntil is [text.ParseSince], except that a date means the end of its day.
func ParseUntil(until string) (time.Time, error) {
	if day, err := time.ParseInLocation(time.DateOnly, until, time.Local); err == nil {
		return day.AddDate(0, 0, 1).Add(-time.Nanosecond), nil
	}
	return text.ParseSince(until)
}

// CheckSearch returns an error for a search that is too long. Its message follows the name of a flag or parameter.
func CheckSearch(search string) error {
	if len(search) > maxSearch {
		return fmt.Errorf("has %d bytes and the limit is %d; use fewer words", len(search), maxSearch)
	}
	return nil
}

// Sort is the order of a list of runs. The client's Sort documents its values.
type Sort string

// The orders.
const (
	SortNewest Sort = "newest"
	SortCost   Sort = "cost"
	SortTime   Sort = "time"
)

// SortNames returns the orders that a list may have.
func SortNames() []string { return []string{string(SortNewest), string(SortCost), string(SortTime)} }

// Check returns an error for an unknown order. "" is [SortNewest]. The error's message follows
// the name of a flag or parameter.
func (s Sort) Check() error {
	if s != "" && !slices.Contains(SortNames(), string(s)) {
		return fmt.Errorf("has no %q; %s", text.Line(string(s), 40), text.Hint(string(s), SortNames()))
	}
	return nil
}

// Position is where a run that has started comes in a list: the greatest first.
type Position struct {
	Rank int64
	Seq  uint64
}

func (p Position) compare(q Position) int {
	return cmp.Or(cmp.Compare(p.Rank, q.Rank), cmp.Compare(p.Seq, q.Seq))
}

// Position returns where a run comes in this order.
func (s Sort) Position(r Run) Position {
	// Runs whose model has no price go by their tokens, after those that cost anything.
	const priced, mostDollars = 1 << 40, 1e9
	p := Position{Seq: r.Seq}
	switch {
	case s == SortCost && r.Usage.Dollars > 0:
		p.Rank = priced + int64(math.Round(min(r.Usage.Dollars, mostDollars)*1e9))
	case s == SortCost:
		p.Rank = min(int64(r.Usage.Input)+int64(r.Usage.Output), priced-1)
	case s == SortTime && !r.Ended.IsZero():
		p.Rank = max(r.Ended.Sub(r.Time).Microseconds(), 0) + 1
	}
	return p
}

// Totals is what some runs add up to.
type Totals struct {
	Runs  int
	Usage events.Usage
}
