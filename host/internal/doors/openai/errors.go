package openai

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// Error is an error as both APIs have it.
type Error struct {
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`

	status int
}

// ErrorBody is the body of a failed request, and the last chunk of a failed stream. The SDKs throw on any with this key.
type ErrorBody struct {
	Error Error `json:"error"`
}

// codes names the statuses that clients tell apart.
var codes = map[int]string{
	http.StatusUnauthorized: "invalid_api_key", http.StatusForbidden: "permission_denied", http.StatusNotFound: "not_found",
	http.StatusConflict: "conflict", http.StatusTooManyRequests: "insufficient_quota",
}

func newError(status int, code, message string) Error {
	e := Error{Message: message, Type: "invalid_request_error", Code: cmp.Or(code, codes[status], "invalid_request"), status: status}
	switch {
	case status == http.StatusTooManyRequests:
		e.Type = "insufficient_quota"
	case status >= http.StatusInternalServerError:
		e.Type, e.Code = "server_error", cmp.Or(code, "server_error")
	}
	return e
}

// WriteError is both doors' [httpapi.Door.WriteError].
func WriteError(w http.ResponseWriter, _ *http.Request, status int, message string) {
	if status < http.StatusInternalServerError {
		w.Header().Set("X-Should-Retry", "false") // The SDKs would repeat a 409 and a 429, which will not pass so soon.
	}
	_ = httpapi.WriteJSON(w, status, ErrorBody{newError(status, "", message)}) // Strings always encode.
}

// WriteFailure answers with the error of a run that has ended. A repeat would get the same, so it asks for none.
func WriteFailure(w http.ResponseWriter, e Error) error {
	w.Header().Set("X-Should-Retry", "false")
	return httpapi.WriteJSON(w, e.status, ErrorBody{e})
}

// Broken returns the error that ends a stream which cannot go on.
func Broken(ctx context.Context, err error) Error {
	status, message := httpapi.Explain(ctx, err)
	return newError(status, "", message)
}

// Voided returns the error that ends a stream whose text was taken back. fix says how to get the answer.
func Voided(run, fix string) Error {
	message := fmt.Sprintf("the model is answering anew, so discard what it has said; the run %s goes on, and %s", run, fix)
	return newError(http.StatusBadGateway, "answer_restarted", message)
}

// Failure returns the error of a run that did not complete.
func Failure(end events.RunEnded) Error {
	switch {
	case end.Quota != nil && end.Error == nil:
		return newError(http.StatusTooManyRequests, "", end.Quota.Error())
	case end.Status == events.StatusCancelled:
		return newError(http.StatusConflict, string(end.Status), "the run was cancelled")
	case end.Status == events.StatusOverBudget:
		return newError(http.StatusUnprocessableEntity, string(end.Status), "the run spent its budget of "+end.Spent+" before it had an answer")
	case end.Error == nil:
		return newError(http.StatusUnprocessableEntity, string(end.Status), "the run ended as "+string(end.Status)+" before it had an answer")
	}
	switch message := end.Error.Message; end.Error.Source {
	case events.SourcePrompt:
		return newError(http.StatusBadRequest, "invalid_prompt", message)
	case events.SourceMemory:
		return newError(http.StatusBadRequest, "context_length_exceeded", message)
	case events.SourceHook:
		return newError(http.StatusUnprocessableEntity, "answer_withheld", message)
	case events.SourceProvider:
		return newError(http.StatusBadGateway, "", message)
	default:
		return newError(http.StatusInternalServerError, "", message)
	}
}
