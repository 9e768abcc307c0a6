package httpapi_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAForkOrRetryThatIsSentAgainGivesTheSameRun(t *testing.T) {
	r := newRig(t, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Fail(http.StatusBadRequest, "no") })
	failed := r.prompt(`{"text": "go"}`)
	r.finish(failed)
	for verb, body := range map[string]string{"fork": `{"at": 1}`, "retry": ""} {
		request := "POST /v1/runs/" + failed + "/" + verb
		send := func(key string) string {
			run := r.do(http.StatusAccepted, request, body, "Idempotency-Key", key).Get("run").Str
			r.finish(run)
			return run
		}
		first := send("a")
		assert.Equal(t, first, send("a"), verb)
		assert.NotEqual(t, first, send("b"), verb)
		assert.Equal(t, first, send("a"), verb)
		r.refused(http.StatusBadRequest, "use a shorter one", request, body, "Idempotency-Key", strings.Repeat("k", 1025))
	}

	fork := "POST /v1/runs/" + failed + "/fork"
	r.refused(http.StatusBadRequest, "give only one", fork, `{"at": 1, "id": "b"}`, "Idempotency-Key", "a")
	live := r.finish(r.do(http.StatusAccepted, fork, `{"at": 1, "live": true}`).Get("run").Str)
	assert.Equal(t, &events.Lineage{ForkOf: failed, Live: true}, live[0].Data.(events.RunStarted).Lineage)
}
