package quota

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// amount is what an account has used.
type amount struct {
	runs, tokens int
	dollars      float64
}

// meter is one process's copy of what each account has used today and this month. It begins with
// the stored totals, and then follows the log.
type meter struct {
	store *kv.Store
	// lock has room for one holder, and guards the rest. Unlike a mutex, it can be waited for with a deadline.
	lock chan struct{}
	// used is nil until it is loaded, which it is again for each new day.
	used   map[kv.Account]amount
	today  string
	cursor kv.UsageCursor
	// caughtUp is when the latest read of the log began.
	caughtUp time.Time
}

func newMeter(store *kv.Store) *meter { return &meter{store: store, lock: make(chan struct{}, 1)} }

// fill gives each balance its period, and all that was used in it before the call. Callers that
// come together share one read of the log.
func (m *meter) fill(ctx context.Context, balances []balance) error {
	asked := time.Now()
	select {
	case m.lock <- struct{}{}:
		defer func() { <-m.lock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if !m.caughtUp.After(asked) {
		now := time.Now()
		if err := m.catchUp(ctx, now); err != nil {
			m.used = nil
			return err
		}
		m.caughtUp = now
	}
	for i := range balances {
		b := &balances[i]
		b.since, b.resets = bounds(b.Period, m.caughtUp)
		b.used = m.used[b.account]
	}
	return nil
}

func (m *meter) catchUp(ctx context.Context, now time.Time) error {
	today, _ := bounds(day, now)
	if m.used != nil && m.today == today {
		if err := m.store.UsageAfter(ctx, &m.cursor, m.add); !errors.Is(err, kv.ErrUsageErased) {
			return err
		}
	}
	first, _ := bounds(month, now)
	rows, cursor, err := m.store.Usage(ctx, first)
	m.used, m.today, m.cursor = map[kv.Account]amount{}, today, cursor
	for _, row := range rows {
		m.add(row)
	}
	return err
}

func (m *meter) add(row kv.UsageRow) {
	k := row.Key
	for period, length := range map[string]int{day: len("2006-01-02"), month: len("2006-01")} {
		if k.Day < m.today[:length] {
			continue
		}
		for _, per := range []string{perUser, perTenant, perAgent} {
			account, applies := accountOf(per, period, k.Agent, events.Owner{Tenant: k.Tenant, User: k.User})
			if !applies {
				continue
			}
			used := m.used[account]
			used.runs += row.Runs
			used.tokens += row.Own.Input + row.Own.Output
			used.dollars += row.Own.Dollars
			if per == perAgent { // A sub-agent's own rows have its caller, but another agent's name.
				used.tokens += row.DelegatedTokens
				used.dollars += row.DelegatedDollars
			}
			m.used[account] = used
		}
	}
}
