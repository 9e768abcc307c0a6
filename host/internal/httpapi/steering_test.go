package httpapi_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAUserSteersAndCorrectsAndSeesNoEventThatWithdraws(t *testing.T) {
	shop := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(shop.Close)
	config := strings.NewReplacer(
		"$SHOP", shop.URL,
		"system: HIDDEN system prompt", "when_busy: steer",
		`{tool: refund, when: 'args.account != "HIDDEN rule"'}`, `{tool: refund, void_on: {event: shop.changed, filter: 'data.note != "HIDDEN filter"'}}`,
	).Replace(deskConfig)
	r := newRigWith(t, config, host.Options{HTTPToken: operatorToken}, clerk)
	ann := r.key("acme/ann", events.CallerUser)

	first := r.waitingAs(ann, "s", "refund")
	assert.NotContains(t, r.raw(ann, "/v1/approvals"), "HIDDEN")
	second := r.promptAs(ann, "s", "close")
	r.do(202, "POST /v1/events/shop.changed", `{"note": "HIDDEN event"}`, root...)
	keeltest.Await[events.ApprovalRequested](t, r.host.Client().Follow(r.ctx, second))

	// The prompt's own id reaches the calls of the run that it joined.
	r.refused(400, "amount", "POST /v1/runs/"+second+"/approve", `{"arguments": {"amount": "lots"}}`, ann...)
	r.refused(400, "one JSON object", "POST /v1/runs/"+second+"/approve", `{"arguments": null}`, ann...)
	r.refused(400, "only approve", "POST /v1/runs/"+second+"/cancel", `{"arguments": {}}`, ann...)
	r.do(200, "POST /v1/runs/"+second+"/approve", `{"arguments": {"amount": 3, "account": "mine"}}`, ann...)

	assert.Regexp(t, `(?s)"joined":"`+first+`".*run\.steered.*"correction":\{"arguments":\{"amount":3\}\}.*Done\.`, r.raw(ann, "/v1/runs/"+second+"/events"))
	assert.Equal(t, first, r.do(200, "GET /v1/runs/"+second, "", ann...).Get("joined").String())
	seen := r.raw(ann, "/v1/runs/"+first+"/events")
	assert.Contains(t, seen, `"withdrawn":true`)
	assert.NotContains(t, seen, "HIDDEN")
	assert.Regexp(t, `(?s)HIDDEN event.*"final":\{"amount":3,"account":"HIDDEN-account-s"\}`, r.raw(root, "/v1/runs/"+first+"/events"))
}
