package bus

// LimitInboxIndex sets the index's size in bytes.
func (b *Bus) LimitInboxIndex(bytes int) { b.queued.limit = bytes }
