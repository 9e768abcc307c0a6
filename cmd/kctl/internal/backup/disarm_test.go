package backup

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestARestoreClaimsTheCallsThatNoLongerWait(t *testing.T) {
	ctx := keeltest.Context(t)
	b, _ := onNewServer(t)
	require.NoError(t, b.Store.Provision(ctx, 1))
	asked, corrected := json.RawMessage(`{"amount":90}`), json.RawMessage(`{"amount":40}`)
	call := events.ToolCall{CallID: "c", Name: "pay", Arguments: asked}
	start := events.ToolStart{CallID: "c", Name: "pay"}
	question := events.AnswerRequested{CallID: "c", Name: "pay", Kind: events.KindQuestion, Resume: "state"}
	for name, c := range map[string]struct {
		log []events.Data
		// claimedWith is nil if the call goes on waiting.
		claimedWith json.RawMessage
	}{
		"a job":                {log: []events.Data{call, start, events.AnswerRequested{CallID: "c", Name: "pay", Kind: events.KindJob}}},
		"a question":           {log: []events.Data{call, start, question}},
		"an answered question": {[]events.Data{call, start, question, events.AnswerGiven{CallID: "c", Output: "yes"}}, asked},
		"a correction": {[]events.Data{
			events.ApprovalRequested{CallID: "c", Name: "pay", Arguments: asked},
			events.ApprovalResolved{CallID: "c", Approved: true, Correction: &events.Correction{Arguments: corrected, Final: corrected}},
		}, corrected},
	} {
		ref := events.Owner{}.RefOf("default", "s", name)
		var last bus.Record
		for i, data := range append([]events.Data{events.RunStarted{}}, c.log...) {
			var err error
			last, err = b.Runs.Append(ctx, events.Event{Ref: ref, Sequence: events.Sequence{Number: i + 1}, Time: time.Now(), Data: data}, last.Seq)
			require.NoError(t, err, name)
		}
		claimed, err := claimCallsOf(ctx, b, ref.Run)
		require.NoError(t, err, name)
		require.Equal(t, c.claimedWith != nil, claimed, name)
		var added keeltest.Log
		for rec, err := range b.Runs.Log(ctx, ref.Run, last) {
			require.NoError(t, err, name)
			added = append(added, rec.Event)
		}
		if claimed {
			require.Equal(t, []string{"tool.call", "tool.start"}, added.Types(), name)
			assert.JSONEq(t, string(c.claimedWith), string(keeltest.All[events.ToolCall](added)[0].Arguments), name)
		}
	}
}
