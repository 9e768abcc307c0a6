package httpapi_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cloudevents/sdk-go/v2/event"
	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

const (
	postEvent  = "POST /v1/events/shop.shipments.1"
	structured = event.ApplicationCloudEventsJSON
	batched    = event.ApplicationCloudEventsBatchJSON
)

// binaryMode returns the headers of an event, which more may replace.
func binaryMode(id string, more ...string) []string {
	return append([]string{"ce-specversion", "1.0", "ce-id", id, "ce-source", "/shop", "ce-type", "t"}, more...)
}

func cloudEvent(id, more string) string {
	return fmt.Sprintf(`{"specversion":"1.0","id":%q,"source":"/shop","type":"t"%s}`, id, more)
}

func batchOf(elements ...string) string { return "[" + strings.Join(elements, ",") + "]" }

func (r *rig) lastEvent() string { return string(r.lastOn("shop.shipments.1").Data) }

func (r *rig) storedCount() int { return int(r.stored().CachedInfo().State.Msgs) }

func TestAStructuredEventIsStoredAsItCame(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	for i, contentType := range []string{structured, "Application/CloudEvents+JSON; charset=utf-8", "application/json", ""} {
		sent := cloudEvent(fmt.Sprint(i), `,"tenant":"a%20b","data":{"n":12345678901234567890}`)
		r.do(202, postEvent, "\uFEFF"+sent, "Content-Type", contentType)
		assert.JSONEq(t, sent, r.lastEvent())
		assert.Contains(t, r.lastEvent(), "12345678901234567890")
	}
	r.do(202, postEvent, cloudEvent("body", ""), binaryMode("header", "Content-Type", structured)...)
	assert.JSONEq(t, cloudEvent("body", ""), r.lastEvent(), "the Content-Type decides the mode")
}

func TestStructuredDataMayBeOfAnyJSONType(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	for _, media := range []string{"application/ld+json", "application/vnd.shop+JSON; v=2"} {
		r.do(202, postEvent, cloudEvent(media, `,"datacontenttype":"`+media+`","data":{"n":1}`), "Content-Type", structured)
		assert.JSONEq(t, cloudEvent(media, `,"datacontenttype":"application/json","data":{"n":1}`), r.lastEvent())
	}
}

func TestBinaryModeTakesAnyData(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	for name, c := range map[string]struct{ contentType, body, stored string }{
		"JSON":                      {"application/json; charset=utf-8", "\uFEFF" + `{"n":1}`, `,"datacontenttype":"application/json; charset=utf-8","data":{"n":1}`},
		"JSON with a suffix":        {"application/ld+json", `{"n":1}`, `,"datacontenttype":"application/json","data":{"n":1}`},
		"JSON from curl -d":         {"application/x-www-form-urlencoded", `{"n":1}`, `,"data":{"n":1}`},
		"bytes that look like JSON": {"application/octet-stream", "42", `,"datacontenttype":"application/octet-stream","data":"42"`},
		"a CloudEvent as data":      {"application/json", `{"specversion":"x"}`, `,"datacontenttype":"application/json","data":{"specversion":"x"}`},
		"text":                      {"text/plain", "Zoë said \"hi\"\n", `,"datacontenttype":"text/plain","data":"Zoë said \"hi\"\n"`},
		"text that looks like JSON": {"text/plain", "42", `,"datacontenttype":"text/plain","data":"42"`},
		"text with no type":         {"", "hi", `,"data_base64":"aGk="`},
		"bytes":                     {"image/png", "\x89PNG", `,"datacontenttype":"image/png","data_base64":"iVBORw=="`},
		"no data":                   {"", "", ""},
		"no data with a type":       {"application/json", "", `,"datacontenttype":"application/json"`},
	} {
		r.do(202, postEvent, c.body, binaryMode(name, "Content-Type", c.contentType)...)
		assert.JSONEq(t, cloudEvent(name, c.stored), r.lastEvent(), name)
	}
}

func TestHeaderValuesAreUnquotedAndDecodedOnce(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	for sent, want := range map[string]string{
		"Euro%20%E2%82%AC%20%F0%9F%98%80": "Euro € 😀",
		"%e2%82%ac":                       "€",
		"a+b%2520":                        "a+b%20",
		`"a \"b\" \\ c%21"`:               `a "b" \ c!`,
		"%22a%22":                         `"a"`,
		`"a" and "b"`:                     `"a" and "b"`,
		"100% sure":                       "100% sure",
	} {
		answer := r.do(202, postEvent, "", binaryMode(sent, "ce-subject", sent, "ce-tenant", sent)...)
		stored := gjson.Parse(r.lastEvent())
		for _, got := range []gjson.Result{answer.Get("id"), stored.Get("id"), stored.Get("subject"), stored.Get("tenant")} {
			assert.Equal(t, want, got.String(), sent)
		}
	}
}

func TestAMalformedEventIsRefused(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.refused(400, "not UTF-8", postEvent, "", binaryMode("%C0%A0")...)
	r.refused(400, "must be 1.0", postEvent, "", binaryMode("1", "ce-specversion", "2.0")...)
	r.refused(400, "type", postEvent, "", binaryMode("1", "ce-type", "")...)
	r.refused(400, "noon", postEvent, "", binaryMode("1", "ce-time", "noon")...)
	r.refused(400, "no name", postEvent, "", binaryMode("1", "ce-", "x")...)
	r.refused(400, "1024", postEvent, "", binaryMode(strings.Repeat("x", 1025))...)
	r.refused(400, "not JSON", postEvent, `1,"id":"2"`, binaryMode("1", "Content-Type", "application/json")...)
	r.refused(400, "wrong type", postEvent, cloudEvent("1", `,"data_base64":1`))
	r.refused(400, "CloudEvent", postEvent, batchOf(cloudEvent("1", "")), "Content-Type", structured)
	r.refused(415, "as JSON", postEvent, "x", binaryMode("1", "Content-Type", "application/cloudevents+avro")...)
	assert.Zero(t, r.storedCount())
}

func TestABatchIsOneEventForEachElement(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	elements := []string{cloudEvent("1", `,"data":{"n":1}`), cloudEvent("2", `,"datacontenttype":"text/plain","data":"two"`), cloudEvent("3", "")}
	for _, contentType := range []string{batched, batched + "; charset=utf-8", "application/json"} {
		answer := r.do(202, "POST /v1/events/hooks.a", " "+batchOf(elements...), "Content-Type", contentType)
		assert.Equal(t, `["1","2","3"]`, answer.Get("events.#.id").Raw)
	}
	require.Equal(t, 9, r.storedCount())
	for i, element := range elements {
		msg, err := r.stored().GetMsg(r.ctx, uint64(i+1))
		require.NoError(t, err)
		assert.JSONEq(t, element, string(msg.Data))
	}
	keeltest.Eventually(t, "the trigger to take all nine", func() bool {
		return r.do(200, "GET /v1/triggers", "").Get("triggers.#(fired==9)").Exists()
	})
	assert.Len(t, r.awaitRuns(3), 3, "a batch that is sent again starts no more runs")
	assert.JSONEq(t, `{"events":[]}`, r.do(202, postEvent, "[]", "Content-Type", batched).Raw)
}

func TestABatchIsCheckedWholeBeforeAnyIsStored(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	good := cloudEvent("1", "")
	for _, bad := range []string{`{"specversion":"1.0","id":"2"}`, "null", "7", "[]"} {
		r.refused(400, "event 2 of the batch", postEvent, batchOf(good, bad), "Content-Type", batched)
	}
	r.refused(400, "JSON array", postEvent, good, "Content-Type", batched)
	r.refused(413, "512 KiB", postEvent, batchOf(good, cloudEvent("2", `,"data":"`+strings.Repeat("x", 512<<10)+`"`)), "Content-Type", batched)
	r.refused(413, "the limit is 100", postEvent, batchOf(slices.Repeat([]string{good}, 101)...), "Content-Type", batched)
	assert.Zero(t, r.storedCount())
	r.do(202, postEvent, batchOf(slices.Repeat([]string{good}, 100)...), "Content-Type", batched)
}

func TestABatchThatFailsPartwayCanBeSentAgain(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	js, err := jetstream.New(r.host.Conn())
	require.NoError(t, err)
	limitSize := func(bytes int32) {
		limited := r.stored().CachedInfo().Config
		limited.MaxMsgSize = bytes
		_, err := js.UpdateStream(r.ctx, limited)
		require.NoError(t, err)
	}
	batch := batchOf(cloudEvent("1", ""), cloudEvent("2", `,"data":"`+strings.Repeat("x", 2000)+`"`))

	limitSize(1000)
	resp := r.send(postEvent, batch, "Content-Type", batched)
	defer resp.Body.Close()
	var problem struct{ Detail string }
	require.NoError(t, json.NewDecoder(resp.Body).Decode(&problem))
	assert.Contains(t, problem.Detail, "1 of the batch's 2 events are stored")
	assert.Equal(t, 1, r.storedCount())

	limitSize(-1)
	r.do(202, postEvent, batch, "Content-Type", batched)
	assert.Equal(t, "2", gjson.Get(r.lastEvent(), "id").String())
}

func TestTheSDKsOwnRequestsAreTaken(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	sent := []string{cloudEvent("1", `,"time":"2026-12-25T09:00:00Z","datacontenttype":"application/json","data":{"n":1}`), cloudEvent("2", "")}
	var both []event.Event
	require.NoError(t, json.Unmarshal([]byte(batchOf(sent...)), &both))
	url := r.url + strings.TrimPrefix(postEvent, "POST ")
	single, err := cehttp.NewHTTPRequestFromEvent(r.ctx, url, both[0])
	require.NoError(t, err)
	batch, err := cehttp.NewHTTPRequestFromEvents(r.ctx, url, both)
	require.NoError(t, err)
	for i, req := range []*http.Request{single, batch} {
		resp, err := r.http.Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, http.StatusAccepted, resp.StatusCode)
		assert.JSONEq(t, sent[i], r.lastEvent())
	}
}
