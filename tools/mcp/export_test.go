package mcp

import "time"

// Hurry makes a manager give up on a silent server soon.
func (m *Manager) Hurry(discover, probe, start, comeback time.Duration) {
	m.patience = patience{discover: discover, probe: probe, start: start, comeback: comeback}
}
