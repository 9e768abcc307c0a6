package kv

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// apiKeys is a bucket of its own, so that a viewer on NATS cannot read it.
const apiKeys bucket = "KEEL_API_KEYS"

// APIKeyPrefix begins every API key. The digest of the key's name follows, by which its
// record is found with one read, and then 130 random bits.
const APIKeyPrefix = "keel_"

// APIKey describes a key to the HTTP API. It does not hold the key itself.
type APIKey struct {
	// Name is unique among the keys that are not revoked, and is the user of the key's requests.
	// It has 1 to 128 letters, digits, and any of . _ - @ +.
	Name string `json:"name"`
	// Role is required.
	Role events.CallerRole `json:"role"`
	// Tenant confines the key. Without one, an operator reaches every tenant, and any other role
	// only the runs that have no tenant.
	Tenant string `json:"tenant,omitempty"`
	// Agents is glob patterns for the only agents that the key reaches. With none, it reaches all.
	Agents []string `json:"agents,omitempty"`
	// ForUsers makes it a backend's key, which names the user of each request in the header Keel-User.
	ForUsers bool `json:"for_users,omitempty"`
	// Expires is when the key stops working. If it is zero, that is never.
	Expires time.Time `json:"expires,omitzero"`
	// Created and Revoked are set by Keel.
	Created time.Time `json:"created"`
	Revoked time.Time `json:"revoked,omitzero"`
}

// APIKeyRecord is a key as it is stored.
type APIKeyRecord struct {
	Key APIKey `json:"key"`
	// Hash is the key's SHA-256. The key is random, so a slow hash would add nothing.
	// A revoked key has none.
	Hash []byte `json:"hash,omitempty"`

	revision uint64
}

// Issue makes a new key for the record's name, sets Hash, and returns the key.
func (r *APIKeyRecord) Issue() string {
	secret := APIKeyPrefix + APIKeyID(r.Key.Name) + "_" + rand.Text()
	hash := sha256.Sum256([]byte(secret))
	r.Hash = hash[:]
	return secret
}

// Matches reports whether secret is the record's key.
func (r *APIKeyRecord) Matches(secret string) bool {
	hash := sha256.Sum256([]byte(secret))
	return subtle.ConstantTimeCompare(hash[:], r.Hash) == 1
}

// APIKeyID returns the id of the record of the key with a name.
func APIKeyID(name string) string { return naming.Digest("key", name) }

// APIKeyIDIn returns the id of the record that a key names, and false if it is not shaped like a key.
func APIKeyIDIn(secret string) (string, bool) {
	rest, prefixed := strings.CutPrefix(secret, APIKeyPrefix)
	id, _, _ := strings.Cut(rest, "_")
	return id, prefixed && len(id) == len(APIKeyID("")) && naming.Escape(id) == id
}

// APIKey returns the record with an id. If there is none, the record is empty, and can be filled in and saved.
func (s *Store) APIKey(ctx context.Context, id string) (APIKeyRecord, error) {
	record, revision, err := load[APIKeyRecord](ctx, s, key{bucket: apiKeys, name: id})
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		err = nil
	}
	record.revision = revision
	return record, err
}

// APIKeys returns every record, those of revoked keys too.
func (s *Store) APIKeys(ctx context.Context) ([]APIKeyRecord, error) {
	all, err := loadAll[APIKeyRecord](ctx, s, key{bucket: apiKeys, name: "*"})
	if errors.Is(err, bus.ErrNoStreams) {
		return nil, nil
	}
	return all, err
}

// APIKeysChanged returns when any key was last added, revoked or removed, or the zero time if none ever was.
func (s *Store) APIKeysChanged(ctx context.Context) (time.Time, error) {
	last, err := s.bus.Streams.Last(ctx, apiKeys.stream(), ">")
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return time.Time{}, nil
	}
	return last.Time, err
}

// SaveAPIKey stores a record that [Store.APIKey] returned, or returns [bus.ErrConflict] if it has
// changed since. The first key creates the bucket, since most stores never have one.
func (s *Store) SaveAPIKey(ctx context.Context, record APIKeyRecord) error {
	if record.revision == 0 {
		if err := s.provisionAPIKeys(ctx); err != nil {
			return err
		}
	}
	_, err := swap(ctx, s, key{bucket: apiKeys, name: APIKeyID(record.Key.Name)}, record, record.revision)
	return err
}

// RemoveAPIKey removes a record that [Store.APIKey] returned, or returns [bus.ErrConflict] if it has
// changed since. It leaves a marker, because [Store.APIKeysChanged] would not notice a purge.
func (s *Store) RemoveAPIKey(ctx context.Context, record APIKeyRecord) error {
	marker := &nats.Msg{Subject: apiKeys.subject(APIKeyID(record.Key.Name)), Header: nats.Header{"KV-Operation": {"DEL"}}}
	_, err := s.bus.Streams.Swap(ctx, apiKeys.stream(), marker, record.revision)
	return err
}

func (s *Store) provisionAPIKeys(ctx context.Context) error {
	return s.ensureLateBucket(ctx, apiKeys, "The hashes of the HTTP API's keys, and what each may do")
}
