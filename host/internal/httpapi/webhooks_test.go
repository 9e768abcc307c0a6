package httpapi_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func gitHub(delivery, kind, body string) []string {
	mac := hmac.New(sha256.New, []byte(gitHubSecret))
	mac.Write([]byte(body))
	return []string{"X-GitHub-Delivery", delivery, "X-GitHub-Event", kind, "X-Hub-Signature-256", "sha256=" + hex.EncodeToString(mac.Sum(nil))}
}

func (r *rig) standard(id string, at time.Time, body string) []string {
	signer, err := standard.NewWebhook(standardSecret)
	require.NoError(r.t, err)
	signature, err := signer.Sign(id, at, []byte(body))
	require.NoError(r.t, err)
	return []string{"webhook-id", id, "webhook-timestamp", strconv.FormatInt(at.Unix(), 10), "webhook-signature", "v1,b2xk " + signature}
}

// stored is the stream that Keel keeps outside events in.
func (r *rig) stored() jetstream.Stream {
	js, err := jetstream.New(r.host.Conn())
	require.NoError(r.t, err)
	stream, err := js.Stream(r.ctx, "KEEL_EVENTS")
	require.NoError(r.t, err)
	return stream
}

func (r *rig) lastOn(subject string) *jetstream.RawStreamMsg {
	msg, err := r.stored().GetLastMsgForSubject(r.ctx, subject)
	require.NoError(r.t, err)
	return msg
}

func TestOnlySignedDeliveriesAreStored(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	const vector = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
	r.refused(401, "X-Hub-Signature-256", "POST /v1/hooks/github", "Hello, World!")
	r.do(401, "POST /v1/hooks/github", "Hello, World?", "X-Hub-Signature-256", vector)
	r.do(401, "POST /v1/hooks/billing", "Hello, World!", "X-Hub-Signature-256", vector)

	old := r.standard("msg_1", time.Unix(1700000000, 0), `{"a":1}`)
	require.Equal(t, "v1,b2xk v1,9W54pMvWzCAFRLrGTBOTG/XSLtFOvBl1Xncoa8fGNlo=", old[5])
	r.refused(401, "too old", "POST /v1/hooks/billing", `{"a":1}`, old...)
	r.do(401, "POST /v1/hooks/billing", `{"a":2}`, r.standard("msg_1", time.Now(), `{"a":1}`)...)
	r.do(401, "POST /v1/hooks/billing", `{"a":1}`, append(r.standard("msg_1", time.Now(), `{"a":1}`), "webhook-id", "msg_2")...)
	r.do(401, "POST /v1/hooks/billing", `{"a":1}`, append(old, "webhook-timestamp", strconv.FormatInt(time.Now().Unix(), 10))...)
	r.refused(401, "too new", "POST /v1/hooks/billing", `{"a":1}`, r.standard("msg_1", time.Now().Add(time.Hour), `{"a":1}`)...)
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)

	r.do(202, "POST /v1/hooks/github", "Hello, World!", "X-Hub-Signature-256", vector, "Host", "tunnel.example")
	assert.Equal(t, "Hello, World!", gjson.GetBytes(r.lastOn("hooks.github").Data, "data").String())
	r.do(202, "POST /v1/hooks/billing", `{"a":1}`, r.standard("msg_1", time.Now(), `{"a":1}`)...)
	assert.JSONEq(t, `{"a":1}`, gjson.GetBytes(r.lastOn("hooks.billing").Data, "data").Raw)
}

func TestARedeliveryStartsNoSecondRun(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	deliver := func() {
		r.do(202, "POST /v1/hooks/github", `{"n":1}`, gitHub("d1", "issues", `{"n":1}`)...)
		r.do(202, "POST /v1/hooks/billing", `{"n":1}`, r.standard("d1", time.Now(), `{"n":1}`)...)
	}
	deliver()
	r.awaitRuns(2)

	// Days later, no stream remembers the first delivery.
	require.NoError(t, r.stored().Purge(r.ctx))
	js, err := jetstream.New(r.host.Conn())
	require.NoError(t, err)
	require.NoError(t, js.DeleteStream(r.ctx, "KEEL_PROMPTS"))
	r.restart()
	deliver()
	r.do(202, "POST /v1/hooks/github", `{"n":2}`, gitHub("d2", "issues", `{"n":2}`)...)
	assert.Len(t, r.awaitRuns(3), 3)
	assert.Len(t, r.model.Requests(), 3)
}

func TestASignedBodyIsOneEventWhateverItsHeaders(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	const body = `{"n":1}`
	var senders sync.WaitGroup
	for i := range 4 {
		senders.Go(func() {
			status, _ := r.try("POST /v1/hooks/github", body, gitHub(fmt.Sprint("d", i), "issues", body)...)
			assert.Equal(t, 202, status)
		})
	}
	senders.Wait()
	r.awaitRuns(1)
	first := gjson.GetBytes(r.lastOn("hooks.github").Data, "id").String()

	// Days later, no stream remembers the first delivery.
	require.NoError(t, r.stored().Purge(r.ctx))
	r.restart()
	for _, headers := range [][]string{gitHub("new", "issues", body), gitHub("", "issues", body), gitHub(first, "push", body)} {
		assert.Equal(t, first, r.do(202, "POST /v1/hooks/github", body, headers...).Get("id").String())
	}
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)
	assert.Len(t, r.model.Requests(), 1)
}

func TestABodyThatWasNotStoredIsNotTakenForAReplay(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.write("keel.yaml", config+`  new: {subject: later.on, scheme: github, secret: "`+gitHubSecret+`"}`)
	keeltest.Eventually(t, "the new webhook", func() bool { status, _ := r.try("POST /v1/hooks/new", "{}"); return status == 401 })
	r.refused(503, "not stored", "POST /v1/hooks/new", "{}", gitHub("d1", "push", "{}")...)
	r.write("skills/later/SKILL.md", "---\ndescription: Later.\ntrigger: {type: event, event: later.on}\n---\nRead it.")
	r.refused(400, "com.github.push", "POST /v1/hooks/new", "{}", gitHub("d2", "issues", "{}")...)
	r.do(202, "POST /v1/hooks/new", "{}", gitHub("d2", "push", "{}")...)
	assert.Len(t, r.awaitRuns(1), 1)
}

func TestHeadersReachTheFilterAndCredentialsDoNot(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.do(202, "POST /v1/hooks/github", "{}", gitHub("d1", "ping", "{}")...)
	form := "payload=" + url.QueryEscape(`{"title":"a & b"}`)
	r.do(202, "POST /v1/hooks/github", form, append(gitHub("d2", "issues", form),
		"Authorization", "Basic x", "Cookie", "a=b", "X-Api-Key", "k", "Cf-Access-Jwt-Assertion", "j", "X-Forwarded-Access-Token", "t",
		"Nats-Expected-Stream", "OTHER", "Nats-Rollup", "all", "Ce-Id", "d1", "Keel-Reply", "x", "X-Tenant", "acme")...)

	assert.ElementsMatch(t, []string{"X-GitHub-Delivery", "X-GitHub-Event", "X-Tenant", "User-Agent", "Content-Type", "Nats-Msg-Id"},
		slices.Collect(maps.Keys(r.lastOn("hooks.github").Header)))
	runs := r.awaitRuns(1)
	require.Len(t, runs, 1)
	prompt := r.model.Requests()[0].Prompt()
	assert.Contains(t, prompt, `"data":{"title":"a & b"}`)
	assert.Contains(t, prompt, `"type":"com.github.issues"`)
}

func TestWebhooksAreCheckedAndReloaded(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.do(404, "POST /v1/hooks/new", "{}", gitHub("d1", "push", "{}")...)
	r.write("keel.yaml", config+`  new: {subject: nobody.watches, scheme: github, secret: "`+gitHubSecret+`"}`)
	keeltest.Eventually(t, "the new webhook", func() bool { status, _ := r.try("POST /v1/hooks/new", "{}"); return status == 401 })
	r.refused(503, "not stored", "POST /v1/hooks/new", "{}", gitHub("d1", "push", "{}")...)
	require.NoError(t, r.host.Close())

	for entry, want := range map[string]string{
		`x: {subject: a.b, scheme: gitub, secret: s}`:                         `keel.yaml:13: webhooks.x.scheme: there is no scheme "gitub"; did you mean "github"?`,
		`x: {subject: a.b, scheme: github, secret: "${UNSET:-}"}`:             "webhooks.x.secret: the secret is empty",
		`x: {subject: a.b, scheme: standard, secret: whsec_}`:                 "base64",
		`x: {subject: a.*, scheme: github, secret: s}`:                        "wildcard",
		`x: {subject: keel.prompt.default, scheme: github, secret: s}`:        "Keel itself",
		`x: {subject: "https://example.com/hook", scheme: github, secret: s}`: "is a URL",
		`a/b: {subject: a.b, scheme: github, secret: s}`:                      "in its URL",
	} {
		r.write("keel.yaml", config+"  "+entry)
		_, err := host.Start(r.ctx, r.opts)
		assert.ErrorContains(t, err, want)
	}
}

func TestEventsGoOnlyToNamedSubjects(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.write("skills/own/SKILL.md", "---\ndescription: Own.\ntrigger: {type: event, event: keel.run.nobody.>}\n---\nRead it.")
	keeltest.Eventually(t, "the trigger", func() bool { return len(r.do(200, "GET /v1/triggers", "").Get("triggers").Array()) == 3 })
	for _, subject := range []string{
		"shop.orders", "hooks", "hooks.*", "hooks.>", "hooks..a", "hooks.a b", "hooks.a\r\nb", "hooks.\xff", "hooks." + strings.Repeat("a", 5000),
		"keel.run.nobody.s.r.run.ended", "keel.prompt.default", "$JS.API.INFO", "_INBOX.a",
	} {
		r.do(403, "POST /v1/events/"+url.PathEscape(subject), "{}")
	}
	r.refused(400, "not JSON", "POST /v1/events/hooks.a", "{")
	r.refused(400, "CloudEvent", "POST /v1/events/hooks.a", `{"specversion": "1.0", "id": "1"}`)
	assert.Zero(t, r.stored().CachedInfo().State.Msgs)

	for range 2 {
		r.do(202, "POST /v1/events/hooks.a", `{"specversion": "1.0", "id": "1", "source": "/shop", "type": "t", "tenant": "acme", "data": [1]}`)
		r.do(202, "POST /v1/events/hooks.a", `[1]`, "ce-specversion", "1.0", "ce-id", "1", "ce-source", "/shop", "ce-type", "t", "ce-tenant", "a%20b")
		r.do(202, "POST /v1/events/hooks.b", "\uFEFF"+`{"text": "data"}`, "Idempotency-Key", "k")
	}
	assert.JSONEq(t, `{"specversion": "1.0", "id": "1", "source": "/shop", "type": "t", "tenant": "a b", "data": [1]}`, string(r.lastOn("hooks.a").Data))
	r.do(202, "POST /v1/events/hooks.c", "{}")
	assert.Len(t, r.awaitRuns(3), 3)

	run := r.prompt("wait")
	r.stream(eventsOf(run)).until(events.TypeToolCall)
	r.do(202, "POST /v1/events/shop.shipments.7", `{"state": "shipped"}`)
	assert.Contains(t, r.finish(run).Ended().Output, "shipped")
}

func TestAnEventIsAcceptedOnlyOnceItIsStored(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	js, err := jetstream.New(r.host.Conn())
	require.NoError(t, err)
	limited := r.stored().CachedInfo().Config
	limited.MaxMsgs = 10
	_, err = js.UpdateStream(r.ctx, limited)
	require.NoError(t, err)

	var senders sync.WaitGroup
	statuses := make([]int, 12)
	for i := range statuses {
		senders.Go(func() { statuses[i], _ = r.try("POST /v1/events/shop.shipments.1", fmt.Sprint(i)) })
	}
	senders.Wait()
	slices.Sort(statuses)
	assert.Equal(t, append(slices.Repeat([]int{202}, 10), 503, 503), statuses)
}

func TestAnEventOverHTTPStaysInItsSendersChain(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.do(202, "POST /v1/events/hooks.a", "{}", "Keel-Chain", "3/cause")
	first := r.finish(r.awaitRuns(1)[0].ID)[0]
	assert.Equal(t, "cause", first.TriggerChain)
	assert.Equal(t, 4, first.TriggerDepth)
}
