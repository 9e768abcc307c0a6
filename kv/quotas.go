package kv

import (
	"context"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// Account is what a quota counts for: one user, tenant or agent, by the day or by the month.
type Account struct {
	// Per and Period are as in [events.QuotaExceeded].
	Per, Period string
	// Owner and Agent have only the names that Per needs.
	Owner events.Owner
	Agent string
}

// RunCount is the runs that an account has been allowed in one period.
type RunCount struct {
	// Since is the period's first day.
	Since string `json:"since"`
	// Started counts those that started, and Recent names the latest, so that a repeat is not counted.
	Started int      `json:"started"`
	Recent  []string `json:"recent,omitempty"`
	// Queued names those that were allowed before their prompts were stored, and have not started.
	Queued []string `json:"queued,omitempty"`
}

// runCountPrefix begins the keys of an owner's counts, or with anyUser matches those of all its tenant's users.
func runCountPrefix(owner events.Owner, anyUser bool) string {
	user := naming.Digest(owner.Tenant, owner.User)
	if anyUser {
		user = "*"
	}
	return "runs." + naming.Digest(owner.Tenant) + "." + user
}

// ChangeRunCount has change edit an account's count, and stores the result if it returns true.
// It calls change again if another process came first.
func (s *Store) ChangeRunCount(ctx context.Context, a Account, change func(*RunCount) bool) error {
	k := key{bucket: usage, name: fmt.Sprint(runCountPrefix(a.Owner, false), ".", a.Per, ".", a.Period, ".", naming.Digest(a.Agent))}
	unlock, err := s.reserving.lock(ctx, "runs."+naming.Digest(k.name)[:2]) // Accounts share locks, which bounds their number.
	if err != nil {
		return err
	}
	defer unlock()
	for {
		count, revision, err := load[RunCount](ctx, s, k)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
		changed := change(&count)
		if !changed {
			return nil
		}
		if _, err := swap(ctx, s, k, count, revision); !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}
