package conformance_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

func TestEmptyAnswerIsRetriedAFewTimes(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		for _, empty := range []turn{{}, {text: "\n\n"}, {reasoning: "Hm."}} {
			failure := s.failure(s.says(empty))
			assert.Equal(t, providers.Incomplete, failure.Fault)
			_, again := providers.Backoff(failure, 3, time.Hour, 0)
			assert.True(t, again)
			_, again = providers.Backoff(failure, 4, time.Hour, 0)
			assert.False(t, again)
		}
	})
}

func TestEmptyTurnAfterAToolIsAskedForItsAnswer(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		req := providers.Request{Messages: answered(s.answer(s.says(busyTurn)))}
		s.reply(s.says(turn{}), s.says(turn{text: "Done."}))
		res, err := s.generate(req)
		require.NoError(t, err)
		assert.Equal(t, "Done.", res.Text)
		assert.Equal(t, 200, res.Usage.Input)
		assertValid(t, s, s.last().body)
		assert.Contains(t, s.last().body.Raw, "Your last turn was empty")

		s.reply(s.says(turn{}))
		_, err = s.generate(req)
		require.ErrorContains(t, err, "without an answer")
		assert.Len(t, s.requests(), 2)
	})
}

func TestOnlyAKnownReasonEndsAnAnswer(t *testing.T) {
	for _, c := range []struct {
		vendor
		usual, reason string
		fault         providers.Fault
	}{
		{deepSeek, `"stop"`, `"aborted"`, providers.Incomplete},
		{deepSeek, `"stop"`, `"insufficient_system_resource"`, providers.Unavailable},
		{chat, `"stop"`, `"something_new"`, providers.Incomplete},
		{chat, `"stop"`, `"tool_calls"`, providers.Incomplete},
		{claude, `"end_turn"`, `"compaction"`, providers.Incomplete},
		{claude, `"end_turn"`, `"tool_use"`, providers.Incomplete},
		{google, `"STOP"`, `"SOMETHING_NEW"`, providers.Incomplete},
		{responses, `"status":"completed","error":null,"incomplete_details":{"reason":""}`, `"status":"incomplete","incomplete_details":{"reason":"new"}`, providers.Incomplete},
	} {
		s := serve(t, c.vendor, true)
		half := turn{text: "Half of"}
		for _, body := range []string{sse(s.events(half)...), s.whole(half)} {
			assert.Equal(t, c.fault, s.failure(sends(http.StatusOK, strings.ReplaceAll(body, c.usual, c.reason))).Fault, "%s %s", c.name, c.reason)
		}
	}
	s := serve(t, chat, true)
	for reason, finish := range map[string]events.Finish{"eos": events.FinishStop, "MAX_TOKENS": events.FinishLength, "sensitive": events.FinishFiltered} {
		assert.Equal(t, finish, s.answer(streams(chatDelta(`{"content":"Hi"}`), chatFinish(reason), chatFinish("stop"))).Finish)
	}
}

func TestRefusalKeepsItsDetails(t *testing.T) {
	s := serve(t, claude, true)
	refused := turn{finish: events.FinishFiltered}
	for _, body := range []string{sse(s.events(refused)...), s.whole(refused)} {
		body = strings.Replace(body, `"refusal"`, `"refusal","stop_details":{"type":"refusal","category":"cyber","explanation":"No."}`, 1)
		assert.Equal(t, &events.StopDetails{Category: "cyber", Explanation: "No."}, stored(t, s.answer(sends(http.StatusOK, body))).StopDetails)
	}
	res := serve(t, google, true).answer(streams(`{"candidates":[{"finishReason":"RECITATION","finishMessage":"A quote."}]}`))
	assert.Equal(t, &events.StopDetails{Category: "RECITATION", Explanation: "A quote."}, res.StopDetails)
}

func TestClaudesNotesBetweenCalls(t *testing.T) {
	const answer = `{"type":"message","stop_reason":"tool_use","content":[
		{"type":"thinking","thinking":"Hm.","signature":"a"},{"type":"thinking","thinking":"Next I read the log.","signature":"b"},
		{"type":"tool_use","id":"a","name":"f","input":{}}]}`
	res := stored(t, serve(t, claude, true).answer(sends(http.StatusOK, answer)))
	assert.Equal(t, "Next I read the log.", res.Notes)
	assert.Equal(t, "Hm.\n\nNext I read the log.", res.Reasoning)
	assert.Empty(t, serve(t, claude.with("claude-opus-4-8"), true).answer(sends(http.StatusOK, answer)).Notes)
}

func TestClaudesNotesComeWithoutItsReasoningUnlessThatIsAskedFor(t *testing.T) {
	s := serve(t, claude, true)
	s.provider = s.new(providers.Endpoint{HTTPClient: offline(s)})
	assertFields(t, fields{"thinking.display": `"updates"`}, s.sent(providers.Request{}))
	assert.Equal(t, "thinking-display-updates-2026-08-18", s.last().Header.Get("Anthropic-Beta"))
	assertFields(t, fields{"thinking.display": `"summarized"`}, s.sent(providers.Request{Options: json.RawMessage(`{"thinking":true}`)}))
	assert.Empty(t, s.last().Header.Get("Anthropic-Beta"))
}
