package host_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	"github.com/nats-io/nats.go"
	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

const endpointSecret = "whsec_a2VlbC1leGFtcGxlLXNlY3JldC0yNC1i"

// receiver is an endpoint that keeps what it is sent.
type receiver struct {
	*httptest.Server
	t      *testing.T
	mu     sync.Mutex
	answer http.HandlerFunc
	posts  []posted
}

type posted struct {
	header http.Header
	body   []byte
}

func (p posted) id() string             { return p.header.Get("webhook-id") }
func (p posted) get(path string) string { return gjson.GetBytes(p.body, path).String() }

// newReceiver answers 200 if answer is nil.
func newReceiver(t *testing.T, answer http.HandlerFunc) *receiver {
	e := &receiver{t: t, answer: answer}
	e.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		e.mu.Lock()
		answer := e.answer
		e.posts = append(e.posts, posted{r.Header, body})
		e.mu.Unlock()
		if answer != nil {
			answer(w, r)
		}
	}))
	t.Cleanup(e.Close)
	return e
}

func (e *receiver) recover() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.answer = nil
}

func (e *receiver) all() []posted {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.posts)
}

// await returns the first attempt of each delivery, once there are n of them.
func (e *receiver) await(n int) (first []posted) {
	e.t.Helper()
	keeltest.Eventually(e.t, fmt.Sprint(n, " deliveries"), func() bool {
		first = nil
		for _, p := range e.all() {
			if !slices.ContainsFunc(first, func(q posted) bool { return q.id() == p.id() }) {
				first = append(first, p)
			}
		}
		return len(first) >= n
	})
	return first
}

func runsOfPosts(posts []posted) (runs []string) {
	for _, p := range posts {
		runs = append(runs, p.get("run"))
	}
	return runs
}

func comeBackInADay(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Retry-After", "86400")
	w.WriteHeader(http.StatusTooManyRequests)
}

// awaitDeliveries waits until an endpoint has n, of which the oldest has failed an attempt.
func (r *rig) awaitDeliveries(endpoint string, n int) (all []keel.Delivery) {
	r.t.Helper()
	keeltest.Eventually(r.t, fmt.Sprint(n, " deliveries to be listed"), func() bool {
		var err error
		all, err = r.client.Deliveries(r.ctx, keel.DeliveryFilter{Endpoint: endpoint})
		return err == nil && len(all) == n && (n == 0 || all[n-1].Attempts > 0)
	})
	return all
}

func (r *rig) retryDeliveries(filter keel.DeliveryFilter) int {
	retried, err := r.client.RetryDeliveries(r.ctx, filter)
	require.NoError(r.t, err)
	return retried
}

func sayThePrompt(req keeltest.Request, reply *keeltest.Reply) { reply.Say(req.Prompt()) }

func TestMatchingEventsArePostedSigned(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		ops, chat := newReceiver(t, nil), newReceiver(t, nil)
		r := newRigOn(t, server, sayThePrompt)
		config := oneAgent + fmt.Sprintf(`
notify:
  ops: {url: %q, secret: %s, on: [run.*], filter: event.session != "quiet"}
  chat:
    url: %q
    on: [run.ended]
    filter: data.output.size() < 100 && event.session == "loud"
    body: {text: "{{ data.output }} {{ link }}"}
`, ops.URL, endpointSecret, chat.URL)
		for range 2 {
			r.startWith(config, host.Options{PublicURL: "https://keel.example.com/"})
		}
		r.say("quiet", "one")
		const quoted = `", "admin": true, "x": "`
		run := r.say("loud", quoted).Run

		verifier, err := standard.NewWebhook(endpointSecret)
		require.NoError(t, err)
		var got []string
		for _, p := range ops.await(2) {
			require.NoError(t, verifier.Verify(p.body, p.header))
			ce, err := cehttp.NewEventFromHTTPRequest(&http.Request{Header: p.header, Body: io.NopCloser(bytes.NewReader(p.body))})
			require.NoError(t, err)
			e, err := events.FromCloudEvent(*ce)
			require.NoError(t, err)
			got = append(got, e.Run+" "+string(e.Type()))
		}
		assert.Equal(t, []string{run + " run.started", run + " run.ended"}, got)

		message := chat.await(1)[0]
		want, err := json.Marshal(map[string]string{"text": quoted + " https://keel.example.com/#/runs/" + run})
		require.NoError(t, err)
		assert.JSONEq(t, string(want), string(message.body))
		assert.Empty(t, message.header.Get("webhook-signature"))
		r.awaitDeliveries("", 0)
	})
}

func TestAnEndpointThatFailsHoldsUpNothingAndLosesNothing(t *testing.T) {
	elsewhere, well, busy := newReceiver(t, nil), newReceiver(t, nil), newReceiver(t, comeBackInADay)
	hung := newReceiver(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	cut := newReceiver(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	moved := newReceiver(t, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, elsewhere.URL+r.URL.Path, http.StatusTemporaryRedirect)
	})
	r := newRig(t, sayThePrompt)
	config := "seal_after: 1ms" + oneAgent + "notify:\n"
	for name, e := range map[string]*receiver{"well": well, "busy": busy, "hung": hung, "cut": cut, "moved": moved} {
		config += fmt.Sprintf("  %s: {url: '%s/s3cr3t?key=s3cr3t', secret: %s, on: [run.ended]}\n", name, e.URL, endpointSecret)
	}
	var log logBuffer
	opts := host.Options{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))}
	h := r.startWith(config, opts)

	first := r.say("", "one").Run
	waiting := r.awaitDeliveries("busy", 1)[0]
	assert.Equal(t, keel.DeliveryWaiting, waiting.Status)
	assert.Equal(t, "the endpoint answered 429 Too Many Requests", waiting.LastError)
	assert.WithinDuration(t, time.Now().Add(24*time.Hour), waiting.NextAttempt, time.Hour)
	large := strings.Repeat("x", 300<<10) // Its event is in the object store.
	second := r.say("", large).Run
	assert.ElementsMatch(t, []string{first, second}, runsOfPosts(well.await(2)))
	assert.Contains(t, r.awaitDeliveries("moved", 2)[1].LastError, "redirects are not followed")
	r.awaitDeliveries("cut", 2)
	keeltest.AwaitSealed(t, r.nc)

	require.NoError(t, h.Close())
	for _, e := range []*receiver{hung, cut, moved, busy} {
		e.recover()
	}
	r.startWith(config, opts)
	for _, name := range []string{"hung", "cut", "moved"} {
		r.awaitDeliveries(name, 0)
	}
	assert.Zero(t, r.awaitDeliveries("busy", 2)[0].Attempts, "Retry-After holds for all of an endpoint's deliveries, after a restart too")
	assert.Equal(t, 2, r.retryDeliveries(keel.DeliveryFilter{Endpoint: "busy"}))
	r.awaitDeliveries("", 0)

	for _, e := range []*receiver{hung, cut, moved, busy} {
		outputs := map[string]int{}
		for _, p := range e.all() {
			outputs[p.id()] = len(p.get("data.output"))
		}
		assert.Len(t, outputs, 2, "each event has one id")
		assert.Equal(t, len("one")+len(large), outputs[e.await(2)[0].id()]+outputs[e.await(2)[1].id()])
	}
	assert.Equal(t, waiting.ID, busy.all()[0].id())
	assert.Empty(t, elsewhere.all())
	assert.Contains(t, log.String(), "will be tried again")
	for _, secret := range []string{"s3cr3t", endpointSecret[6:]} {
		assert.NotContains(t, log.String(), secret)
		assert.Empty(t, r.streamsWith(secret))
	}
}

func TestAnEndpointGetsWhatIsLoggedWhileItIsInTheConfig(t *testing.T) {
	ops := newReceiver(t, nil)
	r := newRig(t, sayThePrompt)
	without := "seal_after: 1ms" + oneAgent
	with := func(rest string) string {
		return without + fmt.Sprintf("notify: {ops: {url: %q, on: [run.ended]%s}}", ops.URL, rest)
	}
	h := r.startWith(without, host.Options{})
	r.say("", "history")
	_, err := r.jetStream().Stream(r.ctx, "KV_KEEL_OUTBOX")
	require.Error(t, err, "with no notify, there is not even a bucket")
	r.awaitDeliveries("", 0)

	r.options(with(""), host.Options{})
	want := []string{r.say("", "new").Run}
	assert.Equal(t, want, runsOfPosts(ops.await(1)))
	r.awaitDeliveries("ops", 0)

	// A body that cannot be made fails at once, and is sent once the config is corrected.
	r.options(with(`, body: {run: "{{ data.missing }}"}`), host.Options{})
	want = append(want, r.say("", "corrected").Run)
	keeltest.Eventually(t, "the delivery to fail", func() bool {
		failed, err := r.client.Deliveries(r.ctx, keel.DeliveryFilter{Status: keel.DeliveryFailed})
		return err == nil && len(failed) == 1 && strings.Contains(failed[0].LastError, "missing")
	})
	require.NoError(t, h.Close())

	// No process sends until the log has been trimmed.
	h = r.startWith(with(""), host.Options{Roles: []host.Role{host.RoleAgents}})
	want = append(want, r.say("", "sealed").Run)
	keeltest.AwaitSealed(t, r.nc)
	_, err = r.client.Prune(r.ctx, time.Now()) // It must spare the run that failed, and the one that is yet to be read.
	require.NoError(t, err)
	require.NoError(t, h.Close())
	h = r.startWith(with(""), host.Options{})
	assert.Equal(t, 1, r.retryDeliveries(keel.DeliveryFilter{Status: keel.DeliveryFailed}))
	assert.ElementsMatch(t, want, runsOfPosts(ops.await(3)))
	require.NoError(t, h.Close())

	// One that has been gone for an hour is a new one.
	r.startWith(without, host.Options{})
	r.say("", "removed")
	store := kv.New(r.bus())
	record, err := store.Endpoint(r.ctx, "ops")
	require.NoError(t, err)
	require.NotZero(t, record.Removed)
	record.Removed = record.Removed.Add(-time.Hour)
	require.NoError(t, store.SaveEndpoint(r.ctx, record))
	r.options(with(""), host.Options{})
	want = append(want, r.say("", "back").Run)
	assert.ElementsMatch(t, want, runsOfPosts(ops.await(4)))
}

func TestATriggerSendsItsRunsEndsToTheEndpointThatItNames(t *testing.T) {
	ops := newReceiver(t, nil)
	r := newRig(t, sayThePrompt)
	r.writeSkill("triage", "trigger: {type: event, event: shop.failed, notify: ops}", "x")
	r.writeSkill("other", "trigger: {type: event, event: shop.other}", "x")
	config := strings.Replace(oneAgent, "{tools:", `{skills: {allow: ["*"]}, tools:`, 1)
	r.start(1, config)
	_, err := r.client.Emit(r.ctx, "shop.failed", keel.Emission{ID: "early"})
	require.NoError(t, err)
	keeltest.Eventually(t, "the trigger to say why it waits", func() bool {
		all, err := r.client.Triggers(r.ctx)
		return err == nil && strings.Contains(fmt.Sprint(all), `no endpoint "ops"`)
	})

	r.options(config+fmt.Sprintf("notify: {ops: {url: %q}}", ops.URL), host.Options{})
	first := ops.await(1)[0]
	assert.Equal(t, "run.ended", first.get("type"))
	assert.Contains(t, first.get("data.output"), "early")
	assert.Equal(t, "1/"+first.get("triggerchain"), first.header.Get("Keel-Chain"))

	forged := nats.Header{"Keel-Trigger": {`{"event_id":"e1","notify":"ops","depth":1}`}}
	refused := r.endOf(&nats.Msg{Subject: "keel.prompt.default", Header: forged, Data: []byte("hi")}, "1")
	assert.Contains(t, refused.Error.Message, "no trigger sent it")
	_, err = r.client.Emit(r.ctx, "shop.other", keel.Emission{})
	require.NoError(t, err)
	keeltest.Eventually(t, "the other trigger's run", func() bool {
		return len(r.runs(keel.Filter{Statuses: []events.Status{events.StatusCompleted}})) == 2
	})
	_, err = r.client.Emit(r.ctx, "shop.failed", keel.Emission{ID: "later"})
	require.NoError(t, err)
	assert.Contains(t, ops.await(2)[1].get("data.output"), "later")
}

func TestADeliveryGoesWithItsRun(t *testing.T) {
	ops := newReceiver(t, comeBackInADay)
	r := newRig(t, sayThePrompt)
	r.start(1, oneAgent+fmt.Sprintf("notify: {ops: {url: %q, on: [run.ended]}}", ops.URL))
	expired := r.say("expired", "x").Run
	cutoff := time.Now()
	r.say("deleted", "x")
	r.run(keel.Prompt{Text: "x", PromptOptions: events.PromptOptions{Caller: events.Caller{User: "ann"}}})
	kept := r.say("kept", "x").Run
	r.awaitDeliveries("ops", 4)
	remaining := func() int {
		all, err := r.client.Deliveries(r.ctx, keel.DeliveryFilter{})
		require.NoError(t, err)
		return len(all)
	}

	erased, err := r.client.Prune(r.ctx, cutoff)
	require.NoError(t, err)
	assert.Zero(t, erased, "retention waits for a delivery")
	store := kv.New(r.bus())
	keeltest.Eventually(t, "the first to have had its three days", func() bool {
		stored, err := store.AllOutgoing(r.ctx, "ops", expired, "")
		require.NoError(t, err)
		stored[0].Deadline = cutoff
		stored[0].Fail("no")
		return store.SaveOutgoing(r.ctx, stored[0]) == nil
	})
	keeltest.Eventually(t, "retention to take the first", func() bool {
		erased, err := r.client.Prune(r.ctx, cutoff)
		return err == nil && erased > 0
	})
	assert.Equal(t, 3, remaining())
	require.NoError(t, r.client.DeleteSession(r.ctx, "default", "deleted"))
	assert.Equal(t, 2, remaining())
	_, err = r.client.EraseUser(r.ctx, "", "ann", keel.EraseOptions{})
	require.NoError(t, err)
	keeltest.Eventually(t, "the connection to come back", func() bool { return r.nc.FlushTimeout(time.Second) == nil })
	left, err := r.client.Deliveries(r.ctx, keel.DeliveryFilter{})
	require.NoError(t, err)
	require.Len(t, left, 1)
	assert.Equal(t, kept, left[0].Run)
}
