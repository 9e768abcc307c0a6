package mcp

import "time"

// SetTimeouts makes a manager give up on a silent server soon.
func (m *Manager) SetTimeouts(discover, probe, start, reconnect time.Duration) {
	m.timeouts = timeouts{discover: discover, probe: probe, start: start, reconnect: reconnect}
}
