package httpapi

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
)

// problem is an error as RFC 9457 has it.
type problem struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
}

func (p problem) Error() string { return p.Detail }

func refuse(status int, format string, args ...any) problem {
	return problem{Title: http.StatusText(status), Status: status, Detail: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) problem {
	return refuse(http.StatusBadRequest, format, args...)
}

// statusOf returns the status for an error of the client.
func statusOf(err error) int {
	is := func(targets ...error) bool {
		for _, target := range targets {
			if errors.Is(err, target) {
				return true
			}
		}
		return false
	}
	switch {
	case is(bus.ErrBadControl, keel.ErrBadCursor):
		return http.StatusBadRequest
	case is(keel.ErrUnknownRun, keel.ErrUnknownSession, keel.ErrUnknownTrigger, keel.ErrNoStep):
		return http.StatusNotFound
	case is(keel.ErrEnded, keel.ErrNotWaiting, keel.ErrCannotTakeUp, keel.ErrSessionExists, keel.ErrBusy):
		return http.StatusConflict
	case is(nats.ErrMaxPayload):
		return http.StatusRequestEntityTooLarge
	case is(bus.ErrFull):
		return http.StatusInsufficientStorage
	case is(keel.ErrNoRuntime, keel.ErrNoStreams, keel.ErrUnconfirmed), bus.Unavailable(err):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

func (a *API) writeProblem(w http.ResponseWriter, r *http.Request, err error) {
	p, ok := errors.AsType[problem](err)
	if !ok {
		p = refuse(statusOf(err), "%v", err)
	}
	switch p.Status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", `Bearer realm="keel"`)
	case http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusInternalServerError:
		if r.Context().Err() == nil {
			a.opts.Logger.Error("an HTTP request failed", "route", r.Pattern, "error", err)
		}
	}
	_ = writeAs(w, "application/problem+json", p.Status, p) // Strings and a number always encode.
}
