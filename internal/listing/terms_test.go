package listing

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

func summaryOf(log ...events.Data) *Summary {
	record := func(i int) bus.Record {
		return bus.Record{Seq: uint64(i + 1), Event: events.Event{Sequence: events.Sequence{Number: i + 1}, Time: time.Now(), Data: log[i]}}
	}
	s := Started(record(0), true)
	for i := 1; i < len(log); i++ {
		s.Apply(record(i))
	}
	return s
}

func TestSearchInAnyScript(t *testing.T) {
	for said, searches := range map[string]struct{ finds, misses []string }{
		"Refund order #1042, please.": {[]string{"refund", "REFUND 1042", "1042 order", `"order"`, "(refund)*"}, []string{"fund", "refund 1043", "refund OR pay", "104", "*", " "}},
		"a NOT b":                     {[]string{"a", "not", "A NOT B"}, []string{"a AND b"}},
		"我想申请退款订单号是A17":               {[]string{"退款", "款", "申请退款", "a17", "是A17", "订单 退款"}, []string{"退订", "款退", "货"}},
		"東京タワーへ行きたいです":                {[]string{"東京", "タワー", "ﾀﾜｰ", "行きたい", "京"}, []string{"京都", "ダワー"}},
		"ฉันต้องการคืนเงินค่าสินค้า": {[]string{"คืนเงิน", "สินค้า", "ต้องการ"}, []string{"คืนสินค้า", "คินเงิน"}},
		"서울에서 환불을 요청":                {[]string{"환불", "서울"}, []string{"환율"}},
		"Crème brûlée, Straße, Łódź": {[]string{"creme", "BRULEE", "cre\u0300me", "STRASSE", "lodz"}, []string{"crime"}},
		"ПРИВЕТ ΟΔΌΣ İstanbul":       {[]string{"привет", "οδος", "istanbul", "ISTANBUL"}, []string{"при"}},
		"مَرْحَبًا שָׁלוֹם नमस्ते":   {[]string{"مرحبا", "שלום", "नमस्ते"}, []string{"नमसत"}},
		"ＡＢＣ１２３ ﬁle ok👍":             {[]string{"abc123", "file", "👍", "ok"}, []string{"👎"}},
		strings.Repeat("x", 500):     {[]string{strings.Repeat("x", 200)}, []string{"xx"}},
	} {
		s := summaryOf(events.RunStarted{Input: said})
		for _, search := range searches.finds {
			assert.True(t, Filter{Search: search}.matcher()(s), "%q in %q", search, said)
		}
		for _, search := range searches.misses {
			assert.False(t, Filter{Search: search}.matcher()(s), "%q in %q", search, said)
		}
	}
}

func TestASearchFindsOnlyWhatTheRunsUserMaySee(t *testing.T) {
	bound := json.RawMessage(`{"customer":"secret"}`)
	s := summaryOf(
		events.RunStarted{Input: "asked", PromptOptions: events.PromptOptions{State: bound, Sections: map[string]*string{"s": new("secret")}}},
		events.SkillLoaded{ID: "orders", Text: "secret"},
		events.LLMResponse{Text: "thinking", Reasoning: "secret", ToolCalls: []events.ToolCall{
			events.NewToolCall("c", "send_mail", `{"to":["\u4e2d\u6587", 42], "body":"one\ntwo"}`),
		}},
		events.ApprovalRequested{CallID: "c", Arguments: bound},
		events.ToolCall{CallID: "c", Arguments: bound},
		events.ToolResult{CallID: "c", Output: "secret", State: bound},
		events.RunEnded{Output: "answered", Result: []byte(`{"k":"result"}`), Error: &events.Error{Source: "provider", Message: "overloaded"}},
	)
	assert.True(t, Filter{Search: "asked thinking send_mail to 中文 42 two answered result overloaded"}.matcher()(s))
	assert.True(t, Filter{Search: "asked", SkipErrors: true}.matcher()(s))
	for _, f := range []Filter{{Search: "secret"}, {Search: "overloaded", SkipErrors: true}, {Search: errorMark + "overloaded", SkipErrors: true}, {Search: facet(facetSkill, "orders")}} {
		assert.False(t, f.matcher()(s), f.Search)
	}
}

func TestADateAsUntilIncludesItsDay(t *testing.T) {
	until, err := ParseUntil("2026-12-25")
	require.NoError(t, err)
	assert.Equal(t, "2026-12-25 23:59:59", until.Format(time.DateTime))
}
