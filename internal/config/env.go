package config

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/joho/godotenv"
)

// Env is the variables that a config can use.
type Env map[string]string

// EnvFile returns the .env file that goes with a config, which may be "".
func EnvFile(config string) string { return filepath.Join(filepath.Dir(config), ".env") }

// LoadEnv returns the variables of a .env file, if there is one, and over them
// the process's own. It leaves the process's environment as it is.
func LoadEnv(path string) (Env, error) {
	env := Env{}
	// A folder named .env is a Python environment.
	if info, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) && (err != nil || !info.IsDir()) {
		source, err := readText(path)
		if err != nil {
			return nil, err
		}
		vars, ok := parseEnv(source)
		if !ok {
			// The library's own error quotes the rest of the file, keys and all.
			return nil, fmt.Errorf("%s:%d: expected NAME=value, with any quote closed", path, firstBadLine(source))
		}
		maps.Copy(env, vars)
	}
	for _, pair := range os.Environ() {
		if name, value, _ := strings.Cut(pair, "="); value != "" || env[name] == "" {
			env[name] = value
		}
	}
	return env, nil
}

func parseEnv(source string) (map[string]string, bool) {
	vars, err := godotenv.Unmarshal(source + "\n")
	return vars, err == nil
}

// firstBadLine is the line after the longest start of source that parses. A
// quoted value may span lines, so no line can be judged alone.
func firstBadLine(source string) int {
	lines := strings.Split(source, "\n")
	for n := len(lines) - 1; n > 0; n-- {
		if _, ok := parseEnv(strings.Join(lines[:n], "\n")); ok {
			return n + 1
		}
	}
	return 1
}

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
		default:
			return "0" // It suits a port as well as a key.
		}
	})
}
