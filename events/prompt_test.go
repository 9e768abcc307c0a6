package events_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

// inEachForm returns a body as it is, and as the data of a CloudEvent.
func inEachForm(body string) []string {
	return []string{body, `{"specversion":"1.0","id":"e1","source":"/shop","type":"t","data":` + body + `}`}
}

func TestAnAttachmentNeedsNoCaption(t *testing.T) {
	for _, body := range inEachForm(`{"state": {"token": "secret"}, "attachments": [{"data": "R0lGODlh"}]}`) {
		p, err := events.ParsePrompt([]byte(body))
		require.NoError(t, err)
		assert.Empty(t, p.Text)
		assert.Len(t, p.Attachments, 1)
		assert.JSONEq(t, `{"token": "secret"}`, string(p.State))
	}
}

func TestAJSONPromptIsRefusedWithTheFix(t *testing.T) {
	for prompt, want := range map[string]string{
		`{"state": {"token": "secret"}}`:                     `"text" is missing`,
		`{"sections": {"tone": "dry"}, "session": "s"}`:      `"text" is missing`,
		`{"Text": "hi", "State": {"token": "secret"}}`:       `did you mean "state"?`,
		`{"attachments": []}`:                                `"text" is missing`,
		`{"text": null, "state": {}}`:                        `"text" is missing`,
		`{"txt": "hi", "state": {"token": "secret"}}`:        `no field "txt"; did you mean "text"?`,
		`{"text": "hi", "sesion": "s"}`:                      `no field "sesion"; did you mean "session"?`,
		`{"text": "hi", "Session": "s"}`:                     `did you mean "session"?`,
		`{"text": "hi", "temperature": 0}`:                   `choose from text, id, session`,
		`{"attachments": [{"data": "aGk=", "mime": "a/b"}]}`: `"media_type", "data"} with no other keys`,
	} {
		for _, body := range inEachForm(prompt) {
			p, err := events.ParsePrompt([]byte(body))
			assert.ErrorContains(t, err, want, body)
			assert.NotContains(t, p.Text, "secret")
		}
	}
}

func TestABrokenPromptDoesNotShowItsState(t *testing.T) {
	for _, body := range []string{
		`{"text": "hi", "state": {"token": "secret"},}`,
		`{"text": "hi", "state": {"token": "secret`,
		`{"text": "say "hi"", "state": {"token": "secret"}}`,
		"{\"text\": \"two\nlines\", \"state\": {\"token\": \"secret\"}}",
		`{"text": "a", "state": {"token": "secret"}} {"text": "b"}`,
		`{'text': 'hi', 'state': {'token': 'secret'}}`,
		`{text:hi,state:{token:secret}}`,
		`'{"state": {"token": "secret"}}'`,
		`{“text”: “hi”, “state”: {“token”: “secret”}}`,
		`"{\"text\": \"hi\", \"state\": {\"token\": \"secret\"}}"`,
		"\uFEFF\n {\"state\" {\"token\": \"secret\"}}",
	} {
		p, err := events.ParsePrompt([]byte(body))
		require.ErrorContains(t, err, "is not one JSON object", body)
		assert.NotContains(t, err.Error()+p.Text, "secret", body)
	}
}

func TestOtherJSONStaysTheText(t *testing.T) {
	for _, body := range []string{
		`{"state": "open", "sections": ["a"], "id": 7}`,
		`{"order": {"state": {"paid": true}, "text": "x"}}`,
		`[{"text": "a"}]`,
		`{"state": "open"}` + "\n" + `{"state": "closed"}`,
		`What does {"state": {"a": 1}} mean?`,
		`{{name}} is in a bad state`,
		`null`,
	} {
		p, err := events.ParsePrompt([]byte(body))
		require.NoError(t, err, body)
		assert.Equal(t, events.Prompt{Text: body}, p)
	}
}
