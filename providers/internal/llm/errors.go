package llm

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"html"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

const (
	maxErrorBody = 64 << 10
	maxMessage   = 2000
)

// Unavailable returns a transient failure, which is worth a retry.
func Unavailable(format string, args ...any) *providers.Error {
	return &providers.Error{Fault: providers.Unavailable, Message: fmt.Sprintf(format, args...)}
}

// Rejected returns a permanent failure.
func Rejected(format string, args ...any) *providers.Error {
	return &providers.Error{Fault: providers.Rejected, Message: fmt.Sprintf(format, args...)}
}

// Incomplete returns the failure for an answer that ended, and is not a finished one.
func Incomplete(format string, args ...any) *providers.Error {
	return &providers.Error{Fault: providers.Incomplete, Message: fmt.Sprintf(format, args...)}
}

// Malformed returns the failure for an answer that cannot be decoded. It is
// transient, since a proxy can garble an answer.
func Malformed(err error) *providers.Error { return Unavailable("the answer is malformed: %v", err) }

// ReportedError returns the [*providers.Error] that an object reports after HTTP 200, or nil.
func ReportedError(object []byte) error {
	if !bytes.Contains(object, []byte(`"error"`)) {
		return nil
	}
	var envelope struct {
		Type, Object string
		Error        json.RawMessage
	}
	_ = json.Unmarshal(object, &envelope)
	empty := slices.Contains([]string{"", "null", "false", `""`, "{}"}, string(envelope.Error))
	if empty && envelope.Type != "error" && envelope.Object != "error" {
		return nil
	}
	return classify(0, object, 0)
}

// statusError returns the error in a response whose status is not a success. size is
// that of the request's body.
func statusError(res *http.Response, size int64) *providers.Error {
	to, err := res.Location()
	if err == nil && res.StatusCode < http.StatusBadRequest {
		failure := Rejected("the server redirects to %s://%s%s (if you trust that, correct providers.<name>.base_url)",
			to.Scheme, to.Host, to.Path)
		failure.Status = res.StatusCode
		return failure
	}
	body, _ := io.ReadAll(io.LimitReader(res.Body, maxErrorBody))
	failure := classify(res.StatusCode, body, size)
	failure.RetryAfter = max(failure.RetryAfter, retryAfter(res.Header))
	return failure
}

func retryAfter(header http.Header) time.Duration {
	if wait, err := time.ParseDuration(header.Get("Retry-After-Ms") + "ms"); err == nil {
		return wait
	}
	return text.RetryAfter(header, time.Now())
}

// report is the union of the forms in which services describe an error.
type report struct {
	Error                               json.RawMessage
	Message, Detail, Type, Code, Status Text
	Metadata                            struct{ Raw Text }
	// Details is a list at Gemini, and an object at Anthropic.
	Details json.RawMessage
	// Window and PromptTokens are llama.cpp's.
	Window       json.RawMessage `json:"n_ctx"`
	PromptTokens json.RawMessage `json:"n_prompt_tokens"`
}

func parseReport(body []byte) report {
	var outer, inner report
	if list := elements(body); len(list) > 0 { // Gemini wraps some errors in an array
		body = list[0]
	}
	// A field of an unexpected type is an error, but the others are still read.
	_ = json.Unmarshal(body, &outer)
	if bytes.HasPrefix(outer.Error, []byte("{")) {
		_ = json.Unmarshal(outer.Error, &inner)
		return inner
	}
	_ = json.Unmarshal(outer.Error, &inner.Message)
	outer.Message = cmp.Or(outer.Message, inner.Message, outer.Detail)
	return outer
}

// classify gives the meaning of an error's body. Status is 0 after HTTP 200, and so is
// the request's size.
func classify(status int, body []byte, size int64) *providers.Error {
	r := parseReport(body)
	failure := &providers.Error{Status: status, Message: string(r.Message)}
	switch {
	case r.Message == "" && status != 0:
		failure.Message = strings.TrimSuffix(fmt.Sprintf("HTTP %d: %s", status, cmp.Or(plainText(body), http.StatusText(status))), ": ")
	case r.Message == "":
		failure.Message = "the service reported an error: " + plainText(body)
	case r.Metadata.Raw != "":
		failure.Message += ": " + string(r.Metadata.Raw) // OpenRouter's upstream
	}
	evidence := []string{failure.Message, string(r.Type), string(r.Code), string(r.Status)}
	for _, raw := range elements(r.Details) {
		var detail struct {
			Reason, RetryDelay string
			ErrorCode          string `json:"error_code"`
			Violations         []struct{ QuotaID string }
		}
		_ = json.Unmarshal(raw, &detail)
		evidence = append(evidence, detail.Reason, detail.ErrorCode)
		for _, violation := range detail.Violations {
			evidence = append(evidence, violation.QuotaID)
		}
		if wait, err := time.ParseDuration(detail.RetryDelay); err == nil {
			failure.RetryAfter = wait
		}
	}
	code, _ := strconv.Atoi(string(r.Code))
	if status == 0 && code >= 400 && code < 600 {
		status = code
	}
	all := strings.ToLower(strings.Join(evidence, "\n"))
	failure.Fault = fault(status, all, size)
	switch failure.Fault {
	case providers.Overflow:
		noteLimit(failure, r)
	case providers.Rejected:
		failure.Repairable = isRepairable(status, all)
	}
	return failure
}

var (
	// templateError matches a chat template's refusal of a history, which local servers send as a 500.
	templateError = regexp.MustCompile(`jinja|chat.template|prompt template|template ?error|raise_exception|roles must alternate|` +
		`system (message|role).*(beginning|not supported)|unexpected role|tool call ids? (should|must)|failed to (load|decode|process) (the )?image`)
	// noImages matches a model's refusal of any image, which OpenRouter sends as a 404 and Ollama as a 500.
	noImages = regexp.MustCompile(`(not|n't|that) (support|accept|take)s? (\w+ )?(image|vision|multi.?modal)|required for image input|not an? (multi.?modal|vision)|` +
		`(images?|image_url|vision|multi.?modal)( \w+)? ((is|are) )?(not |un)supported`)
	// badSetting matches a refusal of the model's settings or the server's flags.
	badSetting = regexp.MustCompile(`--jinja|--enable-auto-tool-choice|unsupported.parameter|unrecognized request argument|not support the \S+ parameter|` +
		`\b(temperature|top_p|top_k|reasoning.effort|thinking\.type)\b`)
)

// isRepairable reports whether a refusal may be due to the messages. In doubt, it may.
func isRepairable(status int, evidence string) bool {
	content := []int{0, http.StatusBadRequest, http.StatusUnsupportedMediaType, http.StatusUnprocessableEntity}
	return (slices.Contains(content, status) || status >= http.StatusInternalServerError || noImages.MatchString(evidence)) &&
		!badSetting.MatchString(evidence) && !isAboutOutputLimit(evidence)
}

// fault goes by an error's words before its status, which services use loosely.
func fault(status int, evidence string, size int64) providers.Fault {
	says := func(markers ...string) bool {
		return slices.ContainsFunc(markers, func(marker string) bool { return strings.Contains(evidence, marker) })
	}
	switch {
	case status == http.StatusTooManyRequests && says("#token-limit", "increase your quota limit"):
		return providers.Unavailable // Qwen calls throttling insufficient_quota
	case status == http.StatusPaymentRequired,
		status == http.StatusTooManyRequests && says("perday", "limit: 0,"),
		says("insufficient_quota", "billing_error", "billing_hard_limit", "credit balance is too low", "arrearage",
			"spend_limit_reached", "you have reached your specified"):
		return providers.QuotaExhausted
	case isOverflow(status, evidence, size):
		return providers.Overflow
	case status == http.StatusTooManyRequests, says("throttlingexception", "too many tokens, please wait"):
		return providers.Unavailable
	case noImages.MatchString(evidence):
		return providers.Rejected
	case says("model_not_found", "model not exist", "not a valid model", "supported api model names"),
		status == http.StatusNotFound && says("model") && !says("http 404"),
		status == 0 && says("not_found_error"):
		return providers.UnknownModel
	case status == http.StatusForbidden && says("moderation", "flagged"):
		return providers.Rejected
	case status == http.StatusUnauthorized, status == http.StatusForbidden,
		says("authentication_error", "permission_error", "invalid_api_key", "api_key_invalid", "api key not valid"):
		return providers.Unauthorized
	case says("--jinja", "mmproj"):
		return providers.Rejected // llama.cpp answers 500 until it is restarted with these
	case templateError.MatchString(evidence):
		return providers.Rejected
	case status == http.StatusRequestTimeout, status == http.StatusConflict, status >= http.StatusInternalServerError,
		status == 0 && says("rate_limit"),
		status == 0 && !says("invalid_", "image_", "_policy", "content_filter", "data_inspection_failed", "data_residency"):
		return providers.Unavailable
	}
	return providers.Rejected
}

var (
	markup    = regexp.MustCompile(`(?is)<(style|script)\b.*?</(style|script)>|<[^>]*>`)
	maskedKey = regexp.MustCompile(`[\w-]*\*{3,}[\w-]*`)
)

// plainText returns the words of a body that may be a web page.
func plainText(body []byte) string {
	return strings.Join(strings.Fields(html.UnescapeString(markup.ReplaceAllString(string(body), " "))), " ")
}

// sanitize makes a failure safe to show: without credentials, short, and with what to fix.
func (s *Service) sanitize(failure *providers.Error) *providers.Error {
	message := s.credentials.redact(failure.Message)
	if failure.Fault == providers.Unauthorized {
		message = maskedKey.ReplaceAllString(message, redacted)
	}
	if len(message) > maxMessage {
		message = text.Prefix(message, maxMessage) + "…"
	}
	failure.Message = text.Printable(message)
	if advice := s.advice(failure); advice != "" {
		failure.Message += " (" + advice + ")"
	}
	return failure
}

func (s *Service) advice(failure *providers.Error) string {
	switch {
	case failure.Fault == providers.Unauthorized:
		return s.credentials.advice()
	case failure.Fault == providers.QuotaExhausted:
		return "add credit or quota to the account, or change providers.<name>.api_key"
	case failure.Fault == providers.UnknownModel:
		return "check the agent's model, and that this key may use it"
	case noImages.MatchString(strings.ToLower(failure.Message)):
		return "send no image, or choose a model that sees them"
	case strings.Contains(failure.Message, "/v1/responses"):
		return "give the provider the type openai, which uses that API"
	case failure.Status == http.StatusNotFound, failure.Status == http.StatusMethodNotAllowed:
		return "check providers.<name>.base_url and the agent's model"
	case failure.Fault == providers.Rejected && failure.Status == http.StatusBadRequest && !failure.Repairable:
		return "check the model's options, temperature and max_output_tokens, and how its server was started"
	}
	return ""
}
