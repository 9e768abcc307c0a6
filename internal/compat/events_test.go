package compat

import (
	"encoding/json"
	"fmt"
	"go/constant"
	"go/types"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func samples() []events.Data {
	var (
		at        = time.Date(2026, 12, 25, 9, 0, 0, 0, time.UTC)
		arguments = json.RawMessage(`{"amount":80}`)
		claim     = events.Claim{Delivery: 1, Holder: "h1"}
		usage     = events.Usage{Input: 120, Output: 30, Cached: 100, CacheWrite: 10, Dollars: 0.25}
		failure   = &events.Failure{Model: "main/m", Message: "overloaded", Fault: "unavailable", RetryAfter: time.Second, Request: "q1", RetryAt: at}
		plan      = []events.PlanItem{{Text: "Refund it", Status: "pending"}}
		files     = []events.Attachment{{Name: "note.txt", MediaType: "text/plain", Data: []byte("paid")}}
		call      = events.ToolCall{CallID: "c1", Name: "refund", Arguments: arguments}
	)
	return []events.Data{
		events.RunStarted{
			Input: "Refund Zoë's order.", PromptID: "p1", Model: "main/m", PromptSeq: 7, PromptTime: at, Turns: 2, After: "t2",
			PromptOptions: events.PromptOptions{
				Tools: []string{"refund"}, Skills: []string{}, Attachments: files, State: json.RawMessage(`{"customer":"c_1"}`),
				Sections: map[string]*string{"tone": new("Be brief."), "old": nil},
				Trigger:  &events.Cause{EventID: "e1", Subject: "shop.failed", Reply: "shop.triaged", Depth: 1},
			},
			Origin: &events.Origin{Kind: events.OriginFork, Run: "r_9", Step: 2},
			Parent: &events.Parent{CallID: "c0", Root: "r_0", Depth: 1, Budget: events.Budget{Tokens: 1000, Dollars: 2, Time: time.Hour}},
		},
		events.RunResumed{Ticket: 3},
		events.RunSteered{Run: "r_2", Input: "Make it 40.", Attachments: files, PromptID: "p2", PromptSeq: 8, PromptTime: at, Reply: "_INBOX.2"},
		events.SkillIndexed{Available: []string{"refunds", "tone"}, Enabled: []string{"refunds"}, Summary: "refunds: Decides on refunds."},
		events.SkillMatched{ID: "refunds", By: "intent", Tools: []string{"refund"}, OutputSchema: json.RawMessage(`{"type":"object"}`)},
		events.SkillLoaded{ID: "refunds", Bytes: 10, Text: "Ask first."},
		events.StepStart{Spec: "s1", Model: "main/m", Repair: "It is not JSON.", Instructions: "Be kind.", Claim: claim},
		events.LLMChunk{Attempt: 1, Text: "Refunding"},
		events.LLMRetry{Attempt: 2, Error: "overloaded", Model: "main/m", Failure: failure, Claim: claim},
		events.LLMResponse{
			Text: "Refunding.", Reasoning: "It was paid twice.", Finish: events.FinishToolCalls, Usage: usage, Request: "q1",
			ToolCalls: []events.ToolCall{call, events.NewToolCall("c2", "refund", `{"amount":`)},
			Opaque:    &events.Opaque{Origin: "o1", Data: json.RawMessage(`["signed"]`)},
		},
		events.HookResult{Verdict: events.HookAnswered, Text: "We open at nine.", Spec: "s1"},
		events.ApprovalRequested{CallID: "c1", Name: "refund", Arguments: arguments, Reason: "args.amount > 50", Expires: at},
		events.ApprovalResolved{CallID: "c1", Approved: true, By: "ops", Reason: "checked", Request: "a1"},
		events.AnswerRequested{
			CallID: "c1", Name: "ask_user", Kind: events.KindQuestion, Expires: at, Resume: "r1",
			Question: events.Question{Text: "Which order?", Options: []string{"7", "8"}, Schema: json.RawMessage(`{"type":"object"}`)},
		},
		events.AnswerGiven{CallID: "c1", Kind: events.KindQuestion, Output: "7", By: "ops", Request: "a2"},
		call,
		events.ToolRewritten{CallID: "c1", Name: "refund", Arguments: arguments},
		events.ToolStart{CallID: "c1", Name: "refund", Claim: claim},
		events.ToolResult{
			CallID: "c1", Name: "refund", Status: events.ToolOK, Output: "refunded", Attachments: files,
			State: json.RawMessage(`{"refunded":true}`), Plan: plan, EventTime: at, Usage: usage, Took: time.Second,
		},
		events.ContextCompacted{
			Strategy: events.Summarize, Kept: 5, Usage: usage, Request: "q2",
			Recap: events.Recap{Summary: "An order was paid twice.", Files: []string{"note.txt"}, Plan: plan, Skills: []string{"refunds"}},
		},
		events.TimerSet{Until: at, Reason: "retry", Failure: failure},
		events.TimerFired{},
		events.CancelRequested{By: "ops", Reason: "wrong order"},
		events.StepEnd{Usage: usage, Error: &events.Error{Source: events.SourceProvider, Message: "overloaded"}, Failure: failure},
		events.RunEnded{Status: events.StatusCompleted, Output: `{"ok":true}`, Result: json.RawMessage(`{"ok":true}`), Usage: usage, UnknownCalls: 1},
		events.LogDamaged{Reason: "event 4 is missing"},
	}
}

func eventWith(data events.Data) events.Event {
	e := events.Event{
		Ref: events.Ref{Agent: "support", Session: "order 7", Run: "r_1"}, Sequence: events.Sequence{Number: 4}, Step: 1,
		Time: time.Date(2026, 12, 25, 9, 0, 1, 500, time.UTC), ParentRun: "r_0", TriggerDepth: 1, CausationID: "e1",
		TraceParent: "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", Data: data,
	}
	if data.Type() == events.TypeLLMChunk {
		e.Sequence.Chunk = 2
	}
	return e
}

func TestEveryTypeOfEventHasASample(t *testing.T) {
	var declared, sampled []string
	scope := publicPackages(t, "./events")[0].Scope()
	for _, name := range scope.Names() {
		if c, ok := scope.Lookup(name).(*types.Const); ok && c.Type() == scope.Lookup("Type").Type() {
			declared = append(declared, constant.StringVal(c.Val()))
		}
	}
	for _, data := range samples() {
		sampled = append(sampled, string(data.Type()))
	}
	assert.ElementsMatch(t, declared, sampled, "add one to samples, and run go test ./internal/compat -update")
}

func TestEventsKeepTheirJSON(t *testing.T) {
	for _, data := range samples() {
		t.Run(string(data.Type()), func(t *testing.T) {
			e := eventWith(data)
			written, err := e.MarshalJSON()
			require.NoError(t, err)
			path := filepath.Join("testdata", "events", string(data.Type())+".json")
			if _, err := os.Stat(path); err != nil && *update {
				require.NoError(t, os.WriteFile(path, append(written, '\n'), 0o600))
			}
			golden, err := os.ReadFile(path)
			require.NoError(t, err, "go test ./internal/compat -update writes it")
			assert.JSONEq(t, string(golden), string(written), "subscribers depend on what is written")

			var read events.Event
			require.NoError(t, json.Unmarshal(golden, &read))
			assert.Equal(t, e, read, "stores hold what was written")

			var ce event.Event
			require.NoError(t, json.Unmarshal(golden, &ce))
			require.NoError(t, ce.Validate())
			assert.EqualValues(t, data.Type(), ce.Type())
		})
	}
}

func TestEveryTypeOfEventSurvivesTheSDK(t *testing.T) {
	for _, data := range samples() {
		t.Run(string(data.Type()), func(t *testing.T) {
			e := eventWith(data)
			ce, err := e.CloudEvent()
			require.NoError(t, err)
			own, err := e.MarshalJSON()
			require.NoError(t, err)
			sdks, err := ce.MarshalJSON()
			require.NoError(t, err)
			assert.JSONEq(t, string(own), string(sdks))

			back, err := events.FromCloudEvent(ce)
			require.NoError(t, err)
			assert.Equal(t, e, back)

			for name, value := range ce.Extensions() { // As a transport's binary mode delivers them.
				ce.SetExtension(name, fmt.Sprint(value))
			}
			back, err = events.FromCloudEvent(ce)
			require.NoError(t, err)
			assert.Equal(t, e, back)
		})
	}
}
