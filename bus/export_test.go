package bus

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// QueuedBytes is what waits in memory for all followers.
func (b *Bus) QueuedBytes() int64 { return b.Runs.feeds.queued.Load() }

// Feeds counts the followers' subscriptions.
func (b *Bus) Feeds() int {
	b.Runs.feeds.mu.Lock()
	defer b.Runs.feeds.mu.Unlock()
	return len(b.Runs.feeds.byFilter)
}

// LimitInboxIndex sets the index's size in bytes.
func (b *Bus) LimitInboxIndex(bytes int) { b.Inbox.index.limit = bytes }

// LimitVolumes sets the size in bytes at which the archive begins another volume.
func (b *Bus) LimitVolumes(bytes uint64) { b.Archive.maxVolume = bytes }

// Holds reports whether a consumer keeps its stream from being trimmed up to a sequence.
func (b *Bus) Holds(ctx context.Context, c *jetstream.ConsumerInfo, upTo uint64) (bool, error) {
	return b.Archive.holds(ctx, c, upTo)
}

// ForgetDirectory drops what the embedded server's process knows of the directory, as a restart does.
func (b *Bus) ForgetDirectory() { b.Streams.embedded.Sealed().ForgetUnless(time.Now()) }

// KnownPages counts the pages of the directory that a lookup need not read.
func (b *Bus) KnownPages() (known int) {
	for number := range directoryPages {
		if b.Streams.embedded.Sealed().Lacks(number, 0) {
			known++
		}
	}
	return known
}

// RemoveUnfinishedAfter is [Blobs.RemoveUnfinished] with another age.
func (bs *Blobs) RemoveUnfinishedAfter(ctx context.Context, age time.Duration) error {
	return bs.removeUnfinished(ctx, age)
}
