package mcp

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
)

const defaultTimeout = time.Minute

// The transports, as a status names them.
const (
	viaStdio = "stdio"
	viaHTTP  = "http"
	viaSSE   = "sse"
)

// settings is a [Config] that has been checked, with its variables expanded.
type settings struct {
	// transports is what to try, in order.
	transports       []string
	args             []string
	env, headers     map[string]string
	cwd              string
	url              *url.URL
	timeout          time.Duration
	disabled         bool
	include, exclude []string
}

func (s settings) takes(tool string) bool {
	return (s.include == nil || slices.Contains(s.include, tool)) && !slices.Contains(s.exclude, tool)
}

// Errors quote no URL, header or argument, since any of them may be a secret.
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
	address := vars.expand(c.URL)
	if vars.err != nil && !s.disabled {
		return s, vars.err
	}
	if s.timeout < 0 {
		return s, errors.New("the timeout is negative")
	}
	var err error
	if s.transports, err = transportsOf(c); err != nil || c.Command != "" {
		return s, err
	}
	if s.url, err = url.Parse(address); err != nil || s.url.Host == "" || s.url.Scheme != "http" && s.url.Scheme != "https" {
		return s, errors.New("the url must be one such as https://example.com/mcp")
	}
	return s, nil
}

func transportsOf(c Config) ([]string, error) {
	remote := c.URL != ""
	if remote == (c.Command != "") {
		return nil, errors.New("it needs either a command or a url")
	}
	switch kind := strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(c.Type)); {
	case !remote && (kind == "" || kind == viaStdio || kind == "local"):
		return []string{viaStdio}, nil
	case !remote:
		return nil, fmt.Errorf("the type of a server with a command is stdio, and not %q", c.Type)
	case kind == viaHTTP, kind == "streamablehttp":
		return []string{viaHTTP}, nil
	case kind == viaSSE:
		return []string{viaSSE}, nil
	case kind == "", kind == "remote":
		return []string{viaHTTP, viaSSE}, nil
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
