package httpapi_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestDeliveriesAreListedAndRetried(t *testing.T) {
	var up atomic.Bool
	ops := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !up.Load() {
			w.Header().Set("Retry-After", "86400")
			w.WriteHeader(http.StatusTooManyRequests)
		}
	}))
	t.Cleanup(ops.Close)
	r := newRigWith(t, config+fmt.Sprintf("notify: {ops: {url: %q, on: [run.ended]}}", ops.URL), host.Options{}, obey)
	older := r.prompt("hi")
	keeltest.Eventually(t, "an attempt", func() bool { return r.do(200, "GET /v1/deliveries", "").Get("deliveries.0.attempts").Int() == 1 })
	newer := r.prompt("hi")
	keeltest.Eventually(t, "both", func() bool { return r.do(200, "GET /v1/deliveries", "").Get("deliveries.#").Int() == 2 })

	page := r.do(200, "GET /v1/deliveries?limit=1&endpoint=ops&status=waiting", "")
	assert.JSONEq(t, `["`+newer+`"]`, page.Get("deliveries.#.run").Raw)
	page = r.do(200, "GET /v1/deliveries?limit=1&cursor="+page.Get("next").Str, "")
	assert.JSONEq(t, `["`+older+`"]`, page.Get("deliveries.#.run").Raw)
	assert.Empty(t, r.do(200, "GET /v1/deliveries?run=*", "").Get("deliveries").Array())
	r.refused(400, "waiting or failed", "GET /v1/deliveries?status=late", "")
	r.refused(404, "no endpoint", "GET /v1/deliveries?endpoint=none", "")
	r.refused(404, "msg_none", "POST /v1/deliveries/retry", `{"id": "msg_none"}`)
	r.do(400, "POST /v1/deliveries/retry", `{"url": "elsewhere"}`)

	up.Store(true)
	assert.Zero(t, r.do(200, "POST /v1/deliveries/retry", `{"status": "failed"}`).Get("retried").Int())
	assert.EqualValues(t, 1, r.do(200, "POST /v1/deliveries/retry", `{"run": "`+older+`"}`).Get("retried").Int())
	keeltest.Eventually(t, "both to arrive", func() bool { return r.do(200, "GET /v1/deliveries", "").Get("deliveries.#").Int() == 0 })
}
