package httpapi_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func TestAUserSeesOnlyItsOwnScores(t *testing.T) {
	r := newDesk(t, "")
	ann, reviewer := r.key("acme/ann", events.CallerUser), r.key("acme/rita", events.CallerApprover)
	run := r.do(202, "POST /v1/agents/default/runs", "hi", ann...).Get("run").Str
	r.finish(run)
	scores := " /v1/runs/" + run + "/scores"
	r.refused(400, "no value", "POST"+scores, `{"name": "helpful"}`, ann...)
	r.refused(400, "cannot name a score", "POST"+scores, `{"name": "a b", "value": 1}`, ann...)
	given := r.do(200, "POST"+scores, `{"name": "helpful", "value": 1, "by": "acme/rita"}`, ann...)
	assert.Equal(t, "acme/ann", given.Get("by").Str)
	r.do(200, "POST"+scores, `{"name": "helpful", "value": 0, "note": "rude"}`, reviewer...)

	seenBy := func(who as) []string {
		return []string{
			r.do(200, "GET"+scores, "", who...).Get("scores.#.by").Raw,
			r.do(200, "GET /v1/runs?score=helpful%3C1", "", who...).Get("runs.#").Raw,
			r.do(200, "GET /v1/usage", "", who...).Get("usage.0.scores.helpful.mean").Raw,
		}
	}
	assert.Equal(t, []string{`["acme/ann"]`, "0", "1"}, seenBy(ann))
	assert.Equal(t, []string{`["acme/ann","acme/rita"]`, "1", "0.5"}, seenBy(reviewer))
	assert.Empty(t, r.do(200, "GET /v1/runs?score=helpful", "", r.key("globex/gus", events.CallerViewer)...).Get("runs").Array())
	r.refused(403, "by spec", "GET /v1/usage?by=spec", "", ann...)
}

func (r *rig) tourScores() {
	const score = `{"name": "helpful", "value": 1}`
	run := r.prompt("hi")
	r.finish(run)
	r.do(200, "POST /v1/runs/"+run+"/scores", score)
	r.do(400, "POST /v1/runs/"+run+"/scores", "{}")
	r.do(404, "POST /v1/runs/r_none/scores", score)
	r.do(200, "GET /v1/runs/"+run+"/scores", "")
	r.do(404, "GET /v1/runs/r_none/scores", "")
}
