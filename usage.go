package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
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
)

// Check returns an error unless b is one of the constants.
func (b UsageBy) Check() error {
	if !slices.Contains([]UsageBy{ByTenant, ByUser, ByAgent, ByModel, ByDay}, b) {
		return fmt.Errorf("takes tenant, user, agent, model or day, and not %q", text.Line(string(b), 40))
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
	// Runs counts sub-agents' runs too, and no prompt that was refused. A run counts under the model that it began with.
	Runs int `json:"runs"`
	// Tokens is Input plus Output. Cached is the part of Input that came from a provider's cache.
	Tokens int `json:"tokens"`
	Input  int `json:"input"`
	Output int `json:"output"`
	Cached int `json:"cached"`
	// Dollars leaves out the models that have no price.
	Dollars float64 `json:"dollars"`
}

// Usage returns the runs, tokens and dollars of each group, in the order of their names. It has every
// model call that was logged before it was called, even of runs that have since been erased, and
// needs no runtime to be up. It returns [ErrBadFilter] for an unknown f.By.
func (c *Client) Usage(ctx context.Context, f UsageFilter) ([]UsageTotal, error) {
	f.By = cmp.Or(f.By, ByAgent)
	if err := f.By.Check(); err != nil {
		return nil, fmt.Errorf("%w: By %w", ErrBadFilter, err)
	}
	rows, _, err := c.store().Usage(ctx, f.Since.UTC().Format(time.DateOnly))
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = ErrNoStreams
	}
	if err != nil {
		return nil, err
	}
	groups := map[UsageTotal]UsageTotal{}
	for _, row := range rows {
		if !f.matches(row.Key) || row.Runs == 0 && row.Own == (events.Usage{}) {
			continue
		}
		group := f.By.groupOf(row.Key)
		sum, used := cmp.Or(groups[group], group), row.Own
		sum.Runs, sum.Tokens, sum.Dollars = sum.Runs+row.Runs, sum.Tokens+used.Input+used.Output, sum.Dollars+used.Dollars
		sum.Input, sum.Output, sum.Cached = sum.Input+used.Input, sum.Output+used.Output, sum.Cached+used.Cached
		groups[group] = sum
	}
	totals := slices.SortedFunc(maps.Values(groups), func(a, b UsageTotal) int {
		return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.User+a.Agent+a.Model+a.Day, b.User+b.Agent+b.Model+b.Day))
	})
	for i := range totals {
		totals[i].Dollars = math.Round(totals[i].Dollars*1e9) / 1e9 // Or the last digits would depend on the order of the sum.
	}
	return totals, nil
}

func (f UsageFilter) matches(k kv.UsageKey) bool {
	named := cmp.Or(f.Tenant, k.Tenant) == k.Tenant && cmp.Or(f.User, k.User) == k.User && cmp.Or(f.Agent, k.Agent) == k.Agent
	return named && (f.Match == nil || f.Match(k.Agent, events.Owner{Tenant: k.Tenant, User: k.User}))
}

// groupOf returns an empty total with the names of a row's group.
func (b UsageBy) groupOf(k kv.UsageKey) UsageTotal {
	switch b {
	case ByTenant:
		return UsageTotal{Tenant: k.Tenant}
	case ByUser:
		return UsageTotal{Tenant: k.Tenant, User: k.User}
	case ByModel:
		return UsageTotal{Model: k.Model}
	case ByDay:
		return UsageTotal{Day: k.Day}
	default:
		return UsageTotal{Agent: k.Agent}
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
