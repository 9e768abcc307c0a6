package bus

// QueuedBytes is what waits in memory for all followers.
func (b *Bus) QueuedBytes() int64 { return b.feeds.queued.Load() }

// Feeds counts the followers' subscriptions.
func (b *Bus) Feeds() int {
	b.feeds.mu.Lock()
	defer b.feeds.mu.Unlock()
	return len(b.feeds.byFilter)
}
