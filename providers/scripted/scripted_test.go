package scripted_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
)

func TestTheOfflineModelMakesACallThatIsSpelledOut(t *testing.T) {
	for prompt, want := range map[string]string{
		`lookup {"id": "7"}`:             `lookup{"id":"7"}`,
		" lookup{\"in\": \"a.txt\"}\r\n": `lookup{"in":"a.txt"}`,
		`refund {"id": "7"}`:             `ls{"path":"."}`,
		`The event: lookup {"id": "7"}`:  `ls{"path":"."}`,
	} {
		response, err := scripted.Offline().Generate(t.Context(), providers.Request{
			Messages: []events.Message{{Role: events.RoleUser, Text: prompt}},
			Tools:    []events.ToolSpec{{Name: "ls"}, {Name: "lookup"}},
		})
		require.NoError(t, err)
		require.Len(t, response.ToolCalls, 1, prompt)
		assert.Equal(t, want, response.ToolCalls[0].Name+string(response.ToolCalls[0].Arguments), prompt)
	}
}

func TestReactSeesOnlyTheLatestTurn(t *testing.T) {
	model := scripted.React(func(turn scripted.Turn) scripted.Step {
		return scripted.CallWith("saw", []string{turn.Prompt, turn.Result("old").Text, turn.Result("a").Text, turn.Last().Text})
	})
	response, err := model.Generate(t.Context(), providers.Request{Messages: []events.Message{
		{Role: events.RoleUser, Text: "before"},
		{Role: events.RoleTool, Name: "old", Text: "0"},
		{Role: events.RoleUser, Text: "now"},
		{Role: events.RoleTool, Name: "a", Text: "1"},
		{Role: events.RoleTool, Name: "a", Text: "2"},
		{Role: events.RoleTool, Name: "b", Text: "3"},
		{Role: events.RoleUser, Text: "a repair", Internal: true},
	}})
	require.NoError(t, err)
	assert.JSONEq(t, `["now", "", "2", "3"]`, response.ToolCalls[0].RawArguments)
}
