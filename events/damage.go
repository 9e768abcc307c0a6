package events

// TypeLogDamaged is never stored. Readers put it where a log has lost events.
const TypeLogDamaged Type = "log.damaged"

// LogDamaged stands for events that are missing from a log, or cannot be read.
// It has the number of the last of them.
type LogDamaged struct {
	Reason string `json:"reason"`
}

// Type implements [Data].
func (LogDamaged) Type() Type { return TypeLogDamaged }
