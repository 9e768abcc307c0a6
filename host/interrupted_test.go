package host_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// tap is a connection that shows each write to a function first.
type tap struct {
	net.Conn
	before func(sent []byte) error
}

func (t tap) Dial(network, address string) (conn net.Conn, err error) {
	t.Conn, err = net.Dial(network, address)
	return &t, err
}

func (t tap) Write(sent []byte) (int, error) {
	if err := t.before(sent); err != nil {
		return 0, err
	}
	return t.Conn.Write(sent)
}

// tapped returns a client that calls before ahead of each request that has some text. An error keeps it from being sent.
func (r *rig) tapped(marker string, before func() error) *keel.Client {
	nc, err := nats.Connect(r.server.URL, nats.NoReconnect(), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
		nats.SetCustomDialer(tap{before: func(sent []byte) error {
			if !bytes.Contains(sent, []byte(marker)) {
				return nil
			}
			return before()
		}}))
	require.NoError(r.t, err)
	r.t.Cleanup(nc.Close)
	client, err := keel.New(nc)
	require.NoError(r.t, err)
	return client
}

// withNoPlaceFree starts a worker, and once each session has a turn, keeps any other run from starting.
func (r *rig) withNoPlaceFree(sessions ...string) {
	held := make(chan struct{})
	r.start(1, oneAgent+"    max_running: 1\n", tool("hold", func(ctx context.Context, _ tools.Call) (string, error) {
		close(held)
		<-ctx.Done()
		return "", nil
	}))
	for _, session := range sessions {
		r.run(keel.Prompt{Session: session, Text: "SECRET"})
	}
	holder := r.prompt(keel.Prompt{Text: "hold"})
	keeltest.Receive(r.t, "the place to be taken", held)
	r.t.Cleanup(func() { assert.NoError(r.t, r.client.Cancel(context.Background(), holder, events.CancelRequested{})) })
}

func callingHold(req keeltest.Request, reply *keeltest.Reply) {
	if req.Prompt() == "hold" {
		reply.Call("hold", "{}")
	} else {
		reply.Say("ok")
	}
}

func TestAPromptEndsWhereverItFallsInADelete(t *testing.T) {
	r := newRig(t, callingHold)
	moments := map[string]string{
		"a": "GET.KEEL_RUNS", "b": "GET.KEEL_PROMPTS", "c": "KEEL_TASKS", "d": "PUB $KV.KEEL_SESSIONS",
		"e": "PURGE.KEEL_TICKETS", "f": "PURGE.KEEL_RUNS", "g": "PURGE.KV_KEEL_SESSIONS",
	}
	r.withNoPlaceFree(slices.Collect(maps.Keys(moments))...)
	for session, moment := range moments {
		racing := keel.Prompt{Session: session, ID: "racing", Text: "racing"}
		run := events.RefOf(keel.DefaultAgent, session, racing.ID).Run
		ends, err := r.nc.SubscribeSync("keel.run.*.*." + run + ".run.ended")
		require.NoError(t, err)
		client := r.tapped(moment, sync.OnceValue(func() error {
			_, err := r.client.Prompt(r.ctx, "", racing)
			return err
		}))
		require.NoError(t, client.DeleteSession(r.ctx, "", session))

		if err := r.client.Cancel(r.ctx, run, events.CancelRequested{}); err != nil {
			require.ErrorIs(t, err, keel.ErrUnknownRun)
			require.NoError(t, r.nc.Flush())
			ended, _, _ := ends.Pending()
			require.Equal(t, 1, ended, "the prompt at %s was erased with no end", moment)
		}
		_, err = ends.NextMsgWithContext(r.ctx)
		require.NoError(t, err)
	}
	assert.Empty(t, r.traces("SECRET"))
}

func TestADeleteGivesUpIfPromptsKeepComing(t *testing.T) {
	r := newRig(t, callingHold)
	r.withNoPlaceFree("s")
	sent := 0
	client := r.tapped(`"$KV.KEEL_SESSIONS.default.s.head"`, func() error {
		sent++
		_, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: "s", Text: fmt.Sprint(sent)})
		return err
	})
	assert.ErrorIs(t, client.DeleteSession(r.ctx, "", "s"), keel.ErrBusy)
	assert.Len(t, r.runs(keel.Filter{Session: "s", Status: events.StatusCancelled}), sent)
}

func TestAForkThatIsCutShortCanBeMadeAgain(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	first := r.run(keel.Prompt{Session: "s", Text: "earlier"})[0].Run
	run := r.run(keel.Prompt{Session: "s", Text: "forked"})[0].Run
	for _, moment := range []string{".turn.", ".head", ".order.", "PUB keel.prompt."} {
		fork := keel.Fork{At: 1, Session: fmt.Sprint("f", len(moment))}
		if strings.HasPrefix(moment, ".") {
			moment = "PUB $KV.KEEL_SESSIONS.default." + fork.Session + moment
		}
		ctx, kill := context.WithCancel(r.ctx)
		_, err := r.tapped(moment, func() error { kill(); return net.ErrClosed }).Fork(ctx, run, fork)
		require.Error(t, err)

		r.fork(run, fork)
		assert.Equal(t, []string{"earlier", "earlier", "forked"}, texts(r.lastRequest().Messages))
		_, err = r.client.Fork(r.ctx, run, fork)
		assert.ErrorIs(t, err, keel.ErrSessionExists)
	}

	require.NoError(t, h.Close())
	for _, want := range []error{nil, keel.ErrSessionExists} {
		_, err := r.client.Fork(r.ctx, first, keel.Fork{At: 1, Session: "queued"})
		assert.ErrorIs(t, err, want)
	}
}
