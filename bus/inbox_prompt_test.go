package bus

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/naming"
)

var plainToken = regexp.MustCompile(`^([\w-]|=[0-9A-F]{2})*$`)

// Any name is one token and comes back from it. Any message, once moved to its
// session's subject, stays there and is the same run.
func FuzzSessionSubject(f *testing.F) {
	f.Add("default", "a.b *>", "", []byte("hi"))
	f.Add("default", "=4", "%zz", []byte(`{"text":"hi","session":"other"}`))
	f.Add("caf=C3", "", " id\r\n", []byte(`{"text":"hi","session":"Привет=41"}`))
	f.Add("default", "", "1", []byte("no session"))
	f.Fuzz(func(t *testing.T, agent, session, id string, body []byte) {
		require.Regexp(t, plainToken, naming.Escape(session))
		require.Equal(t, session, naming.Unescape(naming.Escape(session)))

		if agent == "" || strings.Contains(agent, ".") {
			return
		}
		subject := strings.TrimSuffix(promptPrefix+agent+"."+session, ".")
		q := ReadPrompt(Msg{Subject: subject, Header: map[string][]string{"Ce-Id": {id}}, Data: body, Seq: 1})
		moved := q.inboxMsg(1 << 20)
		again := ReadPrompt(Msg{Subject: moved.Subject, Header: moved.Header, Data: moved.Data, Seq: 2})
		require.False(t, again.NeedsRouting())
		require.Equal(t, q.Ref, again.Ref)
		require.Equal(t, q.Refused, again.Refused)
		q.Prompt.Session = q.Ref.Session // One that named none now has its own.
		if q.Refused == "" {
			again.Prompt.Session = again.Ref.Session
			require.Equal(t, q.Prompt, again.Prompt)
		}
	})
}
