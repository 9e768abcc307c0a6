package bus

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// The server takes a stream's settings whole and with no guard, so of two updates at once, one
// undoes the other. If both add the same subject, a lone server also subscribes to it twice, and
// then stores each of its messages twice. So processes take turns, by a lease for each stream.

const (
	updateLeasePrefix = "keel-update-"
	// turnTimeout bounds the wait for that lease. It outlasts a slow update and a dead process's lease.
	turnTimeout = 3 * requestTimeout
)

// StreamChange edits a stream's current settings, and reports whether it changed them.
type StreamChange func(*jetstream.StreamConfig) (changed bool, err error)

// UpdateStream applies change to a stream's settings, even in a full store. It may call change more
// than once. It returns only after the updates that were under way when it was called.
func (st *Store) UpdateStream(ctx context.Context, name string, change StreamChange) error {
	for giveUp := time.Now().Add(turnTimeout); ; {
		leaseErr, err := st.updateInTurn(ctx, name, change)
		switch {
		case leaseErr == nil:
			return err
		case errors.Is(leaseErr, ErrNoStreams), errorCode(leaseErr) != 0:
			return st.update(ctx, name, change) // A store too full or too old for a lease must still be updated.
		case !errors.Is(leaseErr, ErrConflict) && !transient(leaseErr), time.Now().After(giveUp):
			return leaseErr
		}
		if err := Pause(ctx, 5*time.Millisecond); err != nil {
			return err
		}
	}
}

// updateInTurn returns a leaseErr if it did not get its turn. It takes no lease if nothing needs to change.
func (st *Store) updateInTurn(ctx context.Context, name string, change StreamChange) (leaseErr, err error) {
	lease := updateLeasePrefix + name
	if held, err := st.leases.Held(ctx, lease); held || err != nil {
		return cmp.Or(err, ErrConflict), nil
	}
	if _, changed, err := st.changedConfig(ctx, name, change); !changed || err != nil {
		return nil, err
	}
	tried := false
	leaseErr = st.leases.With(ctx, lease, func(context.Context) { tried, err = true, st.update(ctx, name, change) })
	if tried {
		return nil, err // A lease that could not be given back expires.
	}
	return leaseErr, nil
}

func (st *Store) update(ctx context.Context, name string, change StreamChange) error {
	config, changed, err := st.changedConfig(ctx, name, change)
	if !changed || err != nil {
		return err
	}
	defer st.LiftLimit()()
	_, err = st.streams.js.UpdateStream(ctx, config)
	return err
}

func (st *Store) changedConfig(ctx context.Context, name string, change StreamChange) (config jetstream.StreamConfig, changed bool, err error) {
	info, err := st.streams.Info(ctx, name)
	if err != nil {
		return config, false, err
	}
	changed, err = change(&info.Config)
	return info.Config, changed, err
}
