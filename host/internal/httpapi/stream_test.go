package httpapi_test

import (
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

func eventsOf(run string) string { return "/v1/runs/" + run + "/events" }

func logOf(messages []message) (log keeltest.Log) {
	for _, m := range messages {
		log = append(log, m.event)
	}
	return log
}

func TestAStreamResumesFromEveryMessage(t *testing.T) {
	next := make(chan struct{})
	r := newRig(t, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) {
		for _, piece := range []string{"one\n\n", "data: two\r", "three"} {
			reply.Text(piece)
			<-next
		}
		reply.Finish("stop")
	})
	run := r.prompt("count")
	// Each connection takes one chunk, while the model is still at work.
	var all []message
	for last := ""; len(keeltest.All[events.LLMChunk](logOf(all))) < 3; last = all[len(all)-1].id {
		s := r.stream(eventsOf(run), "Last-Event-ID", last)
		all = append(all, s.until(events.TypeLLMChunk)...)
		require.NoError(t, s.Close())
		next <- struct{}{}
	}
	all = append(all, r.stream(eventsOf(run)+"?after="+all[len(all)-1].id).rest()...)
	require.Equal(t, r.finish(run), logOf(all))

	r.restart()
	for i, m := range all[:len(all)-1] {
		assert.Equal(t, all[i+1:], r.stream(eventsOf(run), "Last-Event-ID", m.id).rest(), "after %s", m.id)
	}
	r.do(204, "GET "+eventsOf(run), "", "Last-Event-ID", all[len(all)-1].id)
	r.do(204, "GET "+eventsOf(run), "", "Last-Event-ID", run+"-"+all[len(all)-1].id)
	r.refused(400, "00000003", "GET "+eventsOf(run), "", "Last-Event-ID", "r_other-00000001")

	some := r.stream(eventsOf(run) + "?types=llm.chunk,step.*").rest()
	require.Len(t, some, 5)
	r.do(204, "GET "+eventsOf(run)+"?types=llm.chunk,step.*", "", "Last-Event-ID", some[4].id)
	r.do(204, "GET "+eventsOf(run)+"?types=tool.*", "")
}

func TestAStreamGoesOnAcrossARestartMidAnswer(t *testing.T) {
	var calls atomic.Int32
	r := newRig(t, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text("Hel")
		if calls.Add(1) == 1 {
			<-reply.Done()
			return
		}
		reply.Say("lo")
	})
	run := r.prompt("hi")
	s := r.stream(eventsOf(run))
	all := s.until(events.TypeLLMChunk)
	r.restart()
	all = append(all, s.rest()...)
	log := logOf(append(all, r.stream(eventsOf(run), "Last-Event-ID", all[len(all)-1].id).rest()...))
	require.NoError(t, log.Check())
	assert.Len(t, keeltest.All[events.LLMRetry](log), 1)
	assert.Equal(t, "Hello", log.Ended().Output)
}

func TestACallsArgumentsStreamAcrossAResumeAndARetry(t *testing.T) {
	var attempts atomic.Int32
	next := make(chan struct{})
	r := newRig(t, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) {
		if attempts.Add(1) == 1 {
			reply.Arguments("write_file", `{"path":"lost`)
			<-reply.Done()
			return
		}
		reply.Text("Writing.")
		reply.Arguments("write_file", "{\n\n\"path\":")
		<-next
		reply.Arguments("write_file", `"é.txt"}`)
		reply.Finish("content_filter") // It ends the run, and runs no call.
	})
	run := r.prompt("write")
	var all []message
	// Each connection takes one chunk, and the next resumes after it.
	takeChunk := func(after string) string {
		s := r.stream(eventsOf(run), "Last-Event-ID", after)
		all = append(all, s.until(events.TypeLLMChunk)...)
		require.NoError(t, s.Close())
		return all[len(all)-1].id
	}
	last := takeChunk("")
	r.restart()
	last = takeChunk(takeChunk(last))
	close(next)
	log := logOf(append(all, r.stream(eventsOf(run), "Last-Event-ID", last).rest()...))
	require.NoError(t, log.Check())

	text, arguments := "", map[int]string{}
	for _, chunk := range keeltest.All[events.LLMChunk](log) {
		text += chunk.Text
		if chunk.ToolCall != nil {
			assert.Equal(t, "write_file", chunk.ToolCall.Name)
			arguments[chunk.Attempt] += chunk.ToolCall.Arguments
		}
	}
	assert.Equal(t, map[int]string{1: `{"path":"lost`, 2: "{\n\n\"path\":\"é.txt\"}"}, arguments)
	assert.Equal(t, "Writing.", text, "a client that reads only text gets no arguments")
	assert.Len(t, keeltest.All[events.LLMRetry](log), 1)
}

func TestAStalledReaderHoldsUpNobody(t *testing.T) {
	const size = 6 << 20 // It is sent three times, which no socket's buffers hold.
	begin := make(chan struct{})
	r := newRig(t, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) {
		<-begin
		for range size >> 16 {
			reply.Text(strings.Repeat("x", 1<<16))
		}
		reply.Finish("stop")
	})
	run := r.prompt("go")
	late, _ := r.stream(eventsOf(run)), r.stream(eventsOf(run))
	close(begin)
	require.Len(t, r.stream(eventsOf(run)+"?types=step.end").rest(), 1)

	log, streamed := logOf(late.rest()), 0
	require.NoError(t, log.Check())
	for _, chunk := range keeltest.All[events.LLMChunk](log) {
		streamed += len(chunk.Text)
	}
	assert.Equal(t, size, streamed)

	closed := make(chan error)
	go func() { closed <- r.host.Close() }()
	require.NoError(t, keeltest.Receive(t, "the host to close, with a reader that never reads", closed))
}

func TestTheFeedHasEveryRunsLoggedEvents(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.finish(r.prompt("before"))
	feed, ends := r.stream("/v1/events"), r.stream("/v1/events?types=run.ended")
	for range 2 {
		run := r.prompt("a b c")
		log := logOf(feed.until(events.TypeRunEnded))
		require.NoError(t, log.Check())
		assert.Equal(t, run, log[0].Run)
		assert.Empty(t, keeltest.All[events.LLMChunk](log))
		assert.Equal(t, log[len(log)-1:], logOf(ends.until(events.TypeRunEnded)))
	}
	require.NoError(t, r.host.Close())
	assert.Empty(t, feed.rest())
}

func TestAQuietStreamIsKeptAlive(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	b, err := bus.New(r.host.Conn())
	require.NoError(t, err)
	callers := auth.NewAuthenticator(auth.Options{Client: r.host.Client(), Store: kv.New(b), Logger: r.opts.Logger})
	api := httpapi.New(httpapi.Options{Client: r.host.Client(), Auth: callers, KeepAlive: time.Millisecond})
	server := httptest.NewUnstartedServer(api)
	server.Config.WriteTimeout = 20 * time.Millisecond
	server.Start()
	defer server.Close()
	defer api.EndStreams()
	r.url = server.URL
	s := r.stream("/v1/events")
	for range 100 { // They outlast the server's timeout.
		line, err := s.lines.ReadString('\n')
		require.NoError(t, err)
		require.Contains(t, []string{": keep-alive\n", "\n"}, line)
	}
}
