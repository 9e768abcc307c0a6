package host_test

import (
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/skills"
)

var agentWithSkills = strings.Replace(oneAgent, "{tools:", "{skills: {deny: [secret]}, tools:", 1)

func TestSkillsLoadOnDemand(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	body := strings.Repeat("A long lesson. ", 200)
	r.writeSkill("lesson", "permissions: {exec: all}", body)
	r.writeSkill("secret", "", "hidden words")
	r.write("skills/lesson/references/more.md", "Further reading.")
	r.start(2, agentWithSkills+"    max_tool_output: 200\n  plain: {model: main/m}\n")

	log := r.run(keel.Prompt{Text: `load_skill {"id":"lesson"}
		load_skill {"id":"lesson","path":"references/more.md"}
		load_skill {"id":"secret"}
		list_skills {}`})
	indexed := keeltest.All[events.SkillIndexed](log)[0]
	assert.Equal(t, [][]string{{"lesson", "secret"}, {"lesson"}}, [][]string{indexed.Available, indexed.Enabled})
	results := r.lastRequest().Results()
	assert.Contains(t, results[0], strings.TrimSpace(body), "max_tool_output does not cut a skill")
	assert.Contains(t, results[1], "Further reading.")
	assert.NotContains(t, results[2]+results[3], "hidden words")
	assert.NotContains(t, results[3]+r.lastSystem(), "secret")
	assert.Contains(t, r.lastSystem(), "About lesson.")
	assert.NotContains(t, r.lastSystem(), "A long lesson")
	assert.Equal(t, events.SkillLoaded{ID: "lesson", Bytes: len(results[0]), CallID: "id0"}, keeltest.All[events.SkillLoaded](log)[0])

	assert.Empty(t, r.toolsOffered("plain"))
	r.ask("default", `{"text":"cwd {}","skills":[]}`)
	assert.NotContains(t, r.lastRequest().Tools, "load_skill")
	assert.Empty(t, r.lastSystem())
}

func TestAMatchedSkillLeadsTheRun(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say(`{"ok":true}`) })
	r.writeSkill("tone", "", "Be polite.")
	r.writeSkill("money", "trigger: {type: intent_match, patterns: [возврат]}", "About money.")
	r.writeSkill("refund", `trigger: {type: intent_match, patterns: [полный возврат]}
tools: [ls, nonexistent]
dependencies: [tone]
examples: [{input: Money back, output: Done}]
output_schema: {type: object}`, "Check the order.")
	r.writeSkill("foreign", "tools: Read, Bash(gh *)", "From another client.")
	r.writeSkill("absent", "tools: [billing__read]", "x")
	r.writeSkill("copilot", "tools: [Read, codebase]", "x")
	r.writeSkill("egg", "dependencies: [hen]", "x")
	r.writeSkill("hen", "dependencies: [egg]", "x")
	r.writeSkill("secret", "", "x")
	r.start(1, agentWithSkills)

	log := r.run(keel.Prompt{Text: "Нужен ПОЛНЫЙ ВОЗВРАТ"})
	assert.Equal(t, []string{"run.started", "skill.indexed", "skill.matched", "skill.loaded", "skill.loaded", "step.start"}, log.Types()[:6])
	matched := keeltest.All[events.SkillMatched](log)[0]
	assert.Equal(t, []string{"refund", "intent"}, []string{matched.ID, matched.By})
	assert.Regexp(t, "(?s)Be polite.*Check the order.*Money back", r.lastSystem())
	assert.Equal(t, []string{"list_skills", "load_skill", "ls"}, r.lastRequest().Tools)
	assert.JSONEq(t, `{"ok":true}`, string(log.Ended().Result))

	log = r.run(keel.Prompt{Text: "полный возврат", PromptOptions: events.PromptOptions{Skill: "foreign"}})
	assert.Equal(t, "manual", keeltest.All[events.SkillMatched](log)[0].By)
	assert.Contains(t, r.lastRequest().Tools, "read_file", "another client's tool names leave the agent its own")

	r.ask("default", `{"text":"hi","skill":"copilot"}`)
	assert.Contains(t, r.lastRequest().Tools, "read_file")
	r.ask("default", `{"text":"hi","skill":"absent"}`)
	assert.Equal(t, []string{"list_skills", "load_skill"}, r.lastRequest().Tools, "a server that is down widens nothing")

	for id, want := range map[string]string{"egg": "cycle", "secret": "may not use", "refnud": `did you mean "refund"`} {
		assert.Contains(t, r.ask("default", `{"text":"hi","skill":"`+id+`"}`).Error.Message, want)
	}
}

func TestEditsTakeEffectFromTheNextPrompt(t *testing.T) {
	r := newRig(t, echo)
	var logged logBuffer
	h := r.startWith(agentWithSkills+"    system: one\n", host.Options{Logger: slog.New(slog.NewTextHandler(&logged, nil))})
	edit := func(config string) { r.write("keel.yaml", strings.ReplaceAll(config, "$MODEL", r.model.URL)) }
	system := func() string { r.ask("default", `{"text":"hi","skill":"s"}`); return r.lastSystem() }

	r.writeSkill("s", "", "first")
	assert.Regexp(t, "(?s)one.*first", system())
	r.writeSkill("s", "", "later")
	edit(agentWithSkills + "    system: two\n  fresh: {model: main/m, permissions: {tools: {allow: [added]}}}\ntools: {added: {subject: a}}")
	assert.Regexp(t, "(?s)two.*later", system())
	assert.Equal(t, []string{"added"}, r.toolsOffered("fresh"))

	r.write("skills/s/SKILL.md", "---\ndescription: never closed")
	for _, broken := range []string{"", "# half written", agentWithSkills + "    sytsem: three\n", strings.Replace(agentWithSkills, "deny: [secret]", "allow: [gone]", 1)} {
		edit(broken)
		assert.Regexp(t, "(?s)two.*later", system(), "the last good versions stay")
	}
	assert.Regexp(t, `(?s)SKILL.md.*keel.yaml:8: .*sytsem.*no skill \\"gone`, logged.String())

	r.writeSkill("gone", "", "here after all")
	assert.Nil(t, r.ask("default", `{"text":"hi","skill":"gone"}`).Error)
	assert.NotNil(t, r.ask("default", `{"text":"hi","skill":"s"}`).Error, "the edit that named it now holds")

	edit(agentWithSkills)
	require.NoError(t, h.Skills().Add(skills.Skill{ID: "go", Description: "From Go.", Body: "in code"}))
	assert.Nil(t, r.ask("default", `{"text":"hi","skill":"go"}`).Error)
	require.NoError(t, h.Skills().Remove("go"))
	assert.NotNil(t, r.ask("default", `{"text":"hi","skill":"go"}`).Error)
}

func TestABadSkillIsLeftOutUnlessAnAgentNamesIt(t *testing.T) {
	r := newRig(t, echo)
	r.write("skills/broken/SKILL.md", "no front matter")
	r.writeSkill("a", "id: twin", "x")
	r.writeSkill("b", "id: twin", "x")
	r.writeSkill("fine", "", "x")
	for id, want := range map[string]string{"broken": "broken/SKILL.md", "twin": "b/SKILL.md", "fin": `did you mean "fine"`} {
		_, err := host.Start(r.ctx, r.options(strings.Replace(agentWithSkills, "deny: [secret]", "allow: ["+id+"]", 1), host.Options{}))
		assert.ErrorContains(t, err, "keel.yaml:7: agents.default.permissions.skills")
		assert.ErrorContains(t, err, want)
	}
	r.start(1, agentWithSkills)
	assert.True(t, slices.Equal([]string{"fine"}, keeltest.All[events.SkillIndexed](r.run(keel.Prompt{Text: "hi"}))[0].Available))
}
