package skills_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/skills"
)

func load(t *testing.T, ix *skills.Index, arguments string, maxBytes int) string {
	t.Helper()
	_, output, err := ix.CallLoadTool(json.RawMessage(arguments), skills.Access{}, maxBytes)
	require.NoError(t, err)
	require.LessOrEqual(t, len(output), maxBytes)
	require.True(t, utf8.ValidString(output))
	return output
}

func TestToolSpecsHaveValidSchemas(t *testing.T) {
	for _, spec := range skills.ToolSpecs() {
		_, err := expr.CompileSchema(spec.Parameters)
		assert.NoError(t, err)
	}
}

func TestLoadGivesTheBodyAndThenTheFiles(t *testing.T) {
	ix := open(tree{
		"a/SKILL.md":            skillMD("a", "permissions: {network: all}", "\nDo it.\n"),
		"a/references/style.md": "# Style\n\nUse the past tense.\nAlways.",
		"a/templates/note.md":   "---\ndescription: A short note.\n---\nDear…",
		"a/scripts/run.sh":      "echo hi",
		"a/fill.py":             "#!/usr/bin/env python3\n'''Fills in a form.'''",
		"a/logo.png":            "\x89PNG\x00",
		"a/.env":                "KEY=1",
	}.write(t)).Snapshot()
	assert.Equal(t, `Do it.

It declares permissions, which grants none of them. In this run they are:
- Denied: network all

## Files
Read one with load_skill and its path.
- references/style.md (36 bytes): Style - Use the past tense.
- templates/note.md (42 bytes): A short note.
- scripts/run.sh (7 bytes): a script, which has not been run
- fill.py (45 bytes): Fills in a form. (a script, which has not been run)
- logo.png (5 bytes)`, load(t, ix, `{"id":"a"}`, 1000))
	assert.Equal(t, "echo hi", load(t, ix, `{"id":"a","path":".\\scripts\\run.sh"}`, 1000))
	assert.Equal(t, "scripts/run.sh (7 bytes)", load(t, ix, `{"id":"a","path":"scripts/"}`, 1000))
}

func TestLoadOverBudget(t *testing.T) {
	body := "# Start\n" + strings.Repeat("A line of 手順.\n", 300) + "## Finish\n" + strings.Repeat("手", 2000)
	files := tree{"a/SKILL.md": skillMD("a", "", body), "a/long.txt": body}
	for i := range 50 {
		files[fmt.Sprintf("a/references/%02d.md", i)] = "Notes."
	}
	ix := open(files.write(t)).Snapshot()

	overview := load(t, ix, `{"id":"a"}`, 1000)
	for _, part := range []string{"About a.", `"path":"SKILL.md"`, "Finish (offset 5408)", "references/00.md", `"path":"."`} {
		assert.Contains(t, overview, part)
	}
	assert.NotContains(t, overview, "A line of")
	assert.Regexp(t, "^## Finish", load(t, ix, `{"id":"a","offset":5408}`, 1000))
	for maxBytes := 1; maxBytes < 14000; maxBytes += 97 {
		load(t, ix, `{"id":"a"}`, maxBytes)
	}

	footer := regexp.MustCompile(`\n\n\[\d+ bytes remain\. To read on, call load_skill with (.*)\.\]$`)
	for _, path := range []string{"SKILL.md", "long.txt"} {
		var whole strings.Builder
		for next := []string{"", `{"id":"a","path":"` + path + `"}`}; next != nil; {
			page := load(t, ix, next[1], 1000)
			whole.WriteString(footer.ReplaceAllString(page, ""))
			next = footer.FindStringSubmatch(page)
		}
		assert.Equal(t, body, whole.String())
	}
}

func TestLoadStaysInsideTheSkill(t *testing.T) {
	dir := tree{
		"secret.txt":        "SECRET",
		"a/SKILL.md":        skillMD("a", "", "Body."),
		"a/.env":            "SECRET",
		"a/sub/.ENV.local":  "SECRET",
		"a/barred/SKILL.md": skillMD("barred", "", "SECRET"),
		"a/notes.md":        "Notes.",
		"a/logo.png":        "\x00",
	}.write(t)
	link(t, dir, "a/references/out.md", "../../secret.txt")
	link(t, dir, "a/references/keys.md", "../.env")
	link(t, dir, "a/references/in.md", "../notes.md")
	link(t, dir, "a/up", "..")
	ix := open(dir).Snapshot().Filter(except("barred"))

	assert.NotRegexp(t, "SECRET|(?i)env|barred|out.md", load(t, ix, `{"id":"a"}`, 1000))
	assert.Equal(t, "Notes.", load(t, ix, `{"id":"a","path":"references/in.md"}`, 1000))
	for arguments, says := range map[string]string{
		`{"id":"a","path":"../secret.txt"}`:        "outside",
		`{"id":"a","path":"/secret.txt"}`:          "outside",
		`{"id":"a","path":"up/secret.txt"}`:        "outside",
		`{"id":"a","path":"references/out.md"}`:    "outside",
		`{"id":"a","path":".env"}`:                 "private",
		`{"id":"a","path":"sub/.ENV.local"}`:       "private",
		`{"id":"a","path":"references/keys.md"}`:   "private",
		`{"id":"a","path":"barred/SKILL.md"}`:      "private",
		`{"id":"a","path":"logo.png"}`:             "not UTF-8",
		`{"id":"a","path":"note.md"}`:              `did you mean "notes.md"`,
		`{"id":"a","path":"notes.md","offset":99}`: "from 0 to 5",
		`{"id":"a","offset":-1}`:                   "from 0 to",
		`{"id":"barred"}`:                          `no skill "barred"`,
		`{"id":"A"}`:                               `did you mean "a"`,
		`{"id":1}`:                                 "id must be of type string",
		`{}`:                                       "id is required",
		`[]`:                                       "JSON object",
	} {
		_, output, err := ix.CallLoadTool(json.RawMessage(arguments), skills.Access{}, 1000)
		assert.Empty(t, output)
		if assert.ErrorContains(t, err, says, arguments) {
			assert.NotContains(t, err.Error(), dir)
		}
	}
}

func TestAModelSeesAHiddenSkillOnlyWhileItLeads(t *testing.T) {
	const hidden = "disable-model-invocation: true\n"
	all := open(tree{
		"a/SKILL.md":        skillMD("a", "", "Body."),
		"a/deploy/SKILL.md": skillMD("deploy", hidden+"dependencies: [keys]\ntrigger: {type: intent_match, patterns: [ship it]}", "Deploy."),
		"keys/SKILL.md":     skillMD("keys", hidden, "Keys."),
		"purge/SKILL.md":    skillMD("purge", hidden, "Purge."),
	}.write(t)).Snapshot()
	ix := all.ForModel("")
	assert.Equal(t, []string{"a"}, ix.IDs())
	assert.NotContains(t, ix.Summary()+load(t, ix, `{"id":"a"}`, 1000), "deploy")

	matched, _ := all.Match("Ship it!")
	assert.Equal(t, []string{"a", "deploy", "keys"}, all.ForModel(matched.ID).IDs())
}

func TestListSearchesAndPages(t *testing.T) {
	all := []skills.Skill{{ID: "tides", Description: "Reports high water.", Tags: []string{"sea"}}}
	for i := range 59 {
		all = append(all, skills.Skill{ID: fmt.Sprintf("s%02d", i)})
	}
	ix := indexOf(t, all...)
	list := func(arguments string, maxBytes int) string {
		output, err := ix.CallListTool(json.RawMessage(arguments), maxBytes)
		require.NoError(t, err)
		require.LessOrEqual(t, len(output), maxBytes)
		return output
	}
	assert.Equal(t, "- tides: Reports high water. [tags: sea]", list(`{"query":"when is high tide"}`, 1000))
	assert.Contains(t, list(``, 24000), "1 to 25 of 60. For more, call again with offset 25")
	assert.Regexp(t, `(?s)^- s25.*26 to 30 of 60`, list(`{"offset":25}`, 210))
	assert.NotContains(t, list(`{"offset":50}`, 24000), "For more")
	assert.Contains(t, list(`{"query":"zebra"}`, 1000), "No skill matches")
	_, err := ix.CallListTool(json.RawMessage(`{"offset":60}`), 1000)
	assert.ErrorContains(t, err, "from 0 to 59")
}
