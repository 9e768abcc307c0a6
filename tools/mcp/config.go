package mcp

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
)

// Config says how to reach a server: by a Command, or at a URL.
type Config struct {
	// Type is stdio, http or sse. Without it, a Command means stdio, and a URL is
	// tried as streamable HTTP and then as SSE.
	Type string

	// Command and Args start a stdio server, with no sandbox.
	Command string
	Args    []string
	// Env is added to a clean environment.
	Env map[string]string
	// Cwd is where the command starts. It is relative to the config's folder.
	Cwd string

	// URL is a remote server's address, and Headers go with each request to it.
	URL     string
	Headers map[string]string
	// OAuth is for a remote server that wants access tokens.
	OAuth OAuth `json:",omitzero"` // A host hashes the JSON, and a config without this keeps its hash.

	// Timeout bounds each call. It is a minute by default.
	Timeout time.Duration
	// Disabled keeps the server listed, and does not start it.
	Disabled bool
	// IncludeTools, unless it is nil, names the only tools to take from the server.
	IncludeTools []string
	// ExcludeTools names tools to leave out.
	ExcludeTools []string
}

const defaultTimeout = time.Minute

// The transports, as a status names them.
const (
	transportStdio = "stdio"
	transportHTTP  = "http"
	transportSSE   = "sse"
)

// settings is a [Config] that has been checked, with its variables expanded.
type settings struct {
	// transports is what to try, in order.
	transports       []string
	args             []string
	env, headers     map[string]string
	cwd              string
	url              *url.URL
	oauth            OAuth
	timeout          time.Duration
	disabled         bool
	include, exclude []string
}

func (s settings) includes(tool string) bool {
	return (s.include == nil || slices.Contains(s.include, tool)) && !slices.Contains(s.exclude, tool)
}

// settingsOf checks a config, and expands its variables from env. Its errors quote no URL, header or
// argument, since any of them may be a secret.
func settingsOf(c Config, env map[string]string) (settings, error) {
	vars := variables{env: env}
	s := settings{
		env: vars.expandValues(c.Env), headers: vars.expandValues(c.Headers), cwd: vars.expand(c.Cwd),
		timeout: cmp.Or(c.Timeout, defaultTimeout), disabled: c.Disabled,
		include: slices.Clone(c.IncludeTools), exclude: slices.Clone(c.ExcludeTools),
	}
	for _, arg := range slices.Concat([]string{c.Command}, c.Args) {
		s.args = append(s.args, vars.expand(arg))
	}
	s.oauth = OAuth{
		ClientID: vars.expand(c.OAuth.ClientID), ClientSecret: vars.expand(c.OAuth.ClientSecret), Grant: c.OAuth.Grant,
		Scopes: slices.Clone(c.OAuth.Scopes), Issuer: vars.expand(c.OAuth.Issuer), TokenURL: vars.expand(c.OAuth.TokenURL),
	}
	address := vars.expand(c.URL)
	if vars.err != nil && !s.disabled {
		return s, vars.err
	}
	if s.timeout < 0 {
		return s, errors.New("the timeout is negative")
	}
	for name := range c.Headers {
		if err := bus.CheckToolHeader(name); err != nil {
			return s, err
		}
	}
	var err error
	s.transports, err = transportsOf(c)
	if err != nil {
		return s, err
	}
	if c.Command == "" {
		s.url, err = url.Parse(address)
		if err != nil || s.url.Host == "" || s.url.Scheme != "http" && s.url.Scheme != "https" {
			return s, errors.New("the url must be one such as https://example.com/mcp")
		}
	}
	if s.disabled || reflect.ValueOf(c.OAuth).IsZero() {
		return s, nil
	}
	return s, s.checkOAuth()
}

func transportsOf(c Config) ([]string, error) {
	remote := c.URL != ""
	if remote == (c.Command != "") {
		return nil, errors.New("it needs either a command or a url")
	}
	kind := strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(c.Type))
	switch {
	case !remote && (kind == "" || kind == transportStdio || kind == "local"):
		return []string{transportStdio}, nil
	case !remote:
		return nil, fmt.Errorf("the type of a server with a command is stdio, and not %q", c.Type)
	case kind == transportHTTP, kind == "streamablehttp":
		return []string{transportHTTP}, nil
	case kind == transportSSE:
		return []string{transportSSE}, nil
	case kind == "", kind == "remote":
		return []string{transportHTTP, transportSSE}, nil
	default:
		return nil, fmt.Errorf("the type of a server with a url is http or sse, and not %q", c.Type)
	}
}

var (
	prefixedVariable = regexp.MustCompile(`\$\{env:(\w+)\}`)
	// A bare variable must be the last word, so that a password with a $ in it is safe.
	bareVariable = regexp.MustCompile(`^(.* )?\$(\w+)$`)
)

// variables expands the forms that other clients have and keel.yaml does not.
type variables struct {
	env map[string]string
	err error
}

// expand replaces ${env:NAME}.
func (v *variables) expand(value string) string {
	return prefixedVariable.ReplaceAllStringFunc(value, func(match string) string {
		name := prefixedVariable.FindStringSubmatch(match)[1]
		value, ok := v.env[name]
		if !ok {
			v.err = fmt.Errorf("%s is not set; set it in the environment or in .env", name)
		}
		return value
	})
}

// expandValues also replaces $NAME, if it is set.
func (v *variables) expandValues(values map[string]string) map[string]string {
	expanded := map[string]string{}
	for key, value := range values {
		if parts := bareVariable.FindStringSubmatch(value); parts != nil && v.env[parts[2]] != "" {
			expanded[key] = parts[1] + v.env[parts[2]]
		} else {
			expanded[key] = v.expand(value)
		}
	}
	return expanded
}

// shortestSecret keeps values such as "true" from being redacted in every message.
const shortestSecret = 6

const redacted = "[redacted]"

var secretName = regexp.MustCompile(`(?i)key|token|secret|pass|auth|credential|header`)

// redactor returns a replacer that hides possible secrets. It is for errors, which quote URLs, and for a
// server's output, which may quote anything that the server was given.
func (s settings) redactor(env map[string]string) *strings.Replacer {
	secrets := slices.AppendSeq(slices.Collect(maps.Values(s.env)), maps.Values(s.headers))
	secrets = append(secrets, s.oauth.ClientSecret)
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
			pairs = append(pairs, secret, redacted)
		}
	}
	return strings.NewReplacer(pairs...)
}
