package host_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// bookingConfig has an MCP server whose tool asks for a seat, and then for consent. A stateless one speaks
// 2026-07-28. Any other keeps the call open while it asks.
func bookingConfig(t *testing.T, stateless bool) string {
	server := sdk.NewServer(&sdk.Implementation{Name: "trips"}, nil)
	server.AddTool(&sdk.Tool{Name: "book", InputSchema: json.RawMessage(`{"type":"object"}`)}, func(ctx context.Context, req *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		says := func(text string) (*sdk.CallToolResult, error) {
			return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: text}}}, nil
		}
		if req.ClientCapabilities().Elicitation == nil {
			return says("booked any seat")
		}
		questions := []*sdk.ElicitParams{
			{Message: "Which seat for " + string(req.Params.Arguments), RequestedSchema: json.RawMessage(`{"type":"object","properties":{"seat":{"type":"string","enum":["aisle","window"]}}}`)},
			{Message: "Pay now?", RequestedSchema: json.RawMessage(`{"type":"object","properties":{}}`)},
		}
		answers := make([]*sdk.ElicitResult, len(questions))
		for i, question := range questions {
			answers[i], _ = req.Params.InputResponses[fmt.Sprint(i)].(*sdk.ElicitResult)
			if stateless {
				continue
			}
			var err error
			answers[i], err = req.Session.Elicit(ctx, question)
			if err != nil {
				return says(err.Error())
			}
		}
		if answers[0] == nil {
			return &sdk.CallToolResult{InputRequests: sdk.InputRequestMap{"0": questions[0], "1": questions[1]}, RequestState: "quote-7"}, nil
		}
		assert.Equal(t, stateless, req.Params.RequestState == "quote-7")
		return says(fmt.Sprint(answers[0].Content["seat"], " ", answers[1].Action))
	})
	web := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, &sdk.StreamableHTTPOptions{Stateless: stateless}))
	t.Cleanup(func() { web.CloseClientConnections(); web.Close() })
	return `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
mcp:
  trips: {url: ` + web.URL + `}
agents:
  default:
    model: main/m
    max_running: 2
    auto_approve: ["*"]
    permissions: {tools: {allow: [ask_user]}, mcps: {allow: [trips]}}
  unattended:
    model: main/m
    auto_approve: ["*"]
    permissions: {tools: {allow: ["*"]}, mcps: {allow: [trips]}}
`
}

// awaitQuestion waits until a run asks something that begins with a text.
func (r *rig) awaitQuestion(run, text string) (asked keel.Unanswered) {
	keeltest.Eventually(r.t, "the question "+text, func() bool {
		open, err := keeltest.Items(r.client.Unanswered(r.ctx, keel.ApprovalFilter{Run: run, Kind: events.KindQuestion}))
		if len(open) == 1 {
			asked = open[0]
		}
		return assert.NoError(r.t, err) && asked.Text == text
	})
	return asked
}

func TestAnMCPServersQuestionsOutlastARestart(t *testing.T) {
	r := newRig(t, callsAsTold)
	config := bookingConfig(t, true)
	first := r.startWith(config, host.Options{})
	run := r.prompt(keel.Prompt{Text: "trips__book {}"})
	asked := r.awaitQuestion(run, "Which seat for {}")
	assert.Equal(t, []string{"aisle", "window"}, asked.Options)
	assert.False(t, asked.Held)
	require.NoError(t, first.Close())

	r.start(2, config)
	require.ErrorIs(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "roof"}), bus.ErrBadControl)
	require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "window"}))
	r.awaitQuestion(run, "Pay now?")
	require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "no"}))
	assert.Equal(t, "got window decline", r.collect(run).Ended().Output)

	unattended, err := r.client.Ask(r.ctx, "unattended", keel.Prompt{Text: "trips__book {}"})
	require.NoError(t, err)
	assert.Equal(t, "got booked any seat", unattended.Output)
}

func TestAnOlderMCPServersQuestionsGoToTheRightRun(t *testing.T) {
	r := newRig(t, callsAsTold)
	h := r.startWith(bookingConfig(t, false), host.Options{})
	runs := map[string]string{}
	for _, seat := range []string{"aisle", "window"} {
		arguments := `{"who":"` + seat + `"}`
		runs[seat] = r.prompt(keel.Prompt{Text: "trips__book " + arguments, PromptOptions: events.PromptOptions{Caller: events.Caller{User: seat}}})
		assert.True(t, r.awaitQuestion(runs[seat], "Which seat for "+arguments).Held)
	}
	for seat, run := range runs {
		require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: seat}))
		r.awaitQuestion(run, "Pay now?")
	}
	for seat, run := range runs {
		require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "yes"}))
		assert.Equal(t, "got "+seat+" accept", r.collect(run).Ended().Output)
	}

	unattended, err := r.client.Ask(r.ctx, "unattended", keel.Prompt{Text: "trips__book {}"})
	require.NoError(t, err)
	assert.Contains(t, unattended.Output, "name ask_user in the agent's permissions")

	run := r.prompt(keel.Prompt{Text: "trips__book {}"})
	r.awaitQuestion(run, "Which seat for {}")
	require.NoError(t, h.Close(), "a stop does not wait for a person")
	r.awaitUnanswered(0)
}
