// Package quota enforces the quotas of keel.yaml. Begin at [Gate], which the HTTP API asks before it
// stores a prompt, and a worker before it starts a run or a step.
//
// Tokens and dollars come from the log, which each process follows in meter.go. That cannot stop
// a burst of prompts, so a limit on runs also has a count in the store, which runs.go compares and sets.
package quota

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// The values of [Quota.Per] and [Quota.Period].
const (
	perUser   = "user"
	perTenant = "tenant"
	perAgent  = "agent"
	day       = "day"
	month     = "month"
)

// Quota is an entry under quotas. A limit that is 0 is none.
type Quota struct {
	// Per is who has the quota, each for itself: user, tenant or agent.
	Per string `yaml:"per"`
	// Period is day or month, by the calendar in UTC.
	Period  string  `yaml:"period"`
	Dollars float64 `yaml:"dollars"`
	// Tokens counts input and output.
	Tokens int `yaml:"tokens"`
	Runs   int `yaml:"runs"`
}

// Check returns why the quota cannot be used, or nil.
func (q Quota) Check() error {
	switch {
	case !slices.Contains([]string{perUser, perTenant, perAgent}, q.Per):
		return fmt.Errorf("per must be user, tenant or agent, and not %q", text.Line(q.Per, 40))
	case q.Period != day && q.Period != month:
		return fmt.Errorf("period must be day or month, and not %q", text.Line(q.Period, 40))
	case q.Dollars <= 0 && q.Tokens <= 0 && q.Runs <= 0:
		return errors.New("it limits nothing; give it dollars, tokens or runs above 0")
	}
	return nil
}

// accountOf returns the account that a run counts in. A run with no user or no tenant has none of that kind.
func accountOf(per, period, agent string, owner events.Owner) (_ kv.Account, ok bool) {
	account := kv.Account{Per: per, Period: period}
	switch per {
	case perUser:
		account.Owner = owner
		return account, owner.User != ""
	case perTenant:
		account.Owner.Tenant = owner.Tenant
		return account, owner.Tenant != ""
	}
	account.Agent = agent
	return account, true
}

// bounds returns the first day of the period that has a time, and when the next period begins.
func bounds(period string, now time.Time) (since string, resets time.Time) {
	y, m, d := now.UTC().Date()
	if period == month {
		start := time.Date(y, m, 1, 0, 0, 0, 0, time.UTC)
		return start.Format(time.DateOnly), start.AddDate(0, 1, 0)
	}
	start := time.Date(y, m, d, 0, 0, 0, 0, time.UTC)
	return start.Format(time.DateOnly), start.AddDate(0, 0, 1)
}

// Gate decides what the quotas allow. It is safe for concurrent use. A nil Gate has no quotas, and
// with none, no method does any I/O.
type Gate struct {
	bus    *bus.Bus
	store  *kv.Store
	quotas atomic.Pointer[[]Quota]
	meter  *meter
}

// New returns a gate with no quotas.
func New(b *bus.Bus) *Gate {
	store := kv.New(b)
	g := &Gate{bus: b, store: store, meter: newMeter(store)}
	g.Set(nil)
	return g
}

// Set replaces the quotas, which must have passed [Quota.Check]. What was used before counts against them.
func (g *Gate) Set(quotas []Quota) { g.quotas.Store(&quotas) }

// Any reports whether there is a quota.
func (g *Gate) Any() bool { return g != nil && len(*g.quotas.Load()) > 0 }

// Covers reports whether any quota applies to a run.
func (g *Gate) Covers(ref events.Ref) bool { return len(g.balances(ref)) > 0 }

// LimitsSteps reports whether a quota of tokens or dollars applies to a run, which must then ask [Gate.CheckStep] before each step.
func (g *Gate) LimitsSteps(ref events.Ref) bool {
	return slices.ContainsFunc(g.balances(ref), func(b balance) bool { return b.Tokens > 0 || b.Dollars > 0 })
}

// CatchUp reads what has been logged, so that the next check has little to read.
func (g *Gate) CatchUp(ctx context.Context) error {
	if !g.Any() {
		return nil
	}
	return g.meter.fill(ctx, nil)
}

// balance is one quota as it applies to one run.
type balance struct {
	Quota
	account kv.Account
	// since, resets and used are those of the current period, once [meter.fill] has set them.
	since  string
	resets time.Time
	used   amount
}

func (g *Gate) balances(ref events.Ref) (all []balance) {
	if g == nil {
		return nil
	}
	for _, q := range *g.quotas.Load() {
		if account, applies := accountOf(q.Per, q.Period, ref.Agent, ref.Owner); applies {
			all = append(all, balance{Quota: q, account: account})
		}
	}
	return all
}

// current returns a run's balances, with all that has been logged. The one that resets last comes
// first, so that a refusal gives a time at which it is worth trying again.
func (g *Gate) current(ctx context.Context, ref events.Ref) ([]balance, error) {
	all := g.balances(ref)
	if len(all) == 0 {
		return nil, nil
	}
	if err := g.meter.fill(ctx, all); err != nil {
		return nil, fmt.Errorf("check the quotas: %w", err)
	}
	slices.SortStableFunc(all, func(a, b balance) int { return b.resets.Compare(a.resets) })
	return all, nil
}

func (b balance) exceeded(limit string, most float64) *events.QuotaExceeded {
	return &events.QuotaExceeded{Per: b.Per, Period: b.Period, Limit: limit, Max: most, Resets: b.resets}
}

// firstSpent returns the first limit that is used up, or nil. Those on runs count only if forRun is set.
func firstSpent(all []balance, forRun bool) *events.QuotaExceeded {
	for _, b := range all {
		switch {
		case b.Tokens > 0 && b.used.tokens >= b.Tokens:
			return b.exceeded("tokens", float64(b.Tokens))
		case b.Dollars > 0 && b.used.dollars >= b.Dollars:
			return b.exceeded("dollars", b.Dollars)
		case forRun && b.Runs > 0 && b.used.runs >= b.Runs:
			return b.exceeded("runs", float64(b.Runs))
		}
	}
	return nil
}

// CheckRun returns the quota that would refuse a new run of ref's agent and owner, or nil. It counts nothing.
func (g *Gate) CheckRun(ctx context.Context, ref events.Ref) (*events.QuotaExceeded, error) {
	all, err := g.current(ctx, ref)
	return firstSpent(all, true), err
}

// CheckStep returns the quota that keeps a run from another step, or nil. Under a quota in
// dollars, each model that the run may call must have a price.
func (g *Gate) CheckStep(ctx context.Context, ref events.Ref, agent events.AgentSpec) (*events.QuotaExceeded, error) {
	models := agent.Models
	if agent.MemoryModel != nil {
		models = append(slices.Clip(models), *agent.MemoryModel)
	}
	unpriced := slices.IndexFunc(models, func(m events.ModelSpec) bool { return m.Price == nil })
	for _, b := range g.balances(ref) {
		if b.Dollars > 0 && unpriced >= 0 {
			exceeded := b.exceeded("dollars", b.Dollars)
			exceeded.Unpriced = models[unpriced].Name()
			return exceeded, nil
		}
	}
	all, err := g.current(ctx, ref)
	return firstSpent(all, false), err
}
