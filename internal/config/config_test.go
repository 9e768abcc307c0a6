package config_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/skills"
)

func save(t *testing.T, source string) string {
	path := filepath.Join(t.TempDir(), "keel.yaml")
	require.NoError(t, os.WriteFile(path, []byte(source), 0o600))
	return path
}

func TestOfflineNeedsNoKeyAndStartsNothing(t *testing.T) {
	t.Setenv("ANTHROPIC_API_KEY", "")
	path := save(t, `
providers:
  main: {type: openai-chat, base_url: "${NO_SUCH_URL}/v1", api_key: "${NO_SUCH_KEY}"}
tools:
  order: {subject: shop.orders.get}
  page: {http: {url: "http://127.0.0.1:${NO_SUCH_PORT}/?key=${NO_SUCH_KEY}", headers: {Authorization: "Bearer ${NO_SUCH_KEY}"}}}
mcp:
  local: {command: touch, args: [started, "${NO_SUCH_KEY}"], env: {TOKEN: "${env:NO_SUCH_KEY}"}}
  remote: {url: "${NO_SUCH_URL}"}
webhooks:
  shop: {subject: shop.events, scheme: standard, secret: "whsec_${NO_SUCH_KEY}"}
notify:
  ops: {url: "${NO_SUCH_URL}", secret: "${NO_SUCH_KEY}", on: [run.ended]}
agents:
  support:
    model: main/small
    fallback: [anthropic/large]
    permissions: {tools: {allow: [order, page, exec, read_file]}, skills: {allow: [tone]}}
`)
	catalog, found, err := config.Check(config.Sources{Path: path, Skills: []skills.Skill{{ID: "tone", Description: "Sets the tone.", Body: "Be brief."}}})
	require.NoError(t, err)

	spec := catalog.Specs()[0]
	var names []string
	for _, tool := range spec.Tools {
		names = append(names, tool.Name)
	}
	assert.ElementsMatch(t, []string{"order", "page", "exec", "read_file", "list_skills", "load_skill"}, names)
	assert.Equal(t, []string{"tone"}, found.Snapshot().IDs())
	left, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	assert.Len(t, left, 1)
}

func TestOfflineRefusesWhatAHostWould(t *testing.T) {
	for source, want := range map[string]string{
		"agents: {a: {model: nowhere/x}}":                        `agents.a.model: the provider "nowhere"`,
		"agents: {a: {system: '${NO_SUCH_TEXT}'}}":               "NO_SUCH_TEXT is not set",
		"agents: {a: {permissions: {skills: {allow: [tone]}}}}":  `there is no skill "tone"`,
		"webhooks: {a: {subject: b, scheme: gihtub, secret: c}}": `webhooks.a.scheme: there is no scheme`,
		"mcp: {files: {}}": "either a command or a url",
		"webhooks: {a: {subject: b, scheme: bearer, secret: c, once: true}}": "webhooks.a.once: only the scheme hmac",
		"notify: {a: {url: 'http://a.invalid', secret: '${NO_SUCH_KEY:-}'}}": "notify.a.secret: the secret is empty",
	} {
		_, _, err := config.Check(config.Sources{Path: save(t, source)})
		assert.ErrorContains(t, err, want)
	}
}
