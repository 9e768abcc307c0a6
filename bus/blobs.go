package bus

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

// MaxInline is the largest payload that stays in its message.
const MaxInline = 256 << 10

const (
	blobRefPrefix = "nats-object://" + blobBucket + "/"
	blobTimeout   = time.Minute
)

// Put stores a payload and returns a reference to it. Its name begins with
// the owner's agent, session and run, so that erasing either can find it.
func (bs Blobs) Put(ctx context.Context, owner events.Ref, data []byte) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	store, err := bs.bus.blobStore(ctx)
	if err != nil {
		return "", err
	}
	name := fmt.Sprintf("%s%x", blobFolder(owner), sha256.Sum256(data))
	if _, err := store.GetInfo(ctx, name); err != nil {
		if _, err := store.PutBytes(ctx, name, data); err != nil {
			return "", fmt.Errorf("store a payload of %d bytes: %w", len(data), err)
		}
	}
	return blobRefPrefix + name, nil
}

// Get returns the payload that a reference names.
func (bs Blobs) Get(ctx context.Context, ref string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	store, err := bs.bus.blobStore(ctx)
	if err != nil {
		return nil, err
	}
	name := strings.TrimPrefix(ref, blobRefPrefix)
	// The object store reads from any replica, and one may not have the object yet.
	// And a worker that stores the same payload again purges the chunks that a read is waiting for.
	for pause, patience := 10*time.Millisecond, time.Second; ; pause, patience = 2*pause, 2*patience {
		attempt, endAttempt := context.WithTimeout(ctx, patience)
		data, err := store.GetBytes(attempt, name)
		endAttempt()
		if err == nil {
			return data, nil
		}
		if pause > time.Second && bs.blobLost(ctx, name, err) {
			return nil, fmt.Errorf("%s is %w: %w", ref, ErrUnreadable, err)
		}
		if pause > time.Second || Pause(ctx, pause) != nil {
			return nil, fmt.Errorf("read %s: %w", ref, err)
		}
	}
}

// blobLost reports whether a failed read will always fail. Only the leader can say that an object is not there.
func (bs Blobs) blobLost(ctx context.Context, name string, failure error) bool {
	if !errors.Is(failure, jetstream.ErrObjectNotFound) {
		return errors.Is(failure, jetstream.ErrDigestMismatch) || errors.Is(failure, jetstream.ErrBadObjectMeta) || name == ""
	}
	msg, err := bs.bus.Last(ctx, "OBJ_"+blobBucket, "$O."+blobBucket+".M."+base64.URLEncoding.EncodeToString([]byte(name)))
	var info jetstream.ObjectInfo
	return errors.Is(err, ErrNotFound) || err == nil && (json.Unmarshal(msg.Data, &info) != nil || info.Deleted)
}

func (b *Bus) blobStore(ctx context.Context) (jetstream.ObjectStore, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.blobs == nil {
		store, err := b.js.ObjectStore(ctx, blobBucket)
		if err != nil {
			return nil, fmt.Errorf("open the object store: %w", err)
		}
		b.blobs = store
	}
	return b.blobs, nil
}
