package shell

import "github.com/keel-agents/keel/events"

// RemoveHome removes the home and temp folder of a session's commands, if it has one in this process.
func (s *Shell) RemoveHome(session events.Ref) {
	key := sessionKey{session.Agent, session.SessionKey()}
	s.homes.mu.Lock()
	held := s.homes.sessions[key]
	delete(s.homes.sessions, key)
	s.homes.mu.Unlock()
	if held != nil {
		removeAll(held.dir)
	}
}
