package skills_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

func TestMatch(t *testing.T) {
	ix := indexOf(t,
		intent("short", "refund"), intent("long", "refund my order"), intent("tie-b", "alpha"), intent("tie-a", "omega"),
		intent("german", "straße"), intent("greek", "επιστροφής"), intent("turkish", "iade ışık"), intent("russian", "возврат"),
		intent("french", "café", "l'été"), intent("japanese", "返金", "キャンセル"), intent("korean", "화"),
	)
	for prompt, want := range map[string]string{
		"A REFUND, please":         "short",
		"refund\u00A0my\n  ORDER":  "long",
		"alpha omega":              "tie-a",
		"HAUPTSTRASSE":             "german",
		"ΕΠΙΣΤΡΟΦΗΣ":               "greek",
		"İADE IŞIK":                "turkish",
		"ВОЗВРАТ":                  "russian",
		"CAFE\u0301":               "french",
		"L’ÉTÉ":                    "french",
		"注文をｷｬﾝｾﾙしたい":              "japanese",
		"ＲＥＦＵＮＤ":                   "short",
		"キャンセル refund":             "short", // Length is in characters, not bytes.
		"cafe, 환불, \xff and refun": "",
	} {
		s, ok := ix.Match(prompt)
		assert.Equal(t, want, s.ID, prompt)
		assert.Equal(t, want != "", ok, prompt)
	}
	s, _ := ix.Filter(except("long")).Match("refund my order")
	assert.Equal(t, "short", s.ID)
}

func TestFind(t *testing.T) {
	ix := indexOf(t,
		skills.Skill{ID: "audit", Description: "Checks the books for a refund.", Tags: []string{"Finance"}},
		skills.Skill{ID: "menu", Description: "今週のメニューを作成します。", Category: "Café"},
		skills.Skill{ID: "refund-triage", Description: "Sorts the failed payments.", Tags: []string{"finance"}},
		intent("track", "where is my parcel"),
	)
	for query, want := range map[skills.Query][]string{
		{}:                               {"audit", "menu", "refund-triage", "track"},
		{Tag: "FINANCE"}:                 {"audit", "refund-triage"},
		{Category: "CAFÉ"}:               {"menu"},
		{Trigger: skills.TriggerIntent}:  {"track"},
		{Intent: "Where is my parcel?"}:  {"track"},
		{Intent: "parcel"}:               {"track"},
		{Text: "refunds"}:                {"refund-triage", "audit"},
		{Text: "the parcel"}:             {"track", "audit", "refund-triage"},
		{Text: "メニューが欲しい"}:               {"menu"},
		{Text: "parcel", Tag: "finance"}: nil,
	} {
		assert.Equal(t, want, idsOf(ix.Find(query)), "%+v", query)
	}
}

func TestSummaryIsBounded(t *testing.T) {
	assert.Empty(t, indexOf(t).Summary())
	for n, last := range map[int]string{3: "word end\n- s002", 40: "- s039: word", 400: "of 400 skills"} {
		var all []skills.Skill
		for i := range n {
			all = append(all, skills.Skill{ID: fmt.Sprintf("s%03d", i), Description: strings.Repeat("word\n", 150) + "end"})
		}
		ix := indexOf(t, all...)
		assert.Contains(t, ix.Summary(), last)
		assert.LessOrEqual(t, len(ix.Summary()), 8000)
		assert.NotContains(t, ix.Filter(except("s001")).Summary(), "s001")
	}
}

func TestInstructions(t *testing.T) {
	ix := indexOf(t,
		skills.Skill{ID: "top", Body: "Lead.", Dependencies: []string{"left", "right"}, Examples: []skills.Example{{Input: "Hi", Output: "Hello"}}},
		skills.Skill{ID: "left", Dependencies: []string{"base"}},
		skills.Skill{ID: "right", Dependencies: []string{"base"}},
		skills.Skill{ID: "base", Body: strings.Repeat("Long. ", 1000)},
		skills.Skill{ID: "hen", Dependencies: []string{"egg"}},
		skills.Skill{ID: "egg", Dependencies: []string{"hen"}},
	)
	loaded, err := ix.Instructions("top", 1000)
	require.NoError(t, err)
	var order []string
	for _, l := range loaded {
		order = append(order, l.ID)
		assert.Len(t, l.Text, l.Bytes)
		assert.LessOrEqual(t, l.Bytes, 1000)
	}
	require.Equal(t, []string{"base", "left", "right", "top"}, order)
	assert.Contains(t, loaded[0].Text, `call load_skill with {"id":"base","path":"SKILL.md","offset":`)
	assert.Equal(t, "# Skill: top\n\nLead.\n\n## Examples\n\nInput: Hi\nOutput: Hello", loaded[3].Text)

	_, err = ix.Instructions("hen", 1000)
	assert.ErrorContains(t, err, "cycle: hen -> egg -> hen")
	_, err = ix.Filter(except("base")).Instructions("top", 1000)
	assert.ErrorContains(t, err, `"left" depends on "base"`)
	_, err = ix.Instructions("topp", 1000)
	assert.ErrorContains(t, err, `did you mean "top"`)
}
