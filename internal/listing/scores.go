package listing

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// Scores are not in the log, so no index has them. A list that filters by score reads them all,
// and then only the runs whose scores match.

// maxScoreTests bounds the conditions on scores in one filter.
const maxScoreTests = 16

// scoreTest is one condition on a run's scores, such as "helpful<1".
type scoreTest struct {
	name, operator string
	value          float64
}

var scoreTestSyntax = regexp.MustCompile(`^\s*([^\s<>=!]+)\s*(?:(<=|>=|!=|==|<|>|=)\s*(\S+)\s*)?$`)

// CheckScores returns an error for conditions on scores that cannot be used. Its message follows the
// name of a flag or parameter.
func CheckScores(conditions []string) error {
	_, err := parseScoreTests(conditions)
	return err
}

func parseScoreTests(conditions []string) (tests []scoreTest, _ error) {
	if len(conditions) > maxScoreTests {
		return nil, fmt.Errorf("has %d conditions and the limit is %d", len(conditions), maxScoreTests)
	}
	for _, condition := range conditions {
		test, ok := parseScoreTest(condition)
		if !ok {
			return nil, fmt.Errorf("takes a name, or a name with <, <=, =, !=, >= or > and a number, as in 'helpful<1', and not %q", text.Line(condition, 80))
		}
		tests = append(tests, test)
	}
	return tests, nil
}

func parseScoreTest(condition string) (_ scoreTest, ok bool) {
	parts := scoreTestSyntax.FindStringSubmatch(condition)
	if parts == nil {
		return scoreTest{}, false
	}
	value, err := strconv.ParseFloat(cmp.Or(parts[3], "0"), 64)
	return scoreTest{parts[1], parts[2], value}, err == nil && !math.IsNaN(value) && events.CheckScoreName(parts[1]) == nil
}

func (t scoreTest) passes(s events.Score) bool {
	if s.Name != t.name {
		return false
	}
	switch t.operator {
	case "<":
		return s.Value < t.value
	case "<=":
		return s.Value <= t.value
	case ">":
		return s.Value > t.value
	case ">=":
		return s.Value >= t.value
	case "=", "==":
		return s.Value == t.value
	case "!=":
		return s.Value != t.value
	default:
		return true
	}
}

// scoredStarts yields the run.started of each run whose scores meet a query's conditions, newest first.
func scoredStarts(ctx context.Context, b *bus.Bus, q Query) iter.Seq2[bus.Record, error] {
	return iterate.Over(func(emit func(bus.Record) error) error {
		tests, err := parseScoreTests(q.Filter.Scores)
		if err != nil {
			return err
		}
		found, err := kv.New(b).ScoredRuns(ctx, func(run kv.ScoredRun) bool { return q.mayInclude(run) && q.Filter.passes(run, tests) })
		if err != nil {
			return err
		}
		newestFirst := slices.SortedFunc(maps.Values(found), func(a, b kv.ScoredRun) int { return cmp.Compare(b.Seq, a.Seq) })
		for _, run := range newestFirst {
			start, err := startOf(ctx, b, run.Run)
			if err == nil {
				err = emit(start)
			}
			if err := ignoreErased(err); err != nil {
				return err
			}
		}
		return nil
	})
}

// mayInclude rules out the runs of other agents, callers and pages, which saves reading their logs.
func (q Query) mayInclude(run kv.ScoredRun) bool {
	f, k := q.Filter, run.Usage
	named := cmp.Or(f.Agent, k.Agent) == k.Agent && cmp.Or(f.Tenant, k.Tenant) == k.Tenant && cmp.Or(f.User, k.User) == k.User
	return named && f.allows(k.Agent) && (q.Sort != SortNewest || q.includes(Run{Seq: run.Seq}))
}

// passes reports whether each test is passed by one of a run's scores.
func (f Filter) passes(run kv.ScoredRun, tests []scoreTest) bool {
	scores := run.Scores
	if f.OwnScores {
		scores = run.OwnScores()
	}
	return !slices.ContainsFunc(tests, func(t scoreTest) bool { return !slices.ContainsFunc(scores, t.passes) })
}
