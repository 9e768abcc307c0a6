package events_test

import (
	"encoding/json"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// A prompt that is accepted means the same when a client sends it on, and can be stored in run.started.
func FuzzPrompt(f *testing.F) {
	f.Add([]byte("plain text"))
	f.Add([]byte("\xff\xfeh\x00i\x00"))
	f.Add([]byte(`{"order": 1}`))
	f.Add([]byte(`{"text":"hi","id":7,"session":"a.b","model":"m","tools":["a*"],"skills":[],"skill":"s","sections":{"a":null,"b":"c"}}`))
	f.Add([]byte(`{"text":"","attachments":[{"name":"a","data":"aGk="}],"state":{"a":[1e400]},"output_schema":{"type":"object"}}`))
	f.Add([]byte(`{"specversion":"1.0","id":"1","source":"/s","type":"t","triggerdepth":2,"traceparent":"x","data":{"text":"hi"}}`))
	f.Add([]byte(`{"specversion":"0.3","id":"1","source":"/s","type":"t","datacontenttype":"text/plain","data_base64":"aGk="}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		p, err := events.ParsePrompt(body)
		if err != nil {
			return
		}
		require.True(t, utf8.ValidString(p.Text) && len(p.Text) <= events.MaxPromptText)
		p.Trigger = nil // It travels in a header.

		sent, err := json.Marshal(p)
		require.NoError(t, err)
		again, err := events.ParsePrompt(sent)
		require.NoError(t, err)
		resent, err := json.Marshal(again)
		require.NoError(t, err)
		require.Equal(t, text.CanonicalJSON(sent), text.CanonicalJSON(resent))

		stored, err := events.Event{
			Ref: events.RefOf("a", "s", "1"), Sequence: events.Sequence{Number: 1}, Time: time.Unix(1, 0),
			Data: events.RunStarted{Input: p.Text, PromptOptions: p.PromptOptions},
		}.MarshalJSON()
		require.NoError(t, err)
		var read events.Event
		require.NoError(t, read.UnmarshalJSON(stored))
		require.Equal(t, p.Text, read.Data.(events.RunStarted).Input)
	})
}

// An event that can be read can be written again, and then means the same.
func FuzzEvent(f *testing.F) {
	f.Add([]byte(`{"type":"llm.chunk","time":"2026-01-02T03:04:05.6Z","session":"Zo\u00eb","sequence":"00000002.000001","step":1,"data":{"text":"a"}}`))
	f.Add([]byte(`{"type":"moon.rose","sequence":"1","dataref":"a/b","triggerdepth":2,"data":[1e400]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		var read, again events.Event
		if read.UnmarshalJSON(body) != nil {
			return
		}
		written, err := read.MarshalJSON()
		require.NoError(t, err)
		require.True(t, json.Valid(written), "%s", written)
		if year := read.Time.UTC().Year(); year < 0 || year > 9999 {
			return // RFC 3339 has no way to write it.
		}
		require.NoError(t, again.UnmarshalJSON(written))
		require.True(t, again.Time.Equal(read.Time))
		require.IsType(t, read.Data, again.Data)
	})
}
