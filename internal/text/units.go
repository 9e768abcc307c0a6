package text

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

// ParseDuration reads what [time.ParseDuration] does, or whole days such as "30d".
// It refuses a negative duration.
func ParseDuration(s string) (time.Duration, error) {
	d, err := time.ParseDuration(s)
	if number, inDays := strings.CutSuffix(s, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(number, 10, 16)
		d = time.Duration(days) * 24 * time.Hour
	}
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%q is not a duration, such as 30s, 2h or 7d", s)
	}
	return d, nil
}

// ParseSince reads a time in the past: a duration ago, an RFC 3339 time, or a date in the
// local zone. "" is the zero time. The error's message follows the name of a flag or parameter.
func ParseSince(since string) (time.Time, error) { return ParseSinceIn(since, time.Local) }

// ParseSinceIn is [ParseSince] with the zone of a date or a time that names none.
func ParseSinceIn(since string, zone *time.Location) (time.Time, error) {
	if since == "" {
		return time.Time{}, nil
	}
	if ago, err := ParseDuration(since); err == nil {
		return time.Now().Add(-ago), nil
	}
	written := since
	if strings.Contains(since, "T") {
		written = strings.Replace(since, " ", "+", 1) // A URL's query turns an offset's plus into a space.
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, time.DateOnly} {
		if t, err := time.ParseInLocation(layout, written, zone); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("takes a duration such as 2h or 7d, or a date such as 2026-12-25, and not %q", Line(since, 40))
}

// ParseSize reads a positive number of bytes, or a size such as 500MB, 1.5GiB or 20Gi.
// As in NATS's own config, each unit is 1024 of the one before.
func ParseSize(written string) (int64, error) {
	bytes, err := units.RAMInBytes(strings.TrimSuffix(strings.TrimSpace(written), "i"))
	if err != nil || bytes < 1 || bytes >= 1<<62 {
		return 0, fmt.Errorf("%q is not a size such as 500MB or 20GB", written)
	}
	return bytes, nil
}

// Size writes a number of bytes for people, such as "8 MB" or "1.5 GB", in the units of [ParseSize].
func Size(bytes int64) string {
	size := units.CustomSize("%.1f %s", float64(bytes), 1024, []string{"B", "KB", "MB", "GB", "TB"})
	return strings.Replace(size, ".0 ", " ", 1)
}

// Count puts a number before a noun whose plural ends in s.
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// RetryAfter returns the wait that a response's Retry-After asks for, in seconds or as a date, or 0.
func RetryAfter(header http.Header, now time.Time) time.Duration {
	value := header.Get("Retry-After")
	if at, err := http.ParseTime(value); err == nil {
		return at.Sub(now)
	}
	wait, _ := time.ParseDuration(value + "s") // It is 0 for anything but a number.
	return wait
}
