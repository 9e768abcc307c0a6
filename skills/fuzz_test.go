package skills

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/keel-agents/keel/internal/text"
)

func parseFile(data []byte) (s Skill, body string, err error) {
	frontMatter, body, err := split(decode(data))
	if err == nil {
		s, _, err = parse(frontMatter, "folder")
	}
	return s, body, err
}

// A skill that loads can be stored, and is the same skill when Windows has saved it.
func FuzzFrontMatter(f *testing.F) {
	f.Add("---\nname: a\ndescription: Use when: asked\ntags: [a, b]\ntools: [x]\ndependencies: [y]\n---\nBody\n---\n")
	f.Add("---\nid:\u00A0a\ndescription: [Beta]\nexamples: [{input: &i {a: .inf}, output: *i}]\npermissions: {<<: *i}\n---")
	f.Add("---\ndescription: d\ntrigger: {type: event, event: a.*, filter: data.n > 1, session: '{{ data.id }}', state: {a: '{{ 1 }}'}}\n---")
	f.Add("---\ndescription: d\ntrigger:\n  type: schedule\n  cron: 0 9 * * 1-5\n  timezone: UTC\noutput_schema: {type: object}\n---")
	f.Add("---\ndescription: d\ntrigger: {type: intent_match, patterns: [refund, 'a|b']}\noutput_schema: '{\"type\": \"string\"}'\n---")
	f.Add("---\ndescription: d\nmetadata:\n  tools: '[a]'\n  trigger: |\n    type: schedule\n    cron: 0~9 22-2 */2 * FRI-SUN\n---")
	f.Add("\xff\xfe-\x00-\x00-\x00\n")
	f.Fuzz(func(t *testing.T, content string) {
		s, body, err := parseFile([]byte(content))
		if err != nil {
			return
		}
		require.NotEmpty(t, strings.TrimSpace(s.ID))
		_, err = json.Marshal(s)
		require.NoError(t, err)
		for _, value := range []json.RawMessage{s.OutputSchema, s.Permissions, s.Trigger.State} {
			require.False(t, text.TooDeep(value))
		}

		crlf := strings.ReplaceAll(strings.ToValidUTF8(decode([]byte(content)), "\uFFFD"), "\n", "\r\n")
		saved, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(crlf))
		require.NoError(t, err)
		same, sameBody, err := parseFile(saved)
		require.NoError(t, err)
		require.Equal(t, s, same)
		require.Equal(t, strings.ToValidUTF8(body, "\uFFFD"), sameBody)
	})
}
