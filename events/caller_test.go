package events_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestAPromptStatesItsCallerAndLabels(t *testing.T) {
	for _, body := range inEachForm(`{"text": "hi", "caller": {"tenant": 7, "user": "Zoë/1"}, "labels": {"plan": "pro", "app.io/tier": ""}}`) {
		p, err := events.ParsePrompt([]byte(body))
		require.NoError(t, err)
		assert.Equal(t, events.Caller{Tenant: "7", User: "Zoë/1"}, p.Caller)
		assert.Equal(t, map[string]string{"plan": "pro", "app.io/tier": ""}, p.Labels)
	}
}

func TestAMistakenCallerOrLabelIsRefused(t *testing.T) {
	many := map[string]string{}
	for i := range 33 {
		many[fmt.Sprint(i)] = ""
	}
	tooMany, err := json.Marshal(many)
	require.NoError(t, err)
	for fields, want := range map[string]string{
		`"caller": {}`:    "neither empty",
		`"caller": null`:  "neither empty",
		`"caller": "ann"`: "neither empty",
		`"caller": {"tenant": "", "user": "ann"}`: "neither empty",
		`"caller": {"tenant": null, "user": "a"}`: "neither empty",
		`"caller": {"tennant": "a", "user": "b"}`: "neither empty",
		`"caller": {"user": "a", "role": "root"}`: `no role "root"`,
		`"caller": {"user": "a\r\nb"}`:            "control character",
		`"caller": {"user": "ann "}`:              "ends with a space",
		`"caller": {"user": "\ud800"}`:            "not UTF-8",
		`"caller": {"tenant": "a"},`:              "would run as the operator's",
		`"labels": {"a": 1}`:                      "an object of strings",
		`"labels": {"a=b": "c"}`:                  "1 to 64 letters",
		`"labels": {"a": "b\nc"}`:                 "one line",
		`"labels": ` + string(tooMany):            "the limit is 32",

		`"caller": {"tenant": "` + strings.Repeat("x", 129) + `"}`: "the limit is 128",
		`"caller": {"user": "` + strings.Repeat("x", 257) + `"}`:   "the limit is 256",
	} {
		_, err := events.ParsePrompt([]byte(`{"text": "hi", ` + fields + `}`))
		assert.ErrorContains(t, err, want, fields)
	}
	_, err = events.ParsePrompt([]byte(`{"Text": "hi", "Caller": {"Tenant": "a"}}`))
	assert.ErrorContains(t, err, `did you mean "caller"?`)
	_, err = events.ParsePrompt([]byte(`{"txt": "hi", "caller": {"tenant": "a"}}`))
	assert.ErrorContains(t, err, `did you mean "text"?`, "as text it would be the operator's")

	const phoneCall = `{"caller": {"number": "555"}}`
	p, err := events.ParsePrompt([]byte(phoneCall))
	require.NoError(t, err)
	assert.Equal(t, events.Prompt{Text: phoneCall}, p)
}

func TestNoTwoOwnersShareASessionOrARun(t *testing.T) {
	keys, runs := map[string]bool{}, map[string]bool{}
	for _, owner := range []events.Owner{{}, {Tenant: "a"}, {User: "a"}, {Tenant: "a", User: "b"}, {Tenant: "a/b"}, {Tenant: "ab"}, {Tenant: "A", User: "b"}} {
		for _, session := range []string{"", "main", "bmain", "a=FFb=FFmain", "aÿbÿmain"} {
			ref := owner.RefOf("agent", session, "1")
			assert.False(t, keys[ref.SessionKey()] || runs[ref.Run], "%+v", ref)
			keys[ref.SessionKey()], runs[ref.Run] = true, true

			parsedOwner, parsedSession := events.ParseSessionKey(ref.SessionKey())
			assert.Equal(t, owner, parsedOwner)
			assert.Equal(t, ref.Session, parsedSession)
			if owner != (events.Owner{}) {
				assert.Error(t, events.Owner{}.CheckSession(ref.SessionKey()), "a key is nobody's name")
			}
		}
	}
}

func TestAnEventKeepsItsOwnerAlsoAsAPrompt(t *testing.T) {
	owner := events.Owner{Tenant: "acme", User: "ann"}
	sent := events.Event{Ref: owner.RefOf("agent", "main", "1"), Sequence: events.Sequence{Number: 1}, Data: events.RunEnded{Output: "hi"}}
	body, err := sent.MarshalJSON()
	require.NoError(t, err)
	var got events.Event
	require.NoError(t, got.UnmarshalJSON(body))
	assert.Equal(t, sent.Ref, got.Ref)

	p, err := events.ParsePrompt(body)
	require.NoError(t, err)
	assert.Equal(t, owner.Caller(), p.Caller, "a trigger's reply that prompts another agent stays its tenant's")
}
