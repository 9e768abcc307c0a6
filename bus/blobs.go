package bus

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// MaxInline is the largest payload, in bytes, that stays in its message. A larger one goes to [Blobs].
const MaxInline = 256 << 10

const (
	blobRefPrefix = "nats-object://" + blobBucket + "/"
	blobTimeout   = time.Minute
)

// Blobs holds the payloads that are too large for a message, in the object store KEEL_BLOBS.
// Each of its calls times out after a minute.
type Blobs struct {
	streams *Streams

	mu sync.Mutex
	// store is opened on first use.
	store jetstream.ObjectStore
}

// Put stores a payload and returns a reference for [Blobs.Get]. It is safe to repeat. The
// payload's name begins with the owner's agent, session and run, so that [Blobs.List] finds it.
func (bs *Blobs) Put(ctx context.Context, owner events.Ref, data []byte) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	name := fmt.Sprintf("%s%x", blobFolder(owner), sha256.Sum256(data))
	if err := bs.create(ctx, name, data); err != nil {
		return "", fmt.Errorf("store a payload of %d bytes: %w", len(data), err)
	}
	return blobRefPrefix + name, nil
}

// Get returns the payload that a reference names. It returns [ErrUnreadable] if that is
// corrupt or gone, after retrying for a little over a second.
func (bs *Blobs) Get(ctx context.Context, ref string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	store, err := bs.open(ctx)
	if err != nil {
		return nil, err
	}
	name := strings.TrimPrefix(ref, blobRefPrefix)
	// A read can fail for a while, since the object store reads from any replica, which may be behind.
	for pause, timeout := 10*time.Millisecond, time.Second; ; pause, timeout = 2*pause, 2*timeout {
		attempt, endAttempt := context.WithTimeout(ctx, timeout)
		data, err := store.GetBytes(attempt, name)
		endAttempt()
		if err == nil {
			return data, nil
		}
		if pause > time.Second {
			if bs.lost(ctx, name, err) {
				return nil, fmt.Errorf("%s is %w: %w", ref, ErrUnreadable, err)
			}
			return nil, fmt.Errorf("read %s: %w", ref, err)
		}
		if ended := Pause(ctx, pause); ended != nil {
			return nil, fmt.Errorf("read %s: %w", ref, err)
		}
	}
}

// lost reports whether a failed read will always fail. Only the leader can say that an object is not there.
func (bs *Blobs) lost(ctx context.Context, name string, failure error) bool {
	if !errors.Is(failure, jetstream.ErrObjectNotFound) {
		return errors.Is(failure, jetstream.ErrDigestMismatch) || errors.Is(failure, jetstream.ErrBadObjectMeta) || name == ""
	}
	_, exists, err := bs.lookUp(ctx, name)
	return err == nil && !exists
}

// List returns the names of the payloads of runs, or of whole sessions where Run is empty.
func (bs *Blobs) List(ctx context.Context, owners ...events.Ref) (names []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	objects, err := bs.objects(ctx)
	if err != nil {
		return nil, err
	}
	for name := range objects {
		if slices.ContainsFunc(owners, func(owner events.Ref) bool { return strings.HasPrefix(name, blobFolder(owner)) }) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names, nil
}

// Remove removes payloads by the names that [Blobs.List] gave. One that is gone is no error.
func (bs *Blobs) Remove(ctx context.Context, names []string) error {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	store, err := bs.open(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		err := store.Delete(ctx, name)
		if err != nil && !errors.Is(err, jetstream.ErrObjectNotFound) {
			return fmt.Errorf("erase payloads: %w", err)
		}
	}
	return nil
}

// blobFolder begins the name of each payload of a run, or of a session and all its runs.
// The session is hashed because the store spells a name out in a subject, a third longer.
func blobFolder(owner events.Ref) string {
	return strings.TrimSuffix(naming.Escape(owner.Agent)+"/"+naming.Digest(owner.SessionKey())+"/"+owner.Run, "/") + "/"
}

func (bs *Blobs) open(ctx context.Context) (jetstream.ObjectStore, error) {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	if bs.store == nil {
		store, err := bs.streams.js.ObjectStore(ctx, blobBucket)
		if err != nil {
			return nil, fmt.Errorf("open the object store: %w", err)
		}
		bs.store = store
	}
	return bs.store, nil
}

type admitKey struct{}

// WithAdmit returns a context that bounds the memory of reading events. Before such a read
// loads an event's data from [Blobs], it calls admit with the size in bytes. admit may
// block until there is memory for it, and its error fails the read.
func WithAdmit(ctx context.Context, admit func(size int) error) context.Context {
	return context.WithValue(ctx, admitKey{}, admit)
}

// admit calls the function of [WithAdmit], if ctx has one.
func (bs *Blobs) admit(ctx context.Context, ref string) error {
	admit, ok := ctx.Value(admitKey{}).(func(int) error)
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	store, err := bs.open(ctx)
	if err != nil {
		return err
	}
	info, err := store.GetInfo(ctx, strings.TrimPrefix(ref, blobRefPrefix))
	if transient(err) {
		return err
	}
	if err != nil {
		return nil // Loading it tells whether it is late or lost.
	}
	return admit(int(info.Size))
}
