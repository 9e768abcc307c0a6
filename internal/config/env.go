package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/keel-agents/keel/internal/text"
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
		set, isSet := e[name]
		switch {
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
	connectionKey = regexp.MustCompile(`\.(api_key|api_key_file|base_url|secret)$|^providers\..*\.headers\.|^tools\..*\.http\.(url$|body$|headers\.)|^notify\..*\.url$|^mcp\..*\.(command|args|cwd|\w*[uU]rl|(env|headers|oauth)\..*)$`)
	// bareVariable has no default. The second form is that of other MCP clients.
	bareVariable = regexp.MustCompile(`\$\{(?:env:)?(\w+)\}`)
)

// withPlaceholders gives each unset variable of a connection a placeholder that the checks accept.
func (e Env) withPlaceholders(key, value string) string {
	if !connectionKey.MatchString(key) {
		return value
	}
	return bareVariable.ReplaceAllStringFunc(value, func(match string) string {
		_, isSet := e[bareVariable.FindStringSubmatch(match)[1]]
		switch {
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

// EnvFile returns the .env file that goes with a config, which may be "".
func EnvFile(config string) string { return filepath.Join(filepath.Dir(config), ".env") }

// LoadEnv returns the variables of a .env file, if there is one, and of the process, which
// win unless they are empty. It leaves the process's environment as it is. An error names
// the line, and never quotes it.
func LoadEnv(path string) (Env, error) {
	env := Env{}
	for _, pair := range os.Environ() {
		name, value, _ := strings.Cut(pair, "=")
		env[name] = value
	}
	info, err := os.Stat(path)
	// A folder named .env is a Python environment.
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
		return env, nil
	}
	source, err := ReadText(path)
	if err != nil {
		return nil, err
	}
	vars, badLine := parseEnv(text.LF(source), env)
	if badLine > 0 {
		return nil, fmt.Errorf("%s:%d: expected NAME=value, with any quote closed", path, badLine) // The line may hold a key.
	}
	for name, value := range vars {
		env[name] = cmp.Or(env[name], value)
	}
	return env, nil
}

var (
	// envEntry is a blank line, a comment, or a name and its value. A value in quotes may span lines.
	envEntry = regexp.MustCompile(strings.ReplaceAll(
		`^~*(?:#.*|(?:export~+)?([\pL\pN_.-]+)~*[=:](?:~*("(?:[^"\\]|\\[\s\S])*"|'[^']*')~*(?:#.*)?|(.*)))?(?:\n|$)`,
		"~", `[\t\p{Zs}]`))
	envComment = regexp.MustCompile(`[\t\p{Zs}]#.*`)
	// envSpecial is an escape, ${NAME}, ${NAME:-default} or $NAME.
	envSpecial = regexp.MustCompile(`\\[nr"\\$]|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}|\$([A-Za-z_]\w*)`)
	envEscapes = strings.NewReplacer(`\n`, "\n", `\r`, "\r", `\"`, `"`, `\\`, `\`, `\$`, "$")
)

// parseEnv returns a file's variables, or the number of its first malformed line.
//
// The dotenv libraries (godotenv, compose-go) would break documented behaviour: both take the
// comment after an empty value for the value, drop an unset $WORD from a password, and quote
// secrets in their errors.
func parseEnv(source string, process Env) (vars Env, badLine int) {
	vars = Env{}
	lookup := func(name string) string { return cmp.Or(process[name], vars[name]) }
	for line := 1; source != ""; {
		entry := envEntry.FindStringSubmatch(source)
		if entry == nil {
			return nil, line
		}
		name, quoted, plain := entry[1], entry[2], strings.TrimSpace(envComment.ReplaceAllString(entry[3], ""))
		switch {
		case strings.IndexAny(plain, `"'`) == 0:
			return nil, line
		case strings.HasPrefix(quoted, "'"):
			vars[name] = quoted[1 : len(quoted)-1]
		case quoted != "":
			vars[name] = expandEnvValue(quoted[1:len(quoted)-1], true, lookup)
		case name != "":
			vars[name] = expandEnvValue(plain, false, lookup)
		}
		source, line = source[len(entry[0]):], line+strings.Count(entry[0], "\n")
	}
	return vars, 0
}

func expandEnvValue(value string, quoted bool, lookup func(string) string) string {
	return envSpecial.ReplaceAllStringFunc(value, func(match string) string {
		parts := envSpecial.FindStringSubmatch(match)
		switch braced, fallback, bare := parts[1], parts[2], parts[3]; {
		case braced != "":
			return cmp.Or(lookup(braced), fallback)
		case bare != "":
			return cmp.Or(lookup(bare), match) // It may be part of a password.
		case quoted || match == `\$`:
			return envEscapes.Replace(match)
		}
		return match
	})
}
