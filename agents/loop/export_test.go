package loop

// ChangeAfter returns a change that leaves only the first events of a log as they were.
func ChangeAfter(events int) []Change { return []Change{{unaffected: events}} }
