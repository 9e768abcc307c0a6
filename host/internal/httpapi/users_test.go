package httpapi_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/host"
)

func TestErasingAUser(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	run := r.prompt(`{"text": "hi", "caller": {"tenant": "acme", "user": "a/b"}}`)
	r.finish(run)
	const erase = "DELETE /v1/users/a%2Fb"
	r.refused(400, "tenant is empty", erase+"?tenant=", "")
	assert.Zero(t, r.do(200, erase, "").Get("runs").Int(), "with no tenant, that is another user")
	assert.EqualValues(t, 1, r.do(200, erase+"?tenant=acme&dry_run=true", "").Get("runs").Int())
	r.do(200, "GET /v1/runs/"+run, "")
	assert.EqualValues(t, 1, r.do(200, erase+"?tenant=acme", "").Get("runs").Int())
	r.do(404, "GET /v1/runs/"+run, "")
}
