package httpapi_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// slackSecret is that of the example in Slack's manual.
const slackSecret = "8f742231b10e8888abcd99yyyzzz85a5"

const schemesConfig = config + `
  alerts: {subject: hooks.alerts, scheme: bearer, secret: for-alerts}
  lab: {subject: hooks.lab, scheme: bearer, secret: for-lab, header: X-Pass}
  shop: {subject: hooks.shop, scheme: hmac, secret: for-shop, header: X-Shop-Mac, once: true}
  probe: {subject: hooks.probe, scheme: hmac, secret: for-probe, header: X-Mac}
  stripe: {subject: hooks.stripe, scheme: stripe, secret: whsec_for-stripe}
  slack: {subject: hooks.slack, scheme: slack, secret: ` + slackSecret + `}
`

func macOf(secret, content string) []byte {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte(content))
	return mac.Sum(nil)
}

func (r *rig) eventOn(subject string) gjson.Result { return gjson.ParseBytes(r.lastOn(subject).Data) }

func TestABearerSecretOpensOnlyItsOwnHook(t *testing.T) {
	r := newRigWith(t, schemesConfig, host.Options{Token: "master"}, obey)
	for _, wrong := range []string{"", "Bearer ", "Bearer master", "Bearer for-lab", "Bearer for-alert", "Basic for-alerts"} {
		r.refused(401, "Authorization", "POST /v1/hooks/alerts", "{}", "Authorization", wrong)
	}
	r.refused(401, "X-Pass", "POST /v1/hooks/lab", "{}", "Authorization", "Bearer for-lab")
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)

	post := func(header ...string) string {
		return r.do(202, "POST /v1/hooks/alerts", "{}", append(header, "Authorization", "bearer for-alerts")...).Get("id").Str
	}
	assert.NotEqual(t, post(), post(), "an alert that is repeated is an event")
	assert.Equal(t, "k1", post("Idempotency-Key", "k1"))
	r.do(202, "POST /v1/hooks/lab", "{}", "X-Pass", "for-lab")
	assert.NotContains(t, fmt.Sprint(r.lastOn("hooks.lab").Header, r.lastOn("hooks.alerts").Header), "for-")
}

func TestAnHMACIsTakenInEachCommonFormAndOnce(t *testing.T) {
	r := newRigWith(t, schemesConfig, host.Options{}, obey)
	const body = `{"order": 1}`
	sum := macOf("for-shop", body)
	inHex, inBase64 := hex.EncodeToString(sum), base64.StdEncoding.EncodeToString(sum)
	for _, wrong := range []string{"", "=", "for-shop", inHex[:62], hex.EncodeToString(macOf("for-shop", body+" "))} {
		r.refused(401, "X-Shop-Mac", "POST /v1/hooks/shop", body, "X-Shop-Mac", wrong)
	}
	first := r.do(202, "POST /v1/hooks/shop", body, "X-Shop-Mac", inHex).Get("id").Str
	assert.JSONEq(t, body, r.eventOn("hooks.shop").Get("data").Raw)
	r.awaitRuns(1)
	require.NoError(t, r.stored().Purge(r.ctx))
	r.restart()
	for _, form := range []string{strings.ToUpper(inHex), inBase64, "sha256=" + inHex, "sha256=" + inBase64, "v1=00, v1=" + inHex} {
		assert.Equal(t, first, r.do(202, "POST /v1/hooks/shop", body, "X-Shop-Mac", form).Get("id").Str)
	}
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)
}

func TestAnHMACSenderMayRepeatABody(t *testing.T) {
	r := newRigWith(t, schemesConfig, host.Options{}, obey)
	const body = `{"status": "down"}`
	signed := []string{"X-Mac", hex.EncodeToString(macOf("for-probe", body))}
	for range 2 {
		r.do(202, "POST /v1/hooks/probe", body, signed...)
		assert.Equal(t, "k1", r.do(202, "POST /v1/hooks/probe", body, append(signed, "Idempotency-Key", "k1")...).Get("id").Str)
	}
	assert.Len(t, r.awaitRuns(3), 3)
}

func TestStripesSignatureAndEventID(t *testing.T) {
	r := newRigWith(t, schemesConfig, host.Options{}, obey)
	const body = `{"id": "evt_1", "object": "event", "type": "invoice.paid", "data": {"object": {"id": "in_1"}}}`
	signed := func(format string, age time.Duration) []string {
		at := time.Now().Add(-age).Unix()
		return []string{"Stripe-Signature", fmt.Sprintf(format, at, macOf("whsec_for-stripe", fmt.Sprint(at, ".", body)))}
	}
	r.refused(401, "Stripe-Signature", "POST /v1/hooks/stripe", body)
	r.refused(401, "Stripe-Signature", "POST /v1/hooks/stripe", body, signed("t=%d,v0=%x", 0)...)
	r.refused(401, "Stripe-Signature", "POST /v1/hooks/stripe", body, signed("t=1%d,v1=%x", 0)...)
	r.refused(401, "Stripe-Signature", "POST /v1/hooks/stripe", body+" ", signed("t=%d,v1=%x", 0)...)
	r.refused(401, "replay", "POST /v1/hooks/stripe", body, signed("t=%d,v1=%x", 6*time.Minute)...)
	r.refused(401, "replay", "POST /v1/hooks/stripe", body, signed("t=%d,v1=%x", -time.Hour)...)
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)

	for _, age := range []time.Duration{time.Minute, 0} { // A retry has a new time and signature.
		assert.Equal(t, "evt_1", r.do(202, "POST /v1/hooks/stripe", body, signed("t=%d,v1=00,v1=%x,v0=00", age)...).Get("id").Str)
	}
	assert.Equal(t, "com.stripe.invoice.paid", r.eventOn("hooks.stripe").Get("type").Str)
	assert.Len(t, r.awaitRuns(1), 1)
}

func signedBySlack(at int64, body string) []string {
	signature := fmt.Sprintf("v0=%x", macOf(slackSecret, fmt.Sprintf("v0:%d:%s", at, body)))
	return []string{"X-Slack-Request-Timestamp", strconv.FormatInt(at, 10), "X-Slack-Signature", signature}
}

func TestSlacksSignatureChallengeAndBodies(t *testing.T) {
	r := newRigWith(t, schemesConfig, host.Options{}, obey)
	post := func(body string) string {
		return r.do(200, "POST /v1/hooks/slack", body, signedBySlack(time.Now().Unix(), body)...).Raw
	}
	const command = "token=xyzz0WbapA4vBCDEFasx0q6G&team_id=T1DC2JH3J&team_domain=testteamnow&channel_id=G8PSS9T3V&channel_name=foobar&user_id=U2CERLKJA" +
		"&user_name=roadrunner&command=%2Fwebhook-collect&text=&response_url=https%3A%2F%2Fhooks.slack.com%2Fcommands%2FT1DC2JH3J%2F397700885554%2F96rGlfmibIGlgcZRskXaIFfN" +
		"&trigger_id=398738663015.47445629121.803a0bc887a14d10d2c447fce8b6703c"
	old := signedBySlack(1531420618, command)
	require.Equal(t, "v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503", old[3])
	r.refused(401, "replay", "POST /v1/hooks/slack", command, old...)
	r.refused(401, "X-Slack-Signature", "POST /v1/hooks/slack", command, append(old, old[0], strconv.FormatInt(time.Now().Unix(), 10))...)

	const challenge = `{"token": "old", "challenge": "31415", "type": "url_verification"}`
	r.refused(401, "X-Slack-Signature", "POST /v1/hooks/slack", challenge)
	assert.Equal(t, "31415", post(challenge))
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)

	for body, want := range map[string]struct{ kind, path, value string }{
		`{"token": "old", "type": "event_callback", "event_id": "Ev1", "event": {"type": "app_mention"}}`: {"app_mention", "id", "Ev1"},
		"payload=" + url.QueryEscape(`{"type": "block_actions", "token": "old", "user": {"id": "U1"}}`):   {"block_actions", "data.user.id", "U1"},
		command: {"command", "data.command", "/webhook-collect"},
	} {
		assert.Empty(t, post(body))
		event := r.eventOn("hooks.slack")
		assert.Equal(t, "com.slack."+want.kind, event.Get("type").Str)
		assert.Equal(t, want.value, event.Get(want.path).Str)
		assert.False(t, event.Get("data.token").Exists())
	}
}

func TestARealAlertmanagerStartsARun(t *testing.T) {
	program := os.Getenv("KEEL_TEST_ALERTMANAGER")
	if program == "" || testing.Short() {
		t.Skip("it needs KEEL_TEST_ALERTMANAGER, the path of Alertmanager, and runs without -short")
	}
	r := newRigWith(t, schemesConfig, host.Options{Token: "master"}, obey)
	settings := r.write("alertmanager.yml", fmt.Sprintf(`
route: {receiver: keel, group_by: [service], group_wait: 0s, group_interval: 1s}
receivers:
  - name: keel
    webhook_configs:
      - url: %s/v1/hooks/alerts
        http_config: {authorization: {credentials: for-alerts}}
`, r.url))
	address := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	cmd := exec.CommandContext(t.Context(), program, "--config.file", settings, "--storage.path", filepath.Join(r.dir, "alerts"),
		"--web.listen-address", address, "--web.external-url", "http://"+address, "--cluster.listen-address=")
	cmd.Stderr = t.Output()
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // It reports the kill.

	keeltest.Eventually(t, "Alertmanager to take an alert", func() bool {
		alert := strings.NewReader(`[{"labels": {"alertname": "DiskFull", "service": "db"}}]`)
		resp, err := r.http.Post("http://"+address+"/api/v2/alerts", "application/json", alert)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		return resp.StatusCode == http.StatusOK
	})
	keeltest.Eventually(t, "the model to be asked", func() bool { return len(r.model.Requests()) > 0 })
	assert.Contains(t, r.model.Requests()[0].Prompt(), `"alertname":"DiskFull"`)
	assert.Equal(t, "db", r.eventOn("hooks.alerts").Get("data.groupLabels.service").Str)
}
