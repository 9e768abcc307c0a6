package config

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"

	"github.com/keel-agents/keel/tools/mcp"
)

func write(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// savedAs returns a file as different editors save it.
func savedAs(t *testing.T, clean string) map[string]string {
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	require.NoError(t, err)
	return map[string]string{"clean": clean, "CRLF": crlf, "BOM": "\uFEFF" + clean, "UTF-16": utf16, "no last newline": strings.TrimSpace(clean)}
}

func TestLoad(t *testing.T) {
	const source = `---
providers:
  main: {type: openai-chat, api_key: "${KEY}", base_url: "${URL:-http://127.0.0.1:1/v1}", retry_for: 0s}
agents:
  base: &base
    system: |
      Отвечай кратко.
      Keep $${THIS} and $5.
    max_steps: ${STEPS}
    stream: no
  other:
    <<: *base
    max_steps: 1_000
    permissions: {tools: {deny: []}}
tools:
  find:
    timeout: 2m
    parameters: {type: object, properties: {z: {maximum: 12345678901234567890}, a: {const: "1", default: 0x10}}}
`
	for name, saved := range savedAs(t, source) {
		f, err := readFile(write(t, "keel.yaml", saved), Env{"KEY": "a: #b", "STEPS": "7"})
		require.NoError(t, err, name)
		assert.Equal(t, Provider{Type: "openai-chat", APIKey: "a: #b", BaseURL: "http://127.0.0.1:1/v1", RetryFor: new(time.Duration)}, f.Providers["main"])
		assert.Equal(t, "Отвечай кратко.\nKeep ${THIS} and $5.\n", f.Agents["other"].System, name)
		assert.Equal(t, []int{7, 1000}, []int{f.Agents["base"].MaxSteps, f.Agents["other"].MaxSteps})
		assert.False(t, *f.Agents["other"].Stream)
		assert.True(t, f.Agents["other"].Permissions.Tools.Allows("anything"))
		assert.False(t, f.Agents["base"].Permissions.Tools.Allows("anything"))
		assert.Equal(t, 2*time.Minute, f.Tools["find"].Timeout)
		assert.Equal(t, `{"type":"object","properties":{"z":{"maximum":12345678901234567890},"a":{"const":"1","default":16}}}`,
			string(f.Tools["find"].Parameters), "keys keep their order, and numbers their digits")
	}
}

func TestAnEmptyFileIsNoConfig(t *testing.T) {
	for _, source := range []string{"", "# nothing yet\n", "---\n", "agents:\n"} {
		f, err := readFile(write(t, "keel.yaml", source), nil)
		require.NoError(t, err)
		assert.Empty(t, f.Agents)
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for source, want := range map[string]string{
		"agents:\n  a:\n    max_step: 3":          `keel.yaml:3: agents.a: unknown key "max_step"; did you mean "max_steps"?`,
		"agent: {}":                               `keel.yaml:1: unknown key "agent"; did you mean "agents"?`,
		"agents:\n  a:\n    max_steps: many":      `keel.yaml:3: agents.a.max_steps: expected a whole number from 1, and not "many"`,
		"agents:\n  a:\n    fallback: x":          "keel.yaml:3: agents.a.fallback: expected a list",
		"agents:\n  a:\n    system: {{ x }}":      "keel.yaml:3: agents.a.system: expected a single value; quote",
		"agents:\n  - a":                          "keel.yaml:2: agents: expected keys with values",
		"agents:\n  a:\n  a:":                     `keel.yaml:3: agents: the key "a" is also on line 2`,
		"tools:\n  a: {timeout: 30}":              "keel.yaml:2: tools.a.timeout: expected a duration",
		"providers:\n  a:\n    api_key: ${NOPE}":  "keel.yaml:3: providers.a.api_key: NOPE is not set",
		"agents:\n\ta:":                           "keel.yaml:2: found character that cannot start any token; indent with spaces",
		"agents:\n  a:\n    system: Note: x":      "keel.yaml:3: mapping values are not allowed",
		"\nversion: 2\nnew_key: 1":                "keel.yaml:2: version: this Keel reads version 1",
		"version:\u00a01\nagents: {}":             "line 1 has a no-break space",
		"version: 1\n---\nagents: {}":             "keel.yaml:3: a second document",
		"agents:\n  a:\n    options: &x {a: *x}":  "keel.yaml:3: the alias *x is inside the value that it stands for",
		"agents:\n  a: &x\n    <<: *x":            "keel.yaml:3: the alias *x is inside",
		"agents:\n  a:\n    system: caf\xe9 here": "save it as UTF-8",
	} {
		_, err := readFile(write(t, "keel.yaml", source), nil)
		assert.ErrorContains(t, err, want)
	}
}

func TestLoadEnv(t *testing.T) {
	t.Setenv("KEEL_TEST_WINS", "process")
	for name, saved := range savedAs(t, "A=1\n# note\nexport B=\"two words\"\nC = 'a$b' # why\nKEEL_TEST_WINS=file\n") {
		env, err := LoadEnv(write(t, ".env", saved))
		require.NoError(t, err, name)
		assert.Equal(t, []string{"1", "two words", "a$b", "process"}, []string{env["A"], env["B"], env["C"], env["KEEL_TEST_WINS"]}, name)
	}

	_, err := LoadEnv(write(t, ".env", "A=1\nB=\"sk-secret\nC=3\n"))
	assert.ErrorContains(t, err, ".env:2: expected NAME=value")
	assert.NotContains(t, err.Error(), "sk-secret")

	for _, absent := range []string{filepath.Join(t.TempDir(), ".env"), t.TempDir()} {
		_, err = LoadEnv(absent)
		assert.NoError(t, err)
	}
}

func TestEnvValues(t *testing.T) {
	for written, want := range map[string]string{
		` # put your key here`:  "",
		`x # one # two`:         "x",
		`a#b`:                   "a#b",
		"\u00a0voilà\u00a0":     "voilà",
		`pa$WORD1x$`:            "pa$WORD1x$",
		`${OUTER}/$EARLIER`:     "process/file",
		`"${UNSET:-x}${UNSET}"`: "x",
		`\$OUTER`:               "$OUTER",
		`'${OUTER} \n'`:         `${OUTER} \n`,
		`"say \"hi\"" # why`:    `say "hi"`,
		`"a\nb # c\\"`:          "a\nb # c\\",
		"\"two\nlines\"":        "two\nlines",
		`C:\new\\folder`:        `C:\new\\folder`,
		`"C:\Users"`:            `C:\Users`,
		`{"a": "it's"}`:         `{"a": "it's"}`,
	} {
		vars, badLine := parseEnv("EARLIER=file\nOUTER=file\n  KEY="+written+"\nLAST=1", Env{"OUTER": "process"})
		assert.Zero(t, badLine, written)
		assert.Equal(t, Env{"EARLIER": "file", "OUTER": "file", "KEY": want, "LAST": "1"}, vars, written)
	}
	for _, wrong := range []string{"sk-alone", "two words=1", `A="open`, `A='a'b`, "=1"} {
		_, badLine := parseEnv("A='one\ntwo'\n\n"+wrong+"\nB=\"3\"", nil)
		assert.Equal(t, 4, badLine, wrong)
	}
}

func TestPastedMCPEntries(t *testing.T) {
	for entry, want := range map[string]mcp.Config{
		`{"command": "npx", "args": ["-y", "x"], "autoApprove": []}`: {Command: "npx", Args: []string{"-y", "x"}},
		`{"serverUrl": "u", "enabled": false}`:                       {URL: "u", Disabled: true},
		`{"httpUrl": "u"}`:                                           {URL: "u", Type: "http"},
		`{"transportType": "sse", "url": "u"}`:                       {URL: "u", Type: "sse"},
		`{"excludeTools": ["a"], "disabledTools": ["b"]}`:            {ExcludeTools: []string{"a", "b"}},
		`{"includeTools": []}`:                                       {IncludeTools: []string{}},
		`{"timeout": "30s"}`:                                         {Timeout: 30 * time.Second},
		`{"timeout": "30"}`:                                          {Timeout: 30 * time.Second},
		`{"timeout": 30000}`:                                         {Timeout: 30 * time.Second},
		`{"timeout": 0.5}`:                                           {Timeout: 500 * time.Millisecond},
		`{"timeout": null}`:                                          {},
		`{"timeout": ""}`:                                            {},
	} {
		var requested MCPServer
		require.NoError(t, json.Unmarshal([]byte(entry), &requested), entry)
		assert.Equal(t, want, requested.Config(), entry)
		f, err := parseOffline("keel.yaml", []byte("mcp:\n  m: "+entry), nil)
		require.NoError(t, err, entry)
		assert.Equal(t, want, f.MCP["m"].Config(), entry)
	}
}

func TestAWrongMCPTimeout(t *testing.T) {
	for _, entry := range []string{`{"timeout": "soon"}`, `{"timeout": -1}`} {
		assert.ErrorContains(t, json.Unmarshal([]byte(entry), &MCPServer{}), "not a duration")
		_, err := parseOffline("keel.yaml", []byte("mcp:\n  m: "+entry), nil)
		assert.ErrorContains(t, err, "keel.yaml:2: mcp.m.timeout: the timeout")
	}
}

func TestAConfigTakesEachStepFromItsVersion(t *testing.T) {
	rename := func(from, to string) migration {
		return func(root *yaml.Node) {
			if key := root.Content[0]; key.Value == from {
				key.Value = to
			}
		}
	}
	steps := []migration{rename("first", "second"), rename("second", "third")}
	migrate := func(source string) (key string, err error) {
		root, err := parse(source)
		require.NoError(t, err)
		d := decoder{file: &File{path: "keel.yaml", lines: map[string]int{}}}
		err = d.migrate(root, steps)
		return root.Content[0].Value, err
	}
	for source, want := range map[string]string{
		"first: x":              "third",
		"first: x\nversion: 1":  "third",
		"first: x\nversion: 2":  "first",
		"second: x\nversion: 2": "third",
		"second: x\nversion: 3": "second",
	} {
		key, err := migrate(source)
		require.NoError(t, err)
		assert.Equal(t, want, key, source)
	}
	_, err := migrate("first: x\nversion: 4")
	assert.EqualError(t, err, "keel.yaml:2: version: this Keel reads version 3, and not 4; upgrade it")
}

func TestAWebhooksSecretIsWrittenOutOrAVariable(t *testing.T) {
	for _, secret := range []string{"hush", "${HOOK}"} {
		path := filepath.Join(t.TempDir(), "keel.yaml")
		require.NoError(t, os.WriteFile(path, []byte("webhooks:\n  a:\n    secret: "+secret), 0o600))
		file, err := readFile(path, Env{"HOOK": "hush"})
		require.NoError(t, err)
		assert.Equal(t, "hush", file.Webhooks["a"].Secret)
	}
}
