package host_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// postResult posts to a result URL, with no credential, and returns the status.
func (r *rig) postResult(url, body string, failure ...string) int {
	request, err := http.NewRequestWithContext(r.ctx, http.MethodPost, url, strings.NewReader(body))
	require.NoError(r.t, err)
	request.Header["Keel-Error"], request.Close = failure, true
	response, err := http.DefaultClient.Do(request)
	require.NoError(r.t, err)
	require.NoError(r.t, response.Body.Close())
	return response.StatusCode
}

func TestAnHTTPJobPostsItsResult(t *testing.T) {
	r := newRig(t, callsAsTold)
	urls := make(chan string, 8)
	builder := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		url := request.Header.Get("Keel-Result-Url")
		switch body, _ := io.ReadAll(request.Body); string(body) {
		case `{"mode":"early"}`:
			assert.Equal(t, http.StatusOK, r.postResult(url, "done at once"))
			w.WriteHeader(http.StatusInternalServerError)
		case `{"mode":"refuse"}`:
			w.WriteHeader(http.StatusBadRequest)
		case `{"mode":"cut"}`:
			urls <- url
			panic(http.ErrAbortHandler)
		default:
			urls <- url
		}
		_, _ = io.WriteString(w, "I was given "+url)
	}))
	defer builder.Close()
	config := oneAgent + fmt.Sprintf("tools:\n  build: {async: true, http: {method: POST, url: %q}}\n", builder.URL)
	h := r.startWith(config, host.Options{HTTP: "127.0.0.1:0", HTTPToken: "s3cret"})

	run := r.prompt(keel.Prompt{Text: "build {}"})
	url := keeltest.Receive(t, "the job", urls)
	assert.True(t, strings.HasPrefix(url, h.HTTPURL()+"/v1/results/"), url)
	waiting := r.awaitUnanswered(1)[0]
	assert.Equal(t, events.KindJob, waiting.Kind)
	assert.InDelta(t, 24, waiting.Expires.Sub(waiting.Since).Hours(), 0.5)
	assert.Empty(t, r.streamsWith(path.Base(url)), "the token is stored nowhere")

	other := r.prompt(keel.Prompt{Text: `build {"mode":"cut"}`})
	otherURL := keeltest.Receive(t, "the other job", urls)
	r.awaitUnanswered(2)
	assert.Equal(t, http.StatusNotFound, r.postResult(url+"x", "guessed"))
	assert.Equal(t, http.StatusNotFound, r.postResult(strings.Replace(url, run, other, 1), "another call's"))
	assert.Equal(t, http.StatusOK, r.postResult(url, "built"+strings.Repeat("\x01", 9<<20)))
	assert.Equal(t, http.StatusConflict, r.postResult(url, "again"))
	assert.True(t, strings.HasPrefix(r.collect(run).Ended().Output, "got built"))
	assert.Equal(t, http.StatusConflict, r.postResult(url, "after the end"))

	assert.Equal(t, http.StatusOK, r.postResult(otherURL, "see the log", "it broke"))
	failed := r.collect(other)
	assert.Equal(t, events.ToolError, statuses(failed)["build"])
	assert.Equal(t, "got it broke\nsee the log", failed.Ended().Output)

	assert.Equal(t, "got done at once", r.say("", `build {"mode":"early"}`).Output)
	assert.Regexp(t, `^got 400 Bad Request\nI was given .*/\[hidden\]$`, r.say("", `build {"mode":"refuse"}`).Output)
}

func TestAPublishedResultOutlastsEveryRuntime(t *testing.T) {
	r := newRig(t, callsAsTold)
	jobs := make(chan nats.Header, 2)
	_, err := r.nc.Subscribe("jobs.scan", func(msg *nats.Msg) {
		jobs <- msg.Header
		assert.NoError(t, msg.Respond(nil))
	})
	require.NoError(t, err)
	config := oneAgent + "tools:\n  scan: {async: true, subject: jobs.scan}\n  brief: {async: true, subject: jobs.scan, timeout: 50ms}\n"
	first := r.startWith(config, host.Options{PublicURL: "https://keel.example/api/"})
	run := r.prompt(keel.Prompt{Text: "scan {}"})
	header := keeltest.Receive(t, "the job", jobs)
	assert.True(t, strings.HasPrefix(header.Get("Keel-Result-Url"), "https://keel.example/api/v1/results/"+run+"/"))
	r.awaitUnanswered(1)
	require.NoError(t, first.Close())

	subject := header.Get("Keel-Result-Subject")
	for _, to := range []string{subject + "x", subject} {
		_, err = r.nc.Request(to, []byte("from "+fmt.Sprint(to == subject)), keeltest.Patience)
		require.NoError(t, err)
	}
	_, err = r.jetStream().Publish(r.ctx, subject, []byte("a second"))
	require.ErrorContains(t, err, "maximum messages per subject", "it could otherwise overtake the first")
	r.start(2, config)
	assert.Equal(t, "got from true", r.collect(run).Ended().Output)
	keeltest.Eventually(t, "the results to be taken", func() bool { return r.stream("KEEL_RESULTS").CachedInfo().State.Msgs == 0 })
	require.NoError(t, r.nc.Publish(subject, []byte("again")))
	keeltest.Eventually(t, "the results to be gone", func() bool {
		state := r.stream("KEEL_RESULTS").CachedInfo().State
		return state.LastSeq == 3 && state.Msgs == 0
	})

	timedOut := r.run(keel.Prompt{Text: "brief {}"})
	if result := keeltest.All[events.ToolResult](timedOut)[0]; !strings.Contains(result.Output, "did not begin") { // A slow machine may not even send it.
		assert.Equal(t, events.ToolUnknown, result.Status)
		assert.Contains(t, result.Output, "no result came within 50ms")
	}
}

func TestAJobIsAnsweredByHandOrCancelled(t *testing.T) {
	r := newRig(t, callsAsTold)
	subjects := make(chan string, 2)
	train := tools.Func("train", "", func(_ context.Context, call tools.Call, _ struct{}) (string, error) {
		subjects <- call.ResultSubject
		return "", nil
	}, tools.Async())
	r.start(1, oneAgent+"tools:\n  build: {async: true, http: {url: 'http://127.0.0.1:1'}}\n", train)

	run := r.prompt(keel.Prompt{Text: "train {}"})
	r.awaitUnanswered(1)
	require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "by hand"}))
	assert.Equal(t, "got by hand", r.collect(run).Ended().Output)
	<-subjects

	run = r.prompt(keel.Prompt{Text: "train {}"})
	r.awaitUnanswered(1)
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	assert.Equal(t, events.ToolUnknown, statuses(r.collect(run))["train"])
	subject := <-subjects
	err := r.client.PostJobResult(r.ctx, run, subject[strings.LastIndexByte(subject, '.')+1:], nil, "")
	require.ErrorIs(t, err, keel.ErrNotWaiting)

	assert.Contains(t, r.say("", "build {}").Output, "--public-url")
	_, err = host.Start(r.ctx, r.inNewFolder().options(oneAgent, host.Options{PublicURL: "keel.example"}))
	require.ErrorContains(t, err, "the public URL must be like")
}

func TestErasingARunTakesItsJobsResults(t *testing.T) {
	r := newRig(t, callsAsTold)
	require.NoError(t, r.startWith(oneAgent, host.Options{}).Close())
	_, err := r.nc.Request(bus.JobResultSubject("r_gone", "token"), []byte("about ann"), keeltest.Patience)
	require.NoError(t, err)
	require.Equal(t, []string{"KEEL_RESULTS"}, r.streamsWith("about ann"))
	require.NoError(t, r.bus().Runs.Erase(r.ctx, "r_gone", 0))
	assert.Empty(t, r.streamsWith("about ann"))
}

func TestATriggeredRunHasNoClientToolsAndSeesNoResultURL(t *testing.T) {
	r := newRig(t, callsAsTold)
	r.writeSkill("audit", `trigger: {type: event, event: jobs.scan, session: '{{ "Keel-Result-Subject" in headers ? "leaked" : "clean" }}'}`, "Note it.")
	r.start(1, strings.Replace(oneAgent, "permissions: {", `permissions: {skills: {allow: ["*"]}, `, 1)+"tools:\n  locate: {client: true}\n")
	ended := r.subscribe("keel.run.default.*.*.run.ended")
	keeltest.Eventually(t, "the trigger to watch", func() bool {
		watched, _ := r.bus().Streams.Captures(r.ctx, "jobs.scan")
		return watched
	})
	require.NoError(t, r.nc.PublishMsg(&nats.Msg{Subject: "jobs.scan", Data: []byte("scan"), Header: nats.Header{"Keel-Result-Subject": {"secret"}}}))
	assert.Equal(t, "clean", ended().Session)
	assert.NotContains(t, r.lastRequest().Tools, "locate")
	r.say("", "hello")
	assert.Contains(t, r.lastRequest().Tools, "locate")
}
