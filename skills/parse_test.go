package skills_test

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/keel-agents/keel/skills"
)

func loadOne(t *testing.T, content string) skills.Skill {
	t.Helper()
	ix := open(tree{"folder/SKILL.md": content}.write(t)).Snapshot()
	require.Empty(t, ix.Problems())
	require.Len(t, ix.IDs(), 1)
	s, err := ix.Read(ix.IDs()[0])
	require.NoError(t, err)
	s.Path = ""
	return s
}

func TestEveryKeyIsRead(t *testing.T) {
	assert.Equal(t, skills.Skill{
		ID: "triage", Description: "About triage.", Tags: []string{"payments", "1.10"}, Category: "finance",
		Tools: []string{"lookup_order"}, Dependencies: []string{"tone"},
		Examples:     []skills.Example{{Input: "Declined", Output: `{"retry":true}`}},
		Permissions:  json.RawMessage(`{"filesystem":"read"}`),
		OutputSchema: json.RawMessage(`{"type":"object","properties":{"z":{"const":12345678901234567890},"a":{"maximum":16}}}`),
		Trigger: skills.Trigger{
			Type: skills.TriggerEvent, Event: "shop.*.failed", Agent: "support", Start: "2026-01-31T09:00:00Z", Filter: "data.amount > 100",
			Session: "order-{{ data.id }}", State: json.RawMessage(`{"who":"{{ data.who }}"}`), Reply: "shop.triaged", PerMinute: 5,
		},
		Body: "Decide.\n---\nThen say.",
	}, loadOne(t, skillMD("triage", `tags: [payments, 1.10]
category: finance
tools: [lookup_order]
dependencies: [tone]
examples: [{input: Declined, output: {retry: true}}]
permissions: {filesystem: read}
output_schema: {type: object, properties: {z: {const: 12345678901234567890}, a: {maximum: 0x10}}}
trigger:
  type: event
  event: shop.*.failed
  agent: support
  start: 2026-01-31T09:00:00Z
  filter: data.amount > 100
  session: order-{{ data.id }}
  state: {who: "{{ data.who }}"}
  reply: shop.triaged
  per_minute: 5`, "Decide.\n---\nThen say.")))
}

func TestKeelsKeysAreReadFromMetadata(t *testing.T) {
	const topLevel = `tags: [payments, 1.10]
category: "finance: retail"
tools: [lookup_order, refund]
dependencies: [tone]
examples: [{input: Declined, output: Retry}]
permissions: {filesystem: read}
output_schema: {type: object}
disable-model-invocation: true
trigger: {type: event, event: shop.paid, session: "order-{{ data.id }}"}`
	want := loadOne(t, skillMD("a", topLevel, ""))
	assert.True(t, want.DisableModelInvocation)
	assert.Equal(t, want, loadOne(t, skillMD("a", `metadata:
  tags: payments, 1.10
  category: "finance: retail"
  tools: lookup_order, refund
  dependencies: "[tone]"
  examples: |
    - input: Declined
      output: Retry
  permissions: "filesystem: read"
  output_schema: '{"type": "object"}'
  disable-model-invocation: "true"
  trigger: |
    type: event
    event: shop.paid
    session: order-{{ data.id }}`, "")))
	assert.Equal(t, want, loadOne(t, skillMD("a", "metadata:\n  "+strings.ReplaceAll(topLevel, "\n", "\n  "), "")), "not as strings")
	assert.Equal(t, []string{}, loadOne(t, skillMD("a", `metadata: {tools: "[]"}`, "")).Tools)
	assert.Equal(t, []string{"ls", "glob", "x__*"}, loadOne(t, skillMD("a", `metadata: {tools: "ls glob,\nx__*"}`, "")).Tools)
}

func TestTheTopLevelWinsUnlessItIsAnotherClients(t *testing.T) {
	const metadata = "\nmetadata: {tools: '[ls]', trigger: '{type: intent_match, patterns: [a]}'}"
	s := loadOne(t, skillMD("a", "tools: []\ntrigger: {type: manual}"+metadata, ""))
	assert.Equal(t, []string{}, s.Tools)
	assert.Equal(t, skills.TriggerManual, s.Trigger.Type)
	s = loadOne(t, skillMD("a", "tools: Read, Bash(gh *)\ntrigger: command"+metadata, ""))
	assert.Equal(t, []string{"ls"}, s.Tools)
	assert.Equal(t, skills.TriggerIntent, s.Trigger.Type)
}

func TestEncodingsAndLineEnds(t *testing.T) {
	// Both the front matter and the body outrun the first read.
	plain := skillMD("café", "notes: "+strings.Repeat("é🙂", 900), strings.Repeat("手順🙂\n", 20000))
	utf16 := func(order unicode.Endianness, mark unicode.BOMPolicy) string {
		encoded, err := unicode.UTF16(order, mark).NewEncoder().String(strings.ReplaceAll(plain, "\n", "\r\n"))
		require.NoError(t, err)
		return encoded
	}
	want := loadOne(t, plain)
	for name, content := range map[string]string{
		"BOM":              "\uFEFF" + plain,
		"CR":               strings.ReplaceAll(plain, "\n", "\r"),
		"blank first line": "\n" + plain,
		"padded fences":    strings.ReplaceAll(plain, "---", "--- \t"),
		"UTF-16 LE":        utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16 BE":        utf16(unicode.BigEndian, unicode.UseBOM),
		"UTF-16, no mark":  utf16(unicode.LittleEndian, unicode.IgnoreBOM),
	} {
		assert.True(t, assert.ObjectsAreEqual(want, loadOne(t, content)), name)
	}
}

func TestNoBreakSpacesCountAsSpacesOutsideValues(t *testing.T) {
	plain := skillMD("a", "output_schema: {type: object}\ntrigger:\n  type: intent_match\n  patterns:\n    - refund", "")
	want := loadOne(t, plain)
	want.Description = "About\u00A0a."
	assert.Equal(t, want, loadOne(t, strings.ReplaceAll(plain, " ", "\u00A0")))
}

func TestAValueThatIsNotYAMLIsPlainText(t *testing.T) {
	for _, description := range []string{
		"Use when: asked # or not", "`tool` does it", "@team's", `"Quoted" and more`, "[Beta] sorts", "[TODO: say]",
		"*Really* good", "Ends in a colon:", `C:\temp: it's "here"`, "%s: x", "- a dash", "{{ name }} helper",
	} {
		s := loadOne(t, "---\ncategory: &c ops\ndescription: "+description+"\ntags:\n- a\nname: *c\n---")
		assert.Equal(t, skills.Skill{ID: "ops", Description: description, Category: "ops", Tags: []string{"a"}}, s)
	}
}

func TestOtherClientsKeysArePassedOver(t *testing.T) {
	for _, more := range []string{
		"trigger: command", "trigger: [deploy, ship]", "trigger: When: asked", "trigger:", "trigger: {keywords: [a]}",
		"trigger: {type: keyword, patterns: [a]}", "trigger: {event: push, branch: main}", "triggers: [a]",
		"tools: Read", "tools: Read, Bash(gh *)", "tools: [Read, Bash(gh *)]", "tools: {bash: true}", "tools: [{name: a}]", "tools:",
		"dependencies: python>=3.8, pandas", "dependencies: [torch>=2, numpy]", "dependencies: {npm: [a]}",
		"examples: [Do this]", "examples: see below", "output_schema: markdown", "id: {a: b}", "key:", "category: [a, b]",
		"author: a\nauthor: b", "metadata: text", "metadata: {id: b, name: c, trigger: command, dependencies: 'python>=3.8'}",
		"metadata:\n  trigger: 'Use when: asked: twice'\n  tools: Bash(gh *)\n  examples: '@see below'", "disable-model-invocation: false",
	} {
		assert.Equal(t, skills.Skill{ID: "a", Description: "About a.", Tags: []string{}}, loadOne(t, skillMD("a", more, "")), more)
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	event := func(more string) string {
		return skillMD("a", "trigger:\n  type: event\n  event: shop.paid\n"+more, "")
	}
	portable := func(more string) string {
		return skillMD("a", "metadata:\n  trigger: |\n    type: event\n    event: shop.paid\n"+more, "")
	}
	for _, c := range []struct {
		content string
		line    int
		says    string
	}{
		{"", 0, "no front matter"},
		{"# Title\n---\na: b\n---", 1, "no front matter"},
		{"---\nname: a\n", 1, "not closed"},
		{"---\n---", 0, "description is missing"},
		{"---\nname: a\ndescription: ' '\n---", 3, "description is missing"},
		{"---\njust words\n---", 2, "key: value"},
		{"---\ndescription: caf\xe9\n---", 2, "save the file as UTF-8"},
		{skillMD("a", "description: Again.", ""), 4, "already given on line 3"},
		{skillMD("a", "output_schema: {type: thing}", ""), 4, "not a valid JSON Schema"},
		{skillMD("a", "dependencies: [b]", ""), 4, `depends on "b"`},
		{skillMD("a", "dependencies: [a]", ""), 4, "cycle: a -> a"},
		{skillMD("a", "trigger: {type: event, event: a.b", ""), 4, "not valid YAML"},
		{skillMD("a", "trigger:\n  type: evnt\n  event: paid", ""), 5, "not a type of trigger"},
		{skillMD("a", "trigger:\n  event: shop.paid", ""), 4, "no type"},
		{skillMD("a", "trigger:\n  - {type: manual}", ""), 4, "one trigger"},
		{skillMD("a", "trigger:\n  type: event\n  event: a..b", ""), 6, "trigger.event"},
		{skillMD("a", "trigger:\n  type: schedule\n  cron: */5 * * * *", ""), 6, "in quotes"},
		{event("  fliter: true"), 7, `did you mean "filter"`},
		{event("  filter: data.amount >"), 7, "trigger.filter"},
		{event("  filter: !data.paid"), 7, "in quotes"},
		{event("  session: {{ data.id }}"), 7, "in quotes"},
		{event("  state: {id: {{ data.id }}}"), 7, "in quotes"},
		{event("  caller: {tenant: {{ data.org }}}"), 7, "in quotes"},
		{event("  caller: {tennant: a, user: b}"), 7, "a tenant, a user or both"},
		{event("  caller: {tenant: '', user: b}"), 7, "a tenant, a user or both"},
		{event("  caller:"), 7, "a tenant, a user or both"},
		{event("  caller: {user: '{{ who }}'}"), 7, "trigger.caller"},
		{event("  batch: 30s"), 7, "must be a mapping"},
		{event("  batch: {key: {{ data.service }}}"), 7, "template in quotes"},
		{event("  batch: {key: data.service}"), 7, "template in quotes"},
		{event("  batch: {key: '{{ service }}'}"), 7, "trigger.batch: key"},
		{event("  batch: {maxwait: 5m}"), 7, `did you mean "max_wait"`},
		{event("  batch: {quiet: 30}"), 7, "such as 30s"},
		{event("  batch: {quiet: 0s}"), 7, "more than 0"},
		{event("  batch: {max_wait: 8d}"), 7, "at most 7d"},
		{event("  batch: {max: 0}"), 7, "1 or more"},
		{event("  batch: {max: 5, max: 6}"), 7, "twice"},
		{event("  per_minute: 1.5"), 7, "whole number"},
		{event("  event: other"), 7, "already given"},
		{event(" reply: a"), 7, "not valid YAML"},
		{event("\treply: a"), 7, "not tabs"},
		{portable("    fliter: true"), 8, `did you mean "filter"`},
		{portable("\n    filter: data.amount >"), 9, "trigger.filter"},
		{portable("    filter: a: b"), 8, "metadata.trigger is not valid YAML"},
		{portable("  trigger: other"), 8, "already given on line 5"},
		{portable("  tools: '[ls, glob'"), 8, "metadata.tools is not valid YAML"},
		{portable("  dependencies: '[b]'"), 8, `depends on "b"`},
		{portable("  output_schema: '{type: thing}'"), 8, "not a valid JSON Schema"},
		{skillMD("a", "metadata:\n  trigger: \"type: event\\nevent: a..b\"", ""), 5, "trigger.event"},
		{skillMD("a", "metadata:\n  trigger: >\n    type: event\n    event: a.b", ""), 5, "with | and not >"},
		{skillMD("a", "metadata: {trigger: {type: manual}", ""), 4, "not valid YAML"},
		{skillMD("a", "disable-model-invocation: ture", ""), 4, "true or false"},
	} {
		dir := tree{"a/SKILL.md": c.content}.write(t)
		_, problems := skills.CheckPath(dir)
		if assert.Len(t, problems, 1, c.content) {
			p := problems[0]
			assert.Equal(t, skills.Problem{Path: filepath.Join(dir, "a", "SKILL.md"), Line: c.line, ID: "a", Err: p.Err}, p, c.content)
			assert.ErrorContains(t, p, c.says, c.content)
		}
	}
}

func TestABrokenSkillIsKnownByItsName(t *testing.T) {
	for _, content := range []string{skillMD("real", "a:\n b: c: d", ""), "---\nname: real\n\nNever closed."} {
		_, problems := skills.CheckPath(tree{"folder/SKILL.md": content}.write(t))
		require.Len(t, problems, 1)
		assert.Equal(t, "real", problems[0].ID)
	}
}
