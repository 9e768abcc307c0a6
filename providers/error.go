package providers

import "time"

// Fault is the kind of a model call's failure.
type Fault string

// The kinds of failure.
const (
	// Unavailable may pass: no connection, a cut or stalled stream, overload, a rate limit.
	Unavailable Fault = "unavailable"
	// Unauthorized is a missing or wrong key.
	Unauthorized Fault = "unauthorized"
	// QuotaExhausted means that the account has no credit left.
	QuotaExhausted Fault = "quota_exhausted"
	// UnknownModel means that the service has no such model.
	UnknownModel Fault = "unknown_model"
	// Overflow means that the request does not fit the model's context window.
	Overflow Fault = "overflow"
	// Rejected is any other failure that trying again cannot mend.
	Rejected Fault = "rejected"
)

// Error is a failed model call. It holds no secret.
type Error struct {
	Fault Fault
	// Status is the HTTP status, or 0 if there was none.
	Status int
	// Message is the service's own words, where it gave any.
	Message string
	// RetryAfter is how long the service asked to be left alone.
	RetryAfter time.Duration
}

func (e *Error) Error() string { return e.Message }
