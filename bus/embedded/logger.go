package embedded

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
)

// logger passes the server's log to slog. Its notices are routine, so they are debug lines.
type logger struct {
	log   *slog.Logger
	fatal func(error)
}

func (l logger) Tracef(string, ...any)           {}
func (l logger) Debugf(string, ...any)           {}
func (l logger) Noticef(format string, v ...any) { l.print(slog.LevelDebug, format, v) }
func (l logger) Warnf(format string, v ...any)   { l.print(slog.LevelWarn, format, v) }
func (l logger) Errorf(format string, v ...any)  { l.print(slog.LevelError, format, v) }
func (l logger) Fatalf(format string, v ...any)  { l.fatal(fmt.Errorf(format, v...)) }

func (l logger) print(level slog.Level, format string, v []any) {
	if strings.Contains(format, "restoring partial batch") {
		level = slog.LevelDebug // None of it was acknowledged, and every prefix of a batch is valid.
	}
	l.log.Log(context.Background(), level, fmt.Sprintf(format, v...), "from", "nats")
}
