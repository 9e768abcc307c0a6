package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// UsageBy is what usage is grouped by.
type UsageBy string

// The ways to group usage. A user is one tenant's, so [ByUser] names the tenant too.
const (
	ByTenant UsageBy = "tenant"
	ByUser   UsageBy = "user"
	ByAgent  UsageBy = "agent"
	ByModel  UsageBy = "model"
	ByDay    UsageBy = "day"
	// BySpec compares the versions of each agent. It leaves out the runs that took no step.
	BySpec UsageBy = "spec"
)

// Check returns an error unless b is one of the constants.
func (b UsageBy) Check() error {
	if !slices.Contains([]UsageBy{ByTenant, ByUser, ByAgent, ByModel, ByDay, BySpec}, b) {
		return fmt.Errorf("takes tenant, user, agent, model, day or spec, and not %q", text.Line(string(b), 40))
	}
	return nil
}

// UsageFilter chooses the usage to total. The zero value is all of it, by agent.
type UsageFilter struct {
	By UsageBy
	// Since is the first day to count. Totals are kept by the day in UTC, so all of that day counts.
	Since time.Time
	// Tenant, User and Agent, where they are set, keep only what has that name.
	Tenant, User, Agent string
	// Match, if set, keeps only the usage of the agents and owners for which it is true.
	Match func(agent string, owner events.Owner) bool
	// OwnScores counts only the scores that each run's own user gave, for someone who may not read others.
	OwnScores bool
}

// UsageTotal is what one group has used. Only the names that it is grouped by are set, and they are
// empty for the runs that have none.
type UsageTotal struct {
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
	Agent  string `json:"agent,omitempty"`
	Model  string `json:"model,omitempty"`
	// Day is in UTC, as 2006-01-02.
	Day string `json:"day,omitempty"`
	// Spec is the start of the hash of an agent's definition, as in step.start, and FirstUsed is
	// when the first of the runs that are counted began to use it.
	Spec      string    `json:"spec,omitempty"`
	FirstUsed time.Time `json:"first_used,omitzero"`
	// Runs counts sub-agents' runs too, and no prompt that was refused. A run counts under the model that it began with.
	Runs int `json:"runs"`
	// Tokens is Input plus Output. Cached is the part of Input that came from a provider's cache.
	Tokens int `json:"tokens"`
	Input  int `json:"input"`
	Output int `json:"output"`
	Cached int `json:"cached"`
	// Dollars leaves out the models that have no price.
	Dollars float64 `json:"dollars"`
	// Scores has the mean of each score, by name, over the group's runs that are still stored.
	Scores map[string]MeanScore `json:"scores,omitempty"`
}

// MeanScore is the mean of some scores, and how many they are.
type MeanScore struct {
	Mean  float64 `json:"mean"`
	Count int     `json:"count"`
}

// Usage returns the runs, tokens, dollars and mean scores of each group, in the order of their names, with
// an agent's specs oldest first. It has every model call that was logged before it was called, even of runs
// that have since been erased, and needs no runtime to be up.
// It returns [ErrBadFilter] for an unknown f.By.
func (c *Client) Usage(ctx context.Context, f UsageFilter) ([]UsageTotal, error) {
	f.By = cmp.Or(f.By, ByAgent)
	if err := f.By.Check(); err != nil {
		return nil, fmt.Errorf("%w: By %w", ErrBadFilter, err)
	}
	since := f.Since.UTC().Format(time.DateOnly)
	rows, _, err := c.store().Usage(ctx, since)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = ErrNoStreams
	}
	if err != nil {
		return nil, err
	}
	scored, err := c.store().ScoredRuns(ctx, func(run kv.ScoredRun) bool { return run.Usage.Day >= since && f.matches(run.Usage) })
	if err != nil {
		return nil, err
	}
	sums, scores := f.sumRows(rows), f.groupScores(scored)
	var totals []UsageTotal
	for group, sum := range sums {
		totals = append(totals, totalOf(group, sum, scores[group]))
	}
	slices.SortFunc(totals, func(a, b UsageTotal) int {
		return cmp.Or(
			cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.User+a.Agent+a.Model+a.Day, b.User+b.Agent+b.Model+b.Day),
			a.FirstUsed.Compare(b.FirstUsed), cmp.Compare(a.Spec, b.Spec),
		)
	})
	return totals, nil
}

// sumRows adds up the rows that match, by group.
func (f UsageFilter) sumRows(rows []kv.UsageRow) map[kv.UsageKey]kv.UsageRow {
	sums := map[kv.UsageKey]kv.UsageRow{}
	for _, row := range rows {
		if f.By == BySpec {
			row.Runs = row.Pinned
		}
		if f.matches(row.Key) && (row.Runs > 0 || row.Own != events.Usage{}) {
			group := f.By.groupOf(row.Key)
			sums[group] = sums[group].Plus(row)
		}
	}
	return sums
}

func (f UsageFilter) groupScores(runs map[string]kv.ScoredRun) map[kv.UsageKey][]events.Score {
	groups := map[kv.UsageKey][]events.Score{}
	for _, run := range runs {
		scores, group := run.Scores, f.By.groupOf(run.Usage)
		if f.OwnScores {
			scores = run.OwnScores()
		}
		groups[group] = append(groups[group], scores...)
	}
	return groups
}

func totalOf(group kv.UsageKey, sum kv.UsageRow, scores []events.Score) UsageTotal {
	used := sum.Own
	total := UsageTotal{
		Tenant: group.Tenant, User: group.User, Agent: group.Agent, Model: group.Model, Day: group.Day, Spec: group.Spec,
		Runs: sum.Runs, Tokens: used.Input + used.Output, Input: used.Input, Output: used.Output, Cached: used.Cached,
		Dollars: roundSum(used.Dollars), Scores: meanScores(scores),
	}
	if group.Spec != "" && sum.FirstPinned > 0 {
		total.FirstUsed = time.UnixMilli(sum.FirstPinned).UTC()
	}
	return total
}

func meanScores(scores []events.Score) map[string]MeanScore {
	if len(scores) == 0 {
		return nil
	}
	sums, counts := map[string]float64{}, map[string]int{}
	for _, score := range scores {
		sums[score.Name] += score.Value
		counts[score.Name]++
	}
	means := map[string]MeanScore{}
	for name, count := range counts {
		means[name] = MeanScore{Mean: roundSum(sums[name] / float64(count)), Count: count}
	}
	return means
}

// roundSum drops the last digits, which depend on the order of the sum.
func roundSum(x float64) float64 { return math.Round(x*1e9) / 1e9 }

func (f UsageFilter) matches(k kv.UsageKey) bool {
	named := cmp.Or(f.Tenant, k.Tenant) == k.Tenant && cmp.Or(f.User, k.User) == k.User && cmp.Or(f.Agent, k.Agent) == k.Agent
	if f.By == BySpec && k.Spec == "" {
		return false
	}
	return named && (f.Match == nil || f.Match(k.Agent, events.Owner{Tenant: k.Tenant, User: k.User}))
}

// groupOf returns a row's key with only the names of its group.
func (b UsageBy) groupOf(k kv.UsageKey) kv.UsageKey {
	switch b {
	case ByTenant:
		return kv.UsageKey{Tenant: k.Tenant}
	case ByUser:
		return kv.UsageKey{Tenant: k.Tenant, User: k.User}
	case ByModel:
		return kv.UsageKey{Model: k.Model}
	case ByDay:
		return kv.UsageKey{Day: k.Day}
	case BySpec:
		return kv.UsageKey{Agent: k.Agent, Spec: k.Spec}
	default:
		return kv.UsageKey{Agent: k.Agent}
	}
}

// keepUsage adds the log to the stored totals, before some of it is erased. A store that refuses
// the write, as a full one does, must still be able to erase.
func (c *Client) keepUsage(ctx context.Context) error {
	err := c.store().FoldUsage(ctx)
	_, refused := errors.AsType[*jetstream.APIError](err)
	noBucket := errors.Is(err, jetstream.ErrNoStreamResponse) // No runtime of this version has started on the store.
	if err == nil || refused && !bus.Unavailable(err) || noBucket {
		return nil
	}
	return fmt.Errorf("add the runs' usage to the totals: %w", err)
}
