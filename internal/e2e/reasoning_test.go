//go:build unix

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestSignedReasoningSurvivesRestartsAndGoesOnlyToItsMaker(t *testing.T) {
	const signature = "c2lnbmVk+/=="
	requests := make(chan string, 10)
	var calls atomic.Int32
	claude := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		requests <- string(body)
		content, stop := `{"type":"text","text":"Found."}`, "end_turn"
		if calls.Add(1) == 1 {
			content, stop = `{"type":"thinking","thinking":"Look first.","signature":"`+signature+`"},{"type":"tool_use","id":"toolu_1","name":"look","input":{}}`, "tool_use"
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"type":"message","role":"assistant","content":[%s],"stop_reason":%q,"usage":{"input_tokens":1,"output_tokens":1}}`, content, stop)
	}))
	t.Cleanup(claude.Close)
	r := newRig(t, strings.NewReplacer(
		"providers:", "providers:\n  claude: {type: anthropic, base_url: "+claude.URL+"}",
		"model: main/m", "model: claude/m\n    stream: false\n    fallback: [main/m]",
	).Replace(config), echo)

	p := r.serve()
	looks := make(chan bool, 10)
	r.service("shop.look", func(*nats.Msg) string { looks <- true; return map[int]string{2: "here"}[len(looks)] })
	run, _ := r.do(0, "kctl", "ask", "--detach", "--session", "s", "go")
	keeltest.Eventually(t, "the call", func() bool { return len(looks) == 1 })
	p.kill()
	p = r.serve()
	log := r.collect(strings.TrimSpace(run))
	assert.Empty(t, keeltest.All[events.LLMChunk](log))
	assert.NotContains(t, <-requests, signature)
	assert.Contains(t, <-requests, signature, "from the log")

	p.kill()
	r.serve()
	r.do(0, "kctl", "ask", "--session", "s", "--model", "main/m", "and you?")
	assert.Len(t, r.model.Requests()[0].Messages, 5)
	assert.NotContains(t, string(r.model.Requests()[0].Body), signature)
	r.do(0, "kctl", "ask", "--session", "s", "back again")
	assert.Contains(t, <-requests, signature, "from the session")
}
