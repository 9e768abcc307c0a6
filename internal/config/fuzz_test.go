package config

import (
	"encoding/json"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/text"
)

var located = regexp.MustCompile(`^keel\.yaml:(\d+): `)

// A config is refused at one of its lines, or holds only JSON that an event can carry.
// A BOM and CRLF change nothing.
func FuzzConfig(f *testing.F) {
	f.Add("providers:\n  main: {type: openai-chat, api_key: \"${KEY}\", retry_for: 0s}\nmodels:\n  m: {price: {input: 0.25}}")
	f.Add("agents:\n  a: &a\n    system: |\n      Hi ${NO:-x}\n    approve: [x, {tool: y, timeout: 1d}]\n  b:\n    <<: [*a]\n    stream: no")
	f.Add("tools:\n  t:\n    http: {url: x, headers: {a: b}}\n    parameters: {a: &n [0x10, .inf, ~, !!str 1, 2001-01-01], <<: {b: *n}, c: $${KEY}}")
	f.Add("mcp:\n  m: {command: x, args: [-y], env: {A: b}}\n---\n")
	env := Env{"KEY": "a: #b"}
	f.Fuzz(func(t *testing.T, source string) {
		clean, err := decodeText("keel.yaml", []byte(source))
		if err != nil || strings.HasPrefix(clean, "\uFEFF") {
			return
		}
		file, err := parseOffline("keel.yaml", []byte(clean), env)
		saved, savedErr := parseOffline("keel.yaml", []byte("\uFEFF"+strings.ReplaceAll(clean, "\n", "\r\n")), env)
		if err != nil {
			require.EqualError(t, savedErr, err.Error())
			require.Regexp(t, located, err.Error())
			line, _ := strconv.Atoi(located.FindStringSubmatch(err.Error())[1])
			require.Positive(t, line)
			return
		}
		require.Equal(t, file, saved)
		var embedded []json.RawMessage
		for _, agent := range file.Agents {
			embedded = append(embedded, agent.Options, agent.OutputSchema)
		}
		for _, tool := range file.Tools {
			embedded = append(embedded, tool.Parameters)
		}
		for _, value := range embedded {
			require.True(t, value == nil || json.Valid(value) && value[0] == '{' && !text.TooDeep(value), "%s", value)
		}
	})
}

// Any .env file parses or has a bad line, and a value in single quotes comes through as it is.
func FuzzEnv(f *testing.F) {
	f.Add("A=1\n# note\nexport B=\"two\nlines ${A}\"\nC = 'a$b' # why\nD: x", "sk-a=b#c $HOME")
	f.Add("A=\"open", "${KEY:-x}")
	f.Fuzz(func(t *testing.T, source, value string) {
		_, badLine := parseEnv(source, nil)
		require.LessOrEqual(t, badLine, 1+strings.Count(source, "\n"))
		if strings.ContainsAny(value, "'\\\r") {
			return
		}
		vars, badLine := parseEnv("KEY='"+value+"'", nil)
		require.Zero(t, badLine)
		expanded, err := vars.expand("$${KEY} ${KEY}")
		require.NoError(t, err)
		require.Equal(t, "${KEY} "+value, expanded, "a value is not expanded again")
	})
}
