package host_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func TestCancelStopsTheModelCallAndPassesOverAQueuedRun(t *testing.T) {
	hungUp := make(chan struct{})
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() != "long" {
			echo(req, reply)
			return
		}
		reply.Text("once upon")
		<-reply.Done()
		close(hungUp)
	})
	r.start(2, oneAgent)
	running := r.prompt(keel.Prompt{Text: "long", Session: "s"})
	queued := r.prompt(keel.Prompt{Text: "never", Session: "s"})
	last := r.prompt(keel.Prompt{Text: "last", Session: "s"})
	keeltest.Await[events.LLMChunk](t, r.follow(running))
	assert.Equal(t, "free", r.ask("default.other", "free").Output, "a busy session holds up no other")

	var listed []events.Status
	for _, run := range r.runs(keel.Filter{Session: "s"}) {
		listed = append(listed, run.Status)
	}
	assert.ElementsMatch(t, []events.Status{"queued", "queued", "running"}, listed)
	for _, err := range r.client.Replay(r.ctx, queued) {
		assert.Fail(t, "a queued run has no events, and is no error", err)
	}

	why := events.CancelRequested{By: "ann", Reason: "typo"}
	require.NoError(t, r.client.Cancel(r.ctx, queued, why))
	log := r.collect(queued)
	assert.Equal(t, []string{"run.started", "cancel.requested", "run.ended"}, log.Types())
	assert.Equal(t, why, log[1].Data)

	reply, err := r.nc.Request("keel.control.other."+running+".cancel", nil, keeltest.Patience)
	require.NoError(t, err)
	assert.Contains(t, string(reply.Data), "no such run", "the subject's agent must be the run's")
	reply, err = r.nc.Request("keel.control.default."+running+".cancel", nil, keeltest.Patience)
	require.NoError(t, err)
	assert.JSONEq(t, `{"run":"`+running+`","ok":true}`, string(reply.Data))
	keeltest.Receive(t, "the HTTP request to end", hungUp)
	assert.Equal(t, events.StatusCancelled, r.collect(running).Ended().Status)

	r.collect(last)
	assert.Equal(t, []string{"long", "last"}, texts(r.model.Requests()[2].Messages))
	require.NoError(t, r.client.Cancel(r.ctx, running, why), "a second cancel agrees with the first")
	require.ErrorIs(t, r.client.Cancel(r.ctx, last, why), keel.ErrEnded)
	require.ErrorIs(t, r.client.Cancel(r.ctx, "r_nope", why), keel.ErrUnknownRun)
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusCancelled}), 2)
	assert.Empty(t, r.runs(keel.Filter{Since: time.Now()}))
}

// blocking returns a tool that waits for release or for its context, and tells of both.
func blocking(name string, release <-chan struct{}, told chan<- string, opts ...tools.Option) tools.Tool {
	return tool(name, func(ctx context.Context, _ tools.Call) (string, error) {
		told <- "began"
		select {
		case <-release:
			return "released", nil
		case <-ctx.Done():
			told <- "stopped"
			return "", ctx.Err()
		}
	}, opts...)
}

func TestCancelStopsToolsAndLeavesAValidHistory(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "go" {
			reply.Call("pay", "{}", "look", "{}")
		} else {
			echo(req, reply)
		}
	})
	told := make(chan string, 4)
	r.start(2, oneAgent, blocking("pay", nil, told), blocking("look", nil, told, tools.Idempotent()))
	run := r.prompt(keel.Prompt{Text: "go", Session: "s"})
	for _, want := range []string{"began", "began", "stopped", "stopped"} {
		if want == "stopped" {
			require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
		}
		assert.Equal(t, want, keeltest.Receive(t, "a tool", told))
	}
	assert.Equal(t, map[string]events.ToolStatus{"pay": "unknown", "look": "error"}, statuses(r.collect(run)))
	assert.Equal(t, "next", r.ask("default.s", "next").Output)
}

func TestCloseFinishesWhatCannotRunAgainAndHandsBackTheRest(t *testing.T) {
	r := newRig(t, calling("pay", "{}", "look", "{}"))
	told, release := make(chan string, 8), make(chan struct{})
	both := []tools.Tool{blocking("pay", release, told), blocking("look", release, told, tools.Idempotent())}
	first := r.startWith(oneAgent, host.Options{Tools: both})
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Receive(t, "one tool", told)
	keeltest.Receive(t, "the other", told)

	closed := make(chan error)
	go func() { closed <- first.Close() }()
	assert.Equal(t, "stopped", keeltest.Receive(t, "the idempotent tool", told))
	close(release)
	require.NoError(t, keeltest.Receive(t, "Close", closed))

	r.start(1, oneAgent, both...)
	assert.Equal(t, "released|released", r.collect(run).Ended().Output)
	assert.Len(t, told, 1, "only the idempotent tool began again")
}
