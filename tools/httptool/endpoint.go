package httptool

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"mime"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

const jsonType = "application/json"

// endpoint is a checked [Config]. No error of its quotes the URL or a header's value.
type endpoint struct {
	method  string
	url     *template
	headers map[string]*template
	body    *template // Nil if the config has none.
	// urlSecrets are the parts of the configured URL that could be secret.
	urlSecrets secrets
}

func newEndpoint(config Config) (*endpoint, error) {
	e := &endpoint{method: strings.ToUpper(cmp.Or(config.Method, http.MethodGet)), headers: map[string]*template{}}
	methods := []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
	if !slices.Contains(methods, e.method) {
		return nil, fmt.Errorf("%q is not a method; %s", config.Method, text.Hint(e.method, methods))
	}
	var err error
	e.url, err = parseTemplate("url", config.URL, escapeInURL)
	if err != nil {
		return nil, err
	}
	sample, err := checkURL(config.URL)
	if err != nil {
		return nil, err
	}
	e.urlSecrets = secretsIn(sample)

	contentType := jsonType
	for name, value := range config.Headers {
		name = http.CanonicalHeaderKey(name)
		e.headers[name], err = parseHeader(name, value)
		if err != nil {
			return nil, err
		}
		if name == "Content-Type" {
			contentType = value
		}
	}
	if config.Body != "" {
		e.body, err = parseBody(config.Body, contentType)
	}
	return e, err
}

// checkURL returns the URL with a letter for each {{ … }}.
func checkURL(source string) (*url.URL, error) {
	fixed, _, templated := strings.Cut(source, "{{")
	if _, rest, _ := strings.Cut(fixed, "://"); templated && !strings.ContainsAny(rest, "/?") {
		return nil, errors.New("url may have {{ … }} only in its path and query, after the host and a / or ?")
	}
	sample, err := url.Parse(placeholder.ReplaceAllString(source, "x"))
	switch {
	case err != nil || sample.Hostname() == "" || sample.Scheme != "http" && sample.Scheme != "https":
		return nil, errors.New("url must be a whole http or https URL")
	// Given such a path, net/url would encode it afresh, and make a slash of a value's %2F.
	case sample.RawPath != "" && sample.RawPath != sample.EscapedPath(), strings.Contains(sample.RawQuery, " "):
		return nil, errors.New("url has a character that must be percent-encoded, such as a space")
	case hasDotSegment(sample):
		return nil, errors.New("url has . or .. in its path")
	}
	return sample, nil
}

// hasDotSegment reports whether a path has . or .. as a segment, which could reach another resource. Escaping
// does not help, since servers decode %2E before they resolve a path.
func hasDotSegment(u *url.URL) bool {
	return slices.ContainsFunc(strings.Split(u.Path, "/"), func(s string) bool { return s == "." || s == ".." })
}

func parseHeader(name, value string) (*template, error) {
	if err := bus.CheckToolHeader(name); err != nil {
		return nil, err
	}
	switch {
	case !httpguts.ValidHeaderFieldName(name):
		return nil, errors.New("headers has a name with a character that HTTP does not allow")
	case !httpguts.ValidHeaderFieldValue(placeholder.ReplaceAllString(value, "")):
		return nil, fmt.Errorf("the header %s has a control character", name)
	case (name == "Host" || name == "Content-Type") && placeholder.MatchString(value):
		return nil, fmt.Errorf("the header %s cannot have {{ … }}", name)
	}
	return parseTemplate("the header "+name, value, escapeInHeader)
}

func (e *endpoint) request(ctx context.Context, call tools.Call) (*http.Request, error) {
	vars := expr.Vars{
		"args": call.Arguments, "state": call.State, "session": expr.String(call.Session), "run": expr.String(call.Run),
		"caller": expr.Caller(call.Tenant, call.User),
	}
	target, err := e.url.render(vars)
	if err != nil {
		return nil, err
	}
	body, err := e.renderBody(vars)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, e.method, target, strings.NewReader(body))
	if err != nil || hasDotSegment(request.URL) {
		return nil, errors.New("url: a value in the path cannot be . or .., or have either between slashes")
	}
	request.Header = http.Header{
		"Keel-Run":        {call.Run},
		"Keel-Session":    {naming.Escape(call.Session)},
		"Idempotency-Key": {call.IdempotencyKey()},
	}
	if call.TraceParent != "" {
		request.Header.Set("Traceparent", call.TraceParent)
	}
	bus.SetOwnerHeaders(request.Header, call.Owner)
	bus.SetResultHeaders(request.Header, call.ResultURL, call.ResultSubject)
	chain.Inject(ctx, request.Header)
	if body != "" {
		request.Header.Set("Content-Type", jsonType)
	}
	for name, header := range e.headers {
		value, err := header.render(vars)
		if err != nil {
			return nil, err
		}
		request.Header.Set(name, value)
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	return request, nil
}

func (e *endpoint) renderBody(vars expr.Vars) (string, error) {
	switch {
	case e.body != nil:
		return e.body.render(vars)
	case e.method == http.MethodPost, e.method == http.MethodPut, e.method == http.MethodPatch:
		return cmp.Or(string(vars["args"]), "{}"), nil
	}
	return "", nil
}

var placeholder = regexp.MustCompile(`(?s)\{\{(.*?)\}\}`)

// escaper makes a value safe to put after the text that is before it.
type escaper func(before, value string) (string, error)

// template is one part of a request, with the way that values are escaped there.
type template struct {
	part   string
	parsed *expr.Template
	escape escaper
}

func parseTemplate(part, source string, escape escaper) (*template, error) {
	if strings.Contains(placeholder.ReplaceAllString(source, " "), "{{") {
		return nil, fmt.Errorf("%s has a {{ with no }}", part) // The error of expr would quote it all.
	}
	parsed, err := expr.ParseTemplate(source, "args", "state", "session", "run", "caller")
	if err != nil {
		return nil, fmt.Errorf("%s: %w", part, err)
	}
	return &template{part: part, parsed: parsed, escape: escape}, nil
}

func (t *template) render(vars expr.Vars) (string, error) {
	rendered, err := t.parsed.Render(vars, t.escape)
	if err != nil {
		return "", fmt.Errorf("%s: %w", t.part, err)
	}
	return rendered, nil
}

func parseBody(source, contentType string) (*template, error) {
	mediaType, _, _ := mime.ParseMediaType(contentType)
	escape := func(s string) string { return s }
	switch {
	case strings.HasSuffix(mediaType, "json"):
		if !json.Valid([]byte(placeholder.ReplaceAllString(source, " 0 "))) {
			return nil, errors.New("body is not JSON; fix it, or set the header Content-Type")
		}
		// A list always renders as JSON, which tells the string "1" from the number.
		return parseTemplate("body", placeholder.ReplaceAllString(source, "{{[$1]}}"), escapeInJSON)
	case mediaType == "application/x-www-form-urlencoded":
		escape = url.QueryEscape
	case strings.HasSuffix(mediaType, "xml"), mediaType == "text/html":
		escape = html.EscapeString
	case mediaType != "text/plain" && placeholder.MatchString(source):
		return nil, errors.New("body may have {{ … }} only if it is JSON, a URL-encoded form, XML, HTML or plain text")
	}
	return parseTemplate("body", source, func(_, value string) (string, error) { return escape(value), nil })
}

func escapeInURL(before, value string) (string, error) {
	switch {
	case strings.Contains(before, "?"):
		return url.QueryEscape(value), nil
	case value == "" && strings.HasSuffix(before, "/"): // DELETE /orders/ is not DELETE /orders/7.
		return "", errors.New("a value in the path cannot be empty")
	}
	return url.PathEscape(value), nil
}

func escapeInHeader(_, value string) (string, error) {
	if strings.ContainsFunc(value, unicode.IsControl) {
		return "", errors.New("the value cannot have a line break or other control character")
	}
	return value, nil
}

// escapeInJSON takes a JSON list of one value. Between quotes, the value becomes
// part of that string. Elsewhere it is one JSON value, of its own type.
func escapeInJSON(before, list string) (string, error) {
	value, inString := list[1:len(list)-1], false
	if list == "[]" {
		return "", errors.New("there is no value")
	}
	for i := 0; i < len(before); i++ {
		switch before[i] {
		case '\\':
			i++
		case '"':
			inString = !inString
		}
	}
	if !inString {
		return value, nil
	}
	if !strings.HasPrefix(value, `"`) {
		value = string(expr.String(value))
	}
	return value[1 : len(value)-1], nil
}
