package auth

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/kv"
)

// keyCacheBytes holds the records of about 40,000 keys.
const keyCacheBytes = 16 << 20

var (
	errWrongKey       = refuse(ErrUnauthenticated, "the key is wrong, or has been revoked")
	errKeysUnreadable = refuse(ErrUnavailable, "credentials cannot be checked, because the store does not answer; try again")
)

// keyring checks keys. It caches their records for as long as no key changes, and learns
// that with one read for all requests, at most every [keysMaxAge]. So a request costs the
// same however many keys there are, and a process that cannot make that read takes none.
type keyring struct {
	store   *kv.Store
	log     *slog.Logger
	records *cache.Cache[string, cachedKey]
	latest  atomic.Pointer[observation]
	reading singleflight.Group
}

// observation says that the keys had last changed at one time, as of another.
type observation struct{ changed, asOf time.Time }

type cachedKey struct {
	record kv.APIKeyRecord
	// changed is the last change that was known before the record was read.
	changed time.Time
}

func newKeyring(store *kv.Store, log *slog.Logger) *keyring {
	return &keyring{store: store, log: log, records: cache.New[string, cachedKey](keyCacheBytes)}
}

func (k *keyring) identify(ctx context.Context, secret string) (identity, error) {
	key, err := k.check(ctx, secret)
	if err != nil {
		return identity{}, err
	}
	return identity{
		Caller: events.Caller{Tenant: key.Tenant, User: key.Name, Role: key.Role}, agents: key.Agents, forUsers: key.ForUsers, expires: key.Expires,
		recheck: func(ctx context.Context) error {
			_, err := k.check(ctx, secret)
			return err
		},
	}, nil
}

func (k *keyring) check(ctx context.Context, secret string) (kv.APIKey, error) {
	id, shaped := kv.APIKeyIDIn(secret)
	if !shaped {
		return kv.APIKey{}, errWrongKey
	}
	// A cached record that does not match may be older than the key, which must work at once.
	record, err := k.record(ctx, id, func(cached kv.APIKeyRecord) bool { return cached.Matches(secret) })
	switch key := record.Key; {
	case err != nil:
		return kv.APIKey{}, err
	case !record.Matches(secret):
		return kv.APIKey{}, errWrongKey
	case !key.Expires.IsZero() && time.Now().After(key.Expires):
		return kv.APIKey{}, refuse(ErrUnauthenticated, "the key expired at %s; ask for a new one", key.Expires.UTC().Format(time.RFC3339))
	}
	return record.Key, nil
}

// checkNotReserved refuses a JWT's caller who has the name and tenant of a key, revoked or not.
// The two would have each other's sessions, and people often choose their own names at a provider.
func (k *keyring) checkNotReserved(ctx context.Context, caller events.Caller) error {
	record, err := k.record(ctx, kv.APIKeyID(caller.User), func(kv.APIKeyRecord) bool { return true })
	if err == nil && record.Key.Name == caller.User && record.Key.Tenant == caller.Tenant {
		return refuse(ErrForbidden, "the user %s is a key's; if they are the same person, the operator can run: kctl keys revoke %[1]s --release", caller.User)
	}
	return err
}

// record returns the record with an id, which is empty if there is none. It is from the
// cache if no key has changed since, and usable accepts it.
func (k *keyring) record(ctx context.Context, id string, usable func(kv.APIKeyRecord) bool) (kv.APIKeyRecord, error) {
	changed, err := k.lastChange(ctx)
	if err != nil {
		return kv.APIKeyRecord{}, err
	}
	if cached, ok := k.records.Get(id); ok && cached.changed.Equal(changed) && usable(cached.record) {
		return cached.record, nil
	}
	record, err := k.store.APIKey(ctx, id)
	if err != nil {
		k.warn(ctx, err)
		return kv.APIKeyRecord{}, errKeysUnreadable
	}
	k.records.Add(id, cachedKey{record: record, changed: changed})
	return record, nil
}

// lastChange returns when the keys last changed, as of at most [keysMaxAge] before the call.
func (k *keyring) lastChange(ctx context.Context) (time.Time, error) {
	oldest := time.Now().Add(-keysMaxAge)
	for {
		// A shared read may have begun too long ago, and another is then needed.
		if seen := k.latest.Load(); seen != nil && seen.asOf.After(oldest) {
			return seen.changed, nil
		}
		select {
		case <-ctx.Done():
			return time.Time{}, errKeysUnreadable
		case result := <-k.reading.DoChan("", k.observe):
			if result.Err != nil {
				return time.Time{}, errKeysUnreadable
			}
		}
	}
}

// observe is shared by requests, so it has the context of none. The store bounds the read.
func (k *keyring) observe() (any, error) {
	ctx, began := context.Background(), time.Now()
	changed, err := k.store.APIKeysChanged(ctx)
	if err != nil {
		k.warn(ctx, err)
		return nil, err
	}
	k.latest.Store(&observation{changed: changed, asOf: began})
	return nil, nil
}

func (k *keyring) warn(ctx context.Context, err error) {
	if ctx.Err() == nil {
		k.log.Warn("cannot read the API keys, so requests that need them are refused", "error", err)
	}
}
