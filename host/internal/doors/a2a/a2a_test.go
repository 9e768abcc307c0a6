package a2a_test

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"iter"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aclient"
	"github.com/a2aproject/a2a-go/v2/a2aclient/agentcard"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestMain(m *testing.M) { os.Exit(keeltest.Main(m)) }

type data = map[string]any

type bearer string

func (key bearer) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Close = true // A connection would not outlast a restart.
	req.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultTransport.RoundTrip(req)
}

// peer is another agent, which uses the SDK's client.
type peer struct {
	*a2aclient.Client
	t *testing.T
}

func connect(t *testing.T, r *doortest.Rig, agent, key string) peer {
	card, err := agentcard.DefaultResolver.Resolve(t.Context(), r.URL+"/a2a/"+agent)
	require.NoError(t, err)
	client, err := a2aclient.NewFromCard(t.Context(), card, a2aclient.WithJSONRPCTransport(&http.Client{Transport: bearer(key)}))
	require.NoError(t, err)
	return peer{client, t}
}

func message(parts ...*a2a.Part) *a2a.SendMessageRequest {
	return &a2a.SendMessageRequest{Message: &a2a.Message{ID: rand.Text(), Role: a2a.MessageRoleUser, Parts: parts}}
}

func says(words string) *a2a.SendMessageRequest { return message(a2a.NewTextPart(words)) }

func to(task a2a.TaskInfoProvider, req *a2a.SendMessageRequest) *a2a.SendMessageRequest {
	req.Message.TaskID = task.TaskInfo().TaskID
	return req
}

func (p peer) send(req *a2a.SendMessageRequest) *a2a.Task {
	p.t.Helper()
	result, err := p.SendMessage(keeltest.Context(p.t), req)
	require.NoError(p.t, err)
	return result.(*a2a.Task)
}

func (p peer) refused(req *a2a.SendMessageRequest) error {
	_, err := p.SendMessage(keeltest.Context(p.t), req)
	return err
}

func asJSON(t *testing.T, value any) gjson.Result {
	encoded, err := json.Marshal(value)
	require.NoError(t, err)
	assert.NotContains(t, string(encoded), "HIDDEN")
	return gjson.ParseBytes(encoded)
}

// outcome returns a task's state and the text of its answer.
func outcome(t *testing.T, task *a2a.Task) string {
	return string(task.Status.State) + " " + asJSON(t, task).Get("artifacts.0.parts.0.text").Str
}

func waitID(t *testing.T, task *a2a.Task) string {
	return asJSON(t, task).Get("status.message.parts.1.data.id").Str
}

// view is a stream, and what a client has made of it so far.
type view struct {
	t    *testing.T
	next func() (a2a.Event, error, bool)
	task *a2a.Task
	// text is the artifact, and notes the text of each status message.
	text, notes string
	state       a2a.TaskState
	lastChunk   bool
}

func watch(t *testing.T, stream iter.Seq2[a2a.Event, error]) *view {
	next, stop := iter.Pull2(stream)
	t.Cleanup(stop)
	return &view{t: t, next: next}
}

// until reads until done holds or the stream ends, and returns its error.
func (v *view) until(done func() bool) error {
	for !done() {
		event, err, more := v.next()
		if err != nil || !more {
			return err
		}
		fields := asJSON(v.t, event)
		switch event := event.(type) {
		case *a2a.Task:
			v.task, v.state, v.text = event, event.Status.State, fields.Get("artifacts.0.parts.0.text").Str
		case *a2a.TaskStatusUpdateEvent:
			v.state, v.notes = event.Status.State, v.notes+fields.Get("status.message.parts.0.text").Str
		case *a2a.TaskArtifactUpdateEvent:
			if !event.Append {
				v.text = ""
			}
			v.text, v.lastChunk = v.text+event.Artifact.Parts[0].Text(), event.LastChunk
		}
	}
	return nil
}

func (v *view) untilText(want string) *view {
	v.t.Helper()
	require.NoError(v.t, v.until(func() bool { return v.text == want }))
	require.Equal(v.t, want, v.text)
	return v
}

func (v *view) toTheEnd() error { return v.until(func() bool { return false }) }

func (v *view) outcome() string {
	v.t.Helper()
	require.NoError(v.t, v.toTheEnd())
	return string(v.state) + " " + v.text
}

func TestMessagesAndTasks(t *testing.T) {
	t.Parallel()
	r, ctx := doortest.New(t, doortest.Options{Config: "  writer: {model: main/m, description: Writes well.}\n"}), keeltest.Context(t)
	key := r.Key(events.CallerUser, "ann")
	ann := connect(t, r, "default", key)

	hello := says("hello there")
	first := ann.send(hello)
	assert.Equal(t, "TASK_STATE_COMPLETED hello there", outcome(t, first))
	assert.Positive(t, asJSON(t, first).Get("metadata.keel/usage.output").Int())
	assert.Equal(t, first, ann.send(hello), "a repeat")
	assert.Equal(t, "TASK_STATE_COMPLETED hello there", watch(t, ann.SendStreamingMessage(ctx, hello)).outcome())

	next := message(a2a.NewTextPart("read"), a2a.NewDataPart(data{"n": 1}), &a2a.Part{Content: a2a.Raw("my notes"), Filename: "a.txt", MediaType: "text/plain"})
	next.Message.ContextID = first.ContextID
	second := ann.send(next)
	requests := r.Model.Requests()
	require.Len(t, requests, 2)
	assert.Len(t, requests[1].Messages, 3)
	assert.Regexp(t, `(?s)\{"n":1\}.*my notes|my notes.*\{"n":1\}`, requests[1].Prompt())

	structured := says(`{"a":1}`)
	structured.Metadata = data{"keel/output_schema": data{"type": "object"}}
	assert.EqualValues(t, 1, asJSON(t, ann.send(structured)).Get("artifacts.0.parts.1.data.a").Int())
	assert.Equal(t, "TASK_STATE_FAILED ", outcome(t, ann.send(says("fail"))))

	t.Run("lists", func(t *testing.T) {
		list := &a2a.ListTasksRequest{ContextID: first.ContextID, PageSize: 1}
		for _, want := range []*a2a.Task{second, first} {
			page, err := ann.ListTasks(ctx, list)
			require.NoError(t, err)
			require.Len(t, page.Tasks, 1)
			assert.Equal(t, []any{want.ID, 2, 0}, []any{page.Tasks[0].ID, page.TotalSize, len(page.Tasks[0].Artifacts)})
			list.PageToken = page.NextPageToken
		}
		assert.Empty(t, list.PageToken)
		for want, list := range map[int]*a2a.ListTasksRequest{
			1: {Status: a2a.TaskStateFailed}, 0: {StatusTimestampAfter: new(time.Now().Add(time.Hour))}, 4: {StatusTimestampAfter: first.Status.Timestamp},
		} {
			page, err := ann.ListTasks(ctx, list)
			require.NoError(t, err)
			assert.Equal(t, []int{want, want}, []int{page.TotalSize, len(page.Tasks)})
		}
	})
	t.Run("cards", func(t *testing.T) {
		public, err := agentcard.DefaultResolver.Resolve(ctx, r.URL+"/a2a/writer")
		require.NoError(t, err)
		assert.NotContains(t, public.Description, "Writes well.")
		extended, err := connect(t, r, "writer", key).GetExtendedAgentCard(ctx, &a2a.GetExtendedAgentCardRequest{})
		require.NoError(t, err)
		assert.Equal(t, "Writes well.", extended.Description)
	})
	t.Run("refusals", func(t *testing.T) {
		for _, other := range []peer{connect(t, r, "default", r.Key(events.CallerUser, "bob")), connect(t, r, "writer", key)} {
			_, err := other.GetTask(ctx, &a2a.GetTaskRequest{ID: first.ID})
			assert.ErrorIs(t, err, a2a.ErrTaskNotFound)
		}
		_, err := ann.CancelTask(ctx, &a2a.CancelTaskRequest{ID: first.ID})
		assert.ErrorIs(t, err, a2a.ErrTaskNotCancelable)
		assert.ErrorIs(t, watch(t, ann.SubscribeToTask(ctx, &a2a.SubscribeToTaskRequest{ID: first.ID})).toTheEnd(), a2a.ErrUnsupportedOperation)
		assert.ErrorIs(t, ann.refused(to(first, says("more"))), a2a.ErrUnsupportedOperation)
		assert.ErrorIs(t, ann.refused(message()), a2a.ErrInvalidParams)
		assert.ErrorContains(t, ann.refused(message(a2a.NewFileURLPart(a2a.URL(r.URL), "text/plain"))), "fetches no URL")
		assert.ErrorContains(t, connect(t, r, "nobody", key).refused(says("hi")), "no agent")
		assert.ErrorIs(t, connect(t, r, "default", r.Key(events.CallerViewer, "vic")).refused(says("hi")), a2a.ErrUnauthorized)
		pushed := says("hi")
		pushed.Config = &a2a.SendMessageConfig{PushConfig: &a2a.PushConfig{URL: r.URL}}
		assert.ErrorIs(t, ann.refused(pushed), a2a.ErrPushNotificationNotSupported)

		for bearer, want := range map[string]int64{key: -32009, "wrong": -31401} {
			body, err := io.ReadAll(r.Send(bearer, "POST /a2a/default", `{"jsonrpc": "2.0", "id": 1, "method": "message/send"}`).Body)
			require.NoError(t, err)
			assert.Equal(t, want, gjson.GetBytes(body, "error.code").Int())
		}
	})
}

func TestStreams(t *testing.T) {
	t.Parallel()
	r, ctx := doortest.New(t), keeltest.Context(t)
	ann := connect(t, r, "default", r.Key(events.CallerUser, "ann"))
	stream := func(words string) *view { return watch(t, ann.SendStreamingMessage(ctx, says(words))) }
	subscribe := func(v *view) *view {
		return watch(t, ann.SubscribeToTask(ctx, &a2a.SubscribeToTaskRequest{ID: v.task.ID}))
	}

	thinking := stream("think")
	assert.Equal(t, "TASK_STATE_COMPLETED Thought.", thinking.outcome())
	assert.Equal(t, "Hmm.", thinking.notes)
	assert.True(t, thinking.lastChunk)

	long := stream("long")
	assert.Equal(t, "TASK_STATE_FAILED Too", long.outcome())
	assert.Contains(t, long.notes, "cut off")

	doomed := stream("hang").untilText("Wait")
	cancelled, err := ann.CancelTask(ctx, &a2a.CancelTaskRequest{ID: doomed.task.ID})
	require.NoError(t, err)
	assert.Contains(t, []a2a.TaskState{a2a.TaskStateCanceled, a2a.TaskStateWorking}, cancelled.Status.State)
	assert.Contains(t, doomed.outcome(), "TASK_STATE_CANCELED")

	cut := stream("hang").untilText("Wait")
	r.Restart()
	assert.ErrorContains(t, cut.toTheEnd(), "stopping")
	resumed := subscribe(cut).untilText("Wait")

	flaky := stream("flake").untilText("Wrong")
	late := subscribe(flaky).untilText("Wrong")
	r.Release()
	assert.Equal(t, "TASK_STATE_COMPLETED Wait no more.", resumed.outcome())
	for _, v := range []*view{flaky, late} {
		assert.Equal(t, "TASK_STATE_COMPLETED Right.", v.untilText("").outcome(), "void text is taken back at once")
	}
}

func TestApprovalsQuestionsAndClientTools(t *testing.T) {
	t.Parallel()
	var r *doortest.Rig
	r = doortest.New(t, doortest.Options{Model: func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "ask twice" && len(req.Messages) < 5 {
			reply.Call("ask_user", `{"question": "Sure?"}`)
		} else {
			r.Obey(req, reply)
		}
	}})
	ctx := keeltest.Context(t)
	ann, pat := connect(t, r, "default", r.Key(events.CallerUser, "ann")), connect(t, r, "default", r.Key(events.CallerApprover, "pat"))
	approve := func(task *a2a.Task, approved bool) *a2a.SendMessageRequest {
		return to(task, message(a2a.NewDataPart(data{"id": waitID(t, task), "approved": approved})))
	}
	const done = "TASK_STATE_COMPLETED Done."

	refund := ann.send(says("call refund"))
	assert.Equal(t, a2a.TaskStateAuthRequired, refund.Status.State)
	assert.ErrorIs(t, ann.refused(approve(refund, true)), a2a.ErrUnauthorized)
	assert.ErrorIs(t, pat.refused(to(refund, says("yes, approved"))), a2a.ErrInvalidParams, "text never approves")
	page, err := ann.ListTasks(ctx, &a2a.ListTasksRequest{Status: a2a.TaskStateInputRequired})
	require.NoError(t, err)
	assert.Zero(t, page.TotalSize)
	assert.Zero(t, r.Effects.Load())
	watcher := watch(t, ann.SubscribeToTask(ctx, &a2a.SubscribeToTaskRequest{ID: refund.ID}))
	require.NoError(t, watcher.until(func() bool { return watcher.task != nil }))
	for range 2 {
		_, err := pat.SendMessage(ctx, approve(refund, true))
		require.NoError(t, err)
	}
	assert.Equal(t, done, watcher.outcome())
	assert.Equal(t, "acme/pat", keeltest.All[events.ApprovalResolved](r.Finish(string(refund.ID)))[0].By)

	delegating := says("delegate call close")
	assert.Equal(t, "TASK_STATE_INPUT_REQUIRED ", watch(t, ann.SendStreamingMessage(ctx, delegating)).outcome())
	assert.Equal(t, done, watch(t, ann.SendStreamingMessage(ctx, approve(ann.send(delegating), false))).outcome())
	assert.EqualValues(t, 1, r.Effects.Load())

	asked := ann.send(says("ask twice"))
	yes := to(asked, says("yes"))
	askedAgain := ann.send(yes)
	assert.NotEqual(t, waitID(t, asked), waitID(t, askedAgain))
	assert.Equal(t, waitID(t, askedAgain), waitID(t, ann.send(yes)), "a repeat does not answer the next question")
	require.NoError(t, r.Client.Answer(ctx, string(asked.ID), keel.Reply{ID: yes.Message.ID, Output: "a copy"}))
	assert.Equal(t, done, outcome(t, ann.send(to(asked, says("quite")))))
	assert.Equal(t, done, outcome(t, ann.send(yes)))
	assert.Equal(t, "quite", keeltest.All[events.AnswerGiven](r.Finish(string(asked.ID)))[1].Output)

	assert.Equal(t, done, outcome(t, ann.send(to(ann.send(says("delegate call ask_user")), says("blue")))))

	own := says("call weigh")
	own.Metadata = data{"keel/client_tools": []data{{"name": "weigh", "parameters": data{"type": "object"}}}}
	weighing := ann.send(own)
	assert.Equal(t, "client_tool", asJSON(t, weighing).Get("status.message.parts.1.data.kind").Str)
	assert.Equal(t, done, outcome(t, ann.send(to(weighing, message(a2a.NewDataPart(data{"id": waitID(t, weighing), "output": data{"kg": 2}}))))))
	assert.JSONEq(t, `{"kg": 2}`, keeltest.All[events.AnswerGiven](r.Finish(string(weighing.ID)))[0].Output)
}

func TestTheJavaScriptSDK(t *testing.T) {
	keeltest.NeedsNode(t)
	t.Parallel()
	r := doortest.New(t)
	assert.Equal(t, "ok\n", keeltest.Output(t, keeltest.Node(t, "testdata/client.mjs", r.URL+"/a2a/default/", r.Key(events.CallerUser, "ann"))))
	assert.EqualValues(t, 1, r.Effects.Load())
}
