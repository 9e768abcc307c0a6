package config

import (
	"fmt"
	"regexp"
	"strings"
)

// Env is the variables that a config can use.
type Env map[string]string

var variable = regexp.MustCompile(`\$(\$?)\{([A-Za-z_]\w*)(:-([^}]*))?\}`)

// expand replaces ${VAR} and ${VAR:-default}. $${VAR} stands for ${VAR} itself.
func (e Env) expand(value string) (string, error) {
	var err error
	expanded := variable.ReplaceAllStringFunc(value, func(match string) string {
		parts := variable.FindStringSubmatch(match)
		escaped, name, hasDefault, fallback := parts[1] != "", parts[2], parts[3] != "", parts[4]
		switch set, isSet := e[name]; {
		case escaped:
			return match[1:]
		case set == "" && hasDefault:
			return fallback
		case !isSet:
			err = fmt.Errorf("%s is not set; set it in the environment or in .env, or write ${%[1]s:-default}", name)
		}
		return e[name]
	})
	return expanded, err
}

var (
	// connectionKey matches the values that only a connection needs.
	connectionKey = regexp.MustCompile(`\.(api_key|base_url|secret)$|^tools\..*\.http\.(url$|body$|headers\.)|^mcp\..*\.(command|args|cwd|\w*[uU]rl|(env|headers)\..*)$`)
	// bareVariable has no default. The second form is that of other MCP clients.
	bareVariable = regexp.MustCompile(`\$\{(?:env:)?(\w+)\}`)
)

// standIn gives each unset variable of a connection a value that passes for one.
func (e Env) standIn(key, value string) string {
	if !connectionKey.MatchString(key) {
		return value
	}
	return bareVariable.ReplaceAllStringFunc(value, func(match string) string {
		switch _, isSet := e[bareVariable.FindStringSubmatch(match)[1]]; {
		case isSet:
			return match
		case strings.HasPrefix(value, match) && strings.HasSuffix(strings.ToLower(key), "url"):
			return "http://unset.invalid"
		case strings.HasSuffix(key, ".secret"):
			return "0000" // A standard webhook's is base64.
		default:
			return "0" // It suits a port as well as a key.
		}
	})
}
