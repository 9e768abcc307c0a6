package providers

import (
	"errors"
	"time"
)

// The bounds of the pause between two attempts, unless the service asks for more.
const (
	firstPause   = 500 * time.Millisecond
	longestPause = 30 * time.Second
)

// Backoff is Keel's one retry policy. It returns how long to pause after a call
// failed with err for the nth time, with left remaining of the time allowed for
// retries, or false if the call is not to be tried again. Jitter is in [0, 1).
func Backoff(err error, n int, left time.Duration, jitter float64) (time.Duration, bool) {
	var failure *Error
	if !errors.As(err, &failure) || failure.Fault != Unavailable || left <= 0 || failure.RetryAfter > left {
		return 0, false
	}
	ceiling := min(firstPause<<min(max(n-1, 0), 10), longestPause)
	spread := time.Duration(jitter * float64(ceiling/2))
	return min(max(ceiling/2, failure.RetryAfter)+spread, left), true
}
