package text

import (
	"fmt"
	"time"
)

// ParseSince reads a time in the past: a duration ago, or a date in the local zone. Nothing is the zero time.
func ParseSince(since string) (time.Time, error) {
	if since == "" {
		return time.Time{}, nil
	}
	if ago, err := ParseDuration(since); err == nil {
		return time.Now().Add(-ago), nil
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, time.DateOnly} {
		if t, err := time.ParseInLocation(layout, since, time.Local); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("takes a duration such as 2h or 7d, or a date such as 2026-12-25, and not %q", Line(since, 40))
}
