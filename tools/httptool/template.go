package httptool

import (
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"mime"
	"net/url"
	"regexp"
	"strings"
	"unicode"

	"github.com/keel-agents/keel/internal/expr"
)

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
	parsed, err := expr.ParseTemplate(source, "args", "state", "session", "run")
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
			return nil, errors.New("body is not JSON; mend it, or set the header Content-Type")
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
