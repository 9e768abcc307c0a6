package httpapi_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
)

const sessions = "/v1/agents/default/sessions"

func (r *rig) promptSession(name string) string {
	body, err := json.Marshal(keel.Prompt{Text: "hi", Session: name})
	require.NoError(r.t, err)
	return r.prompt(string(body))
}

func TestASessionOfAnyNameCanBeReadAndErased(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	names := []string{"b", "a/../b", "/", ".", "..", "*", "a b?c#d%2F+", "<img src=x>", "注文\r\n7", strings.Repeat("é", 512)}
	for _, name := range names {
		r.finish(r.promptSession(name))
	}
	r.refused(400, "%2F", "DELETE "+sessions+"/a/../b", "")
	r.refused(400, "missing", "DELETE "+sessions+"/", "")
	r.refused(400, "UTF-8", "GET "+sessions+"/%FF", "")
	r.refused(400, "shorter", "GET "+sessions+"/"+strings.Repeat("x", 2000), "")
	for _, name := range names {
		path := sessions + "/" + strings.ReplaceAll(url.PathEscape(name), ".", "%2E")
		session := r.do(200, "GET "+path, "")
		assert.Equal(t, name, session.Get("session").String())
		assert.Equal(t, `["hi","hi"]`, session.Get("messages.#.text").Raw)
		assert.Equal(t, session, r.do(200, "GET "+sessions+"/-?name="+url.QueryEscape(name), ""))
		r.do(204, "DELETE "+path, "")
		r.do(404, "GET "+path, "")
	}
	assert.Empty(t, r.do(200, "GET /v1/runs", "").Get("runs").Array())
}

func TestPagingGoesOnWhenItsLastItemIsErased(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	var names []string
	for i := range 7 {
		names = slices.Insert(names, 0, fmt.Sprint("s", i))
		r.finish(r.promptSession(names[0]))
		r.do(200, "GET "+sessions+"/"+names[0], "") // It waits for the turn to be written.
	}
	eraseLast := func(page []string) { r.do(204, "DELETE "+sessions+"/"+page[len(page)-1], "") }
	assert.Equal(t, names, r.pages(sessions+"?limit=3", "sessions.#.session", eraseLast))
	assert.Equal(t, []string{"s6", "s5", "s3", "s2", "s0"}, r.pages("/v1/runs?limit=2", "runs.#.session", eraseLast))
}
