package bus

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
