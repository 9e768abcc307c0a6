package embedded

import (
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"time"
)

// watchHealth looks for write errors, after which the server lets publishes hang until it is
// restarted. After a full disk it restarts the server, once there is room, and after a corrupt
// record, once that is overwritten. Any other is a failure.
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
		s.restarting.Lock()
		reason := s.problem()
		switch {
		case strings.HasPrefix(reason, "failed to be ready"): // It allows itself a millisecond, which a busy machine misses.
		case isDiskFull(reason):
			canOpen := s.disk.makeRoom()
			if canOpen {
				s.opts.Logger.Warn("a write found the disk full; reopening the store", "error", reason)
				s.stopNATS()
				s.reopen(reason)
			} else if reason != previous {
				s.opts.Logger.Error("the disk is full, and the store has no reserve left; free 5 MB of it, and the store goes on by itself")
			}
		case strings.Contains(reason, "malformed or corrupt message"):
			s.opts.Logger.Warn("a write met a corrupt record; reopening the store", "error", reason)
			s.stopNATS()
			found := s.scrub()
			s.reopen(reason)
			if len(found) == 0 { // The same write would only stop it again.
				s.fail(fmt.Errorf("the store has failed: %s", reason))
			}
		case reason != "" && reason == previous: // Twice, because a stream that is being created looks unhealthy for a moment.
			s.fail(fmt.Errorf("the store has failed: %s", reason))
		}
		s.restarting.Unlock()
		previous = reason
	}
}

// problem returns why the server is unhealthy, or "". Its own check shows only the errors of publishes.
// That of a delete or a compaction stops a stream too, and is only logged.
func (s *Server) problem() string {
	if reason := s.diskFull.Load(); reason != nil {
		return *reason
	}
	return s.nats.Load().Healthz(nil).Error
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

// reopen starts a stopped server again, with the same lock and port. Clients reconnect.
func (s *Server) reopen(reason string) {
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

// logger passes the server's log to slog. Its notices are routine, so they are debug lines.
type logger struct {
	log   *slog.Logger
	fatal func(error)
	// diskFull is told of each write error with which a full disk stops a stream.
	diskFull func(reason *string)
}

func (l logger) Tracef(string, ...any)           {}
func (l logger) Debugf(string, ...any)           {}
func (l logger) Noticef(format string, v ...any) { l.print(slog.LevelDebug, format, v) }
func (l logger) Warnf(format string, v ...any)   { l.print(slog.LevelWarn, format, v) }
func (l logger) Errorf(format string, v ...any)  { l.print(slog.LevelError, format, v) }
func (l logger) Fatalf(format string, v ...any)  { l.fatal(fmt.Errorf(format, v...)) }

// routineAtStart matches the warnings that a sound store gives when it opens. The server rebuilds
// indexes that are behind their messages. None of a partial batch was acknowledged, and every
// prefix of a batch is valid.
var routineAtStart = regexp.MustCompile(`state (is )?outdated|detected prior state|errored: prior state file|restoring partial batch`)

func (l logger) print(level slog.Level, format string, v []any) {
	line := fmt.Sprintf(format, v...)
	if routineAtStart.MatchString(line) {
		level = slog.LevelDebug
	}
	if strings.Contains(format, "Critical write error") && isDiskFull(line) {
		l.diskFull(&line)
	}
	l.log.Log(context.Background(), level, line, "from", "nats")
}
