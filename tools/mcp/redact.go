package mcp

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// shortestSecret keeps values such as "true" from being struck out of every message.
const shortestSecret = 6

var secretName = regexp.MustCompile(`(?i)key|token|secret|pass|auth|credential|header`)

// redactor strikes what may be a secret out of errors, which quote URLs, and out
// of a server's own words, which may quote anything that it was given.
func (s settings) redactor(env map[string]string) *strings.Replacer {
	secrets := slices.AppendSeq(slices.Collect(maps.Values(s.env)), maps.Values(s.headers))
	for _, value := range s.headers {
		if _, token, ok := strings.Cut(value, " "); ok {
			secrets = append(secrets, token)
		}
	}
	for name, value := range env {
		if secretName.MatchString(name) {
			secrets = append(secrets, value)
		}
	}
	for i, arg := range s.args[1:] {
		name, value, _ := strings.Cut(arg, "=")
		if before := s.args[i]; strings.Contains(arg, "://") || strings.HasPrefix(before, "-") && secretName.MatchString(before) {
			secrets = append(secrets, arg)
		} else if secretName.MatchString(name) {
			secrets = append(secrets, value)
		}
	}
	if u := s.url; u != nil {
		password, _ := u.User.Password()
		secrets = append(secrets, u.User.Username(), password, u.EscapedPath(), u.RawQuery)
		for _, values := range u.Query() {
			secrets = append(secrets, values...)
		}
	}
	// The longest come first, since one may begin with another.
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, secret := range secrets {
		if len(secret) >= shortestSecret {
			pairs = append(pairs, secret, "[redacted]")
		}
	}
	return strings.NewReplacer(pairs...)
}
