package httptool

import (
	"errors"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// Shorter texts are common words, and hiding them would garble an error.
const (
	minSecret     = 6
	minPathSecret = 16
)

// secrets are texts to keep out of errors, in which servers often repeat a request.
type secrets []string

func secretsIn(configured *url.URL) secrets {
	password, _ := configured.User.Password()
	found := secrets{configured.Hostname(), configured.User.Username(), password}
	for segment := range strings.SplitSeq(configured.Path, "/") {
		if len(segment) >= minPathSecret {
			found = append(found, segment)
		}
	}
	for _, values := range configured.Query() {
		for _, value := range values {
			found = append(found, value, url.QueryEscape(value))
		}
	}
	return found
}

func (e *endpoint) secretsOf(request *http.Request) secrets {
	found := append(secrets{request.URL.RequestURI(), request.URL.EscapedPath()}, e.urlSecrets...)
	for name := range e.headers {
		if name != "Content-Type" && name != "Accept" {
			value := strings.TrimSpace(request.Header.Get(name))
			found = append(found, value, value[strings.LastIndexByte(value, ' ')+1:]) // Also without "Bearer".
		}
	}
	found = slices.DeleteFunc(found, func(s string) bool { return len(s) < minSecret })
	slices.SortFunc(found, func(a, b string) int { return len(b) - len(a) }) // A whole goes before its parts.
	return found
}

func (s secrets) hide(text string) string {
	for _, secret := range s {
		text = strings.ReplaceAll(text, secret, "[hidden]")
	}
	return text
}

// describe words an error of net/http without the URL or the address.
func (s secrets) describe(err error) string {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err
	}
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		err = opErr.Err
	}
	return s.hide(err.Error())
}
