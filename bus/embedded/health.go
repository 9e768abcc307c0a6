package embedded

import (
	"fmt"
	"strings"
	"time"
)

// watchHealth looks for write errors, after which the server lets publishes hang until it is
// restarted. After a full disk it restarts the server, once there is room. Any other is a failure.
func (s *Server) watchHealth(onFailure func(error)) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for previous := ""; ; {
		select {
		case <-s.stop:
			return
		case err := <-s.failed:
			onFailure(err)
			return
		case <-ticker.C:
		}
		reason := s.nats.Load().Healthz(nil).Error
		switch {
		case strings.HasPrefix(reason, "failed to be ready"): // It allows itself a millisecond, which a busy machine misses.
		case isDiskFull(reason):
			if s.disk.makeRoom() {
				s.restart(reason)
			} else if reason != previous {
				s.opts.Logger.Error("the disk is full, and the store has no reserve left; free 5 MB of it, and the store goes on by itself")
			}
		case reason != "" && reason == previous: // Twice, because a stream that is being created looks unhealthy for a moment.
			s.fail(fmt.Errorf("the store has failed: %s", reason))
		}
		previous = reason
	}
}

// isDiskFull reads the text of an error, which is all that the server gives.
func isDiskFull(reason string) bool {
	for _, err := range diskFullErrors {
		if strings.Contains(reason, err.Error()) {
			return true
		}
	}
	return false
}

// restart keeps the lock and the port. Clients reconnect.
func (s *Server) restart(reason string) {
	s.opts.Logger.Warn("a write found the disk full; reopening the store", "error", reason)
	s.stopNATS()
	if err := s.startNATS(); err != nil {
		s.fail(fmt.Errorf("the store has failed: %s, and cannot be reopened: %w", reason, err))
	}
}

func (s *Server) fail(err error) {
	select {
	case s.failed <- err:
	default:
	}
}
