package mcpclient

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools/mcp"
)

const defaultTimeout = time.Minute

// The transports, as [Status] names them.
const (
	viaStdio = "stdio"
	viaHTTP  = "http"
	viaSSE   = "sse"
)

func durationOf(t mcp.Timeout) (time.Duration, error) {
	written := strings.TrimSpace(cmp.Or(string(t), "0"))
	if number, err := strconv.ParseFloat(written, 64); err == nil && number < 1000 {
		written += "s"
	} else if err == nil {
		written += "ms"
	}
	d, err := text.ParseDuration(written)
	if err != nil {
		return 0, fmt.Errorf("the timeout %q is not a duration, such as 30s", string(t))
	}
	return cmp.Or(d, defaultTimeout), nil
}

// settings is a [mcp.Config] that has been checked, with one word for each thing.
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
func settingsOf(c mcp.Config, env map[string]string) (settings, error) {
	vars := variables{env: env}
	s := settings{
		env: vars.expandValues(c.Env), headers: vars.expandValues(c.Headers), cwd: vars.expand(c.Cwd),
		disabled: c.Disabled || c.Enabled != nil && !*c.Enabled,
		include:  slices.Clone(c.IncludeTools), exclude: slices.Concat(c.ExcludeTools, c.DisabledTools),
	}
	for _, arg := range slices.Concat([]string{c.Command}, c.Args) {
		s.args = append(s.args, vars.expand(arg))
	}
	address := vars.expand(cmp.Or(c.HTTPURL, c.URL, c.ServerURL))
	if vars.err != nil && !s.disabled {
		return s, vars.err
	}
	var err error
	if s.timeout, err = durationOf(c.Timeout); err != nil {
		return s, err
	}
	if s.transports, err = transportsOf(c); err != nil || c.Command != "" {
		return s, err
	}
	if s.url, err = url.Parse(address); err != nil || s.url.Host == "" || s.url.Scheme != "http" && s.url.Scheme != "https" {
		return s, errors.New("the url must be one such as https://example.com/mcp")
	}
	return s, nil
}

func transportsOf(c mcp.Config) ([]string, error) {
	remote := cmp.Or(c.HTTPURL, c.URL, c.ServerURL) != ""
	if remote == (c.Command != "") {
		return nil, errors.New("it needs either a command or a url")
	}
	written := cmp.Or(c.Type, c.Transport, c.TransportType)
	switch kind := strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(written)); {
	case !remote && (kind == "" || kind == viaStdio || kind == "local"):
		return []string{viaStdio}, nil
	case !remote:
		return nil, fmt.Errorf("the type of a server with a command is stdio, and not %q", written)
	case kind == viaHTTP, kind == "streamablehttp", kind == "" && c.HTTPURL != "":
		return []string{viaHTTP}, nil
	case kind == viaSSE:
		return []string{viaSSE}, nil
	case kind == "", kind == "remote":
		return []string{viaHTTP, viaSSE}, nil
	default:
		return nil, fmt.Errorf("the type of a server with a url is http or sse, and not %q", written)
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
