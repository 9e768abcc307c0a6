package events

import (
	"fmt"
	"strconv"
	"time"
)

// QuotaExceeded is the quota that refused a prompt or stopped a run.
type QuotaExceeded struct {
	// Per is "user", "tenant" or "agent", and Period is "day" or "month".
	Per    string `json:"per"`
	Period string `json:"period"`
	// Limit names what is used up: "runs", "tokens" or "dollars". Max is how much of it the quota allows.
	Limit string  `json:"limit"`
	Max   float64 `json:"max"`
	// Resets is when the next period begins. It is zero if Unpriced is set.
	Resets time.Time `json:"resets,omitzero"`
	// Unpriced, if set, is a model of the run that has no price, so that a quota in dollars could not count its calls.
	Unpriced string `json:"unpriced,omitempty"`
}

// Error says what is used up, and until when.
func (q *QuotaExceeded) Error() string {
	if q.Unpriced != "" {
		return fmt.Sprintf("a quota in dollars needs the price of %s; give it one under models", q.Unpriced)
	}
	return fmt.Sprintf("the %s's quota of %s (%s a %s) is used up; it resets at %s",
		q.Per, q.Limit, strconv.FormatFloat(q.Max, 'f', -1, 64), q.Period, q.Resets.Format(time.RFC3339))
}
