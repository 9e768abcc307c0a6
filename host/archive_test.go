package host_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

// sealAtOnce ends a config.
const sealAtOnce = "seal_after: 50ms\n"

func (r *rig) awaitSealed() {
	r.t.Helper()
	keeltest.AwaitSealed(r.t, r.nc)
}

func (r *rig) records() uint64 { return r.stream(bus.ArchiveStream).CachedInfo().State.Msgs }

// onEmbeddedAndCluster runs a test with a host that embeds its server, and with hosts on three servers.
func onEmbeddedAndCluster(t *testing.T, handle func(keeltest.Request, *keeltest.Reply), test func(*testing.T, *rig)) {
	t.Parallel()
	t.Run("embedded", func(t *testing.T) { test(t, newRig(t, handle)) })
	t.Run("three servers", func(t *testing.T) {
		t.Parallel()
		test(t, newRigOn(t, keeltest.Cluster(t), handle))
	})
}

func TestEndedRunsAreTheSameOnceSealed(t *testing.T) {
	onEmbeddedAndCluster(t, callsOrListsPrompts, func(t *testing.T, r *rig) {
		var calls atomic.Int32
		opts := host.Options{Tools: countingTool("count", &calls)}
		hosts := []*host.Host{r.startWith(withHelper, opts), r.startWith(withHelper, opts)}
		once := keel.Prompt{ID: "once", Text: "count {}"}
		first, err := r.client.Ask(r.ctx, "", once)
		require.NoError(t, err)
		r.say("talk", "one")
		keeltest.Eventually(t, "the snapshot", func() bool { return r.client.Snapshot(r.ctx, "", "talk", "early") == nil })
		large := r.say("talk", strings.Repeat("long ", 56_000))
		r.say("", `agent__helper {"task":"help"}`)
		r.awaitEmptyInbox()
		view := func() []any {
			var export bytes.Buffer
			require.NoError(t, r.client.ExportSession(r.ctx, &export, "", "talk"))
			var exported struct{ Turns json.RawMessage }
			require.NoError(t, json.Unmarshal(export.Bytes(), &exported))
			sessions, err := keeltest.Items(r.client.Sessions(r.ctx, ""))
			require.NoError(t, err)
			return []any{r.collect(first.Run), r.record(large.Run), r.runs(keel.Filter{}), r.session("talk"), sessions, exported}
		}
		before := view()

		r.write("keel.yaml", strings.ReplaceAll(withHelper, "$MODEL", r.model.URL)+sealAtOnce)
		r.awaitSealed()
		assert.Equal(t, before, view())
		assert.Positive(t, r.scrape(hosts[0])["keel_archive_bytes"])
		for _, h := range hosts {
			require.NoError(t, h.Close())
		}
		assert.Equal(t, before, view(), "with no runtime")
		verified.AllRuns(t, r.client)

		r.start(2, withHelper+sealAtOnce, opts.Tools...)
		asked := len(r.model.Requests())
		assert.Equal(t, first, r.ask("default", `{"id":"once","text":"count {}"}`))
		assert.Equal(t, first.Run, r.prompt(once))
		r.awaitEmptyInbox()
		assert.Len(t, r.model.Requests(), asked, "a repeated id does not run")
		assert.EqualValues(t, 1, calls.Load())

		assert.Equal(t, first.Output, r.fork(first.Run, keel.Fork{At: 2}).Ended().Output)
		assert.Regexp(t, "^one,long .*,three$", r.say("talk", "three").Output)
		r.awaitSealed()
		require.NoError(t, r.client.Restore(r.ctx, "", "talk", "early"))
		assert.Equal(t, "one,again", r.say("talk", "again").Output)
	})
}

func TestASealedRunIsRetried(t *testing.T) {
	var down atomic.Bool
	var paid atomic.Int32
	r := newRig(t, paying(&down))
	r.start(1, oneAgent+sealAtOnce, payments(&paid))
	down.Store(true)
	failed := r.say("s", "pay")
	require.Equal(t, events.StatusError, failed.Status)
	r.awaitSealed()
	down.Store(false)
	assert.Equal(t, "paid <1>|paid <2>", r.retry(failed.Run).Ended().Output)
}

func TestRunsGoOnThatWereSealedWhileTheyWaited(t *testing.T) {
	onEmbeddedAndCluster(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if strings.Contains(req.Prompt(), "{") {
			callsFromPrompt(req, reply)
		} else {
			echo(req, reply)
		}
	}, func(t *testing.T, r *rig) {
		var paid atomic.Int32
		config := strings.Replace(withHelper, "helper: {model: main/m}", `helper: {model: main/m, approve: [pay], permissions: {tools: {allow: [pay]}}}`, 1) + sealAtOnce
		first := r.startWith(config, host.Options{Tools: countingTool("pay", &paid)})
		asking := r.prompt(keel.Prompt{Text: "pay {}", Session: "s"})
		behind := r.prompt(keel.Prompt{Text: "next", Session: "s"})
		parent := r.prompt(keel.Prompt{Text: `agent__helper {"task":"pay {}"}`})
		cancelled := r.prompt(keel.Prompt{Text: `sleep {"ms":3600000}`})
		sleeping := r.prompt(keel.Prompt{Text: `sleep {"ms":9000}`})
		r.awaitApprovals(2)
		r.awaitSealed()
		require.NoError(t, first.Close())

		r.start(2, config, countingTool("pay", &paid)...)
		for _, waiting := range r.awaitApprovals(2) {
			require.NoError(t, r.client.Approve(r.ctx, waiting.Run, keel.Verdict{}))
		}
		require.NoError(t, r.client.Cancel(r.ctx, cancelled, events.CancelRequested{}))
		for _, run := range []string{asking, behind, parent, sleeping} {
			assert.Equal(t, events.StatusCompleted, r.collect(run).Ended().Status)
		}
		assert.Equal(t, events.StatusCancelled, r.collect(cancelled).Ended().Status)
		assert.EqualValues(t, 2, paid.Load())
		r.awaitSealed()
		reports, err := r.bus().Damage.List(r.ctx)
		require.NoError(t, err)
		assert.Empty(t, reports)
	})
}

func TestSealedRunsAndSessionsOverHTTP(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent+sealAtOnce, host.Options{})
	get := func(path string, header http.Header) string {
		req, answer := httptest.NewRequestWithContext(r.ctx, http.MethodGet, "http://localhost"+path, nil), httptest.NewRecorder()
		req.Header, req.RemoteAddr = header, "127.0.0.1:1"
		h.Handler().ServeHTTP(answer, req)
		require.Equal(t, http.StatusOK, answer.Code, answer.Body)
		return answer.Body.String()
	}
	run := r.say("a", "hello").Run
	resumed := func() string { return get("/v1/runs/"+run+"/events", http.Header{"Last-Event-Id": {"00000002"}}) }
	before := resumed()
	for _, names := range []string{"bcd", "eb"} {
		for _, name := range names {
			r.say(string(name), "hello")
		}
		r.awaitSealed()
	}
	assert.Equal(t, before, resumed())
	assert.NotContains(t, before, "run.started")

	r.say("c", "hello")
	var listed string
	for query := ""; ; {
		var page struct {
			Sessions []keel.SessionInfo
			Next     string
		}
		require.NoError(t, json.Unmarshal([]byte(get("/v1/agents/default/sessions?limit=2"+query, http.Header{})), &page))
		for _, session := range page.Sessions {
			listed += session.Name
		}
		if page.Next == "" {
			break
		}
		query = "&cursor=" + page.Next
	}
	assert.Equal(t, "cbeda", listed)
}

func TestOnlyTheHostThatEmbedsAServerSealsIt(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(oneAgent+sealAtOnce, host.Options{Roles: []host.Role{host.RoleTools}})
	r.inNewFolder().start(1, oneAgent)
	r.say("s", "hello")
	r.awaitSealed()
	_, err := r.bus().NewSealer().Pass(r.ctx, bus.SealPolicy{})
	require.ErrorIs(t, err, bus.ErrCannotSeal)
}

func TestRetentionEmptiesTheArchive(t *testing.T) {
	onEmbeddedAndCluster(t, callsOrListsPrompts, func(t *testing.T, r *rig) {
		var paid atomic.Int32
		r.start(2, withHelper+sealAtOnce, countingTool("pay", &paid)...)
		waiting := r.prompt(keel.Prompt{Text: "pay {}"})
		r.say("", strings.Repeat("long ", 70_000))
		r.say("", `agent__helper {"task":"help"}`)
		r.say("talk", "one")
		r.awaitApprovals(1)
		r.awaitSealed()

		r.write("keel.yaml", strings.ReplaceAll(withHelper, "$MODEL", r.model.URL)+sealAtOnce+"retention: 1s\n")
		keeltest.Eventually(t, "all but the waiting run to go", func() bool { return len(r.runs(keel.Filter{})) == 1 })
		assert.Zero(t, r.subjectsIn("OBJ_KEEL_BLOBS", "$O.KEEL_BLOBS.C.>"))
		assert.Equal(t, "one,two", r.say("talk", "two").Output)
		require.NoError(t, r.client.Approve(r.ctx, waiting, keel.Verdict{}))
		keeltest.Eventually(t, "the rest to go", func() bool { return len(r.runs(keel.Filter{})) == 0 })
		require.NoError(t, r.client.DeleteSession(r.ctx, "", "talk"))
		keeltest.Eventually(t, "an empty archive", func() bool { return r.records() == 0 })
		assert.EqualValues(t, 1, paid.Load())
	})
}

func TestADeleteOfASealedSessionThatIsCutShortIsFinishedByTheNext(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	var paid atomic.Int32
	h := r.startWith(withHelper+sealAtOnce, host.Options{Tools: countingTool("pay", &paid)})
	r.say("s", `agent__helper {"task":"help"}`)
	inTwoRecords := r.prompt(keel.Prompt{Text: "pay {}", Session: "s"})
	r.awaitApprovals(1)
	r.awaitSealed()
	r.answer(true)
	r.collect(inTwoRecords)
	r.awaitEmptyInbox()
	r.awaitSealed()
	require.NoError(t, h.Close())

	// Each try is stopped once the server has deleted one record.
	cut := 0
	for err := context.Canceled; err != nil; cut++ {
		require.ErrorIs(t, err, context.Canceled)
		ctx, cancel := context.WithCancel(r.ctx)
		sub, subErr := r.nc.Subscribe("$JS.API.STREAM.MSG.DELETE.KEEL_ARCHIVE", func(*nats.Msg) { cancel() })
		require.NoError(t, subErr)
		client, newErr := keel.New(r.nc) // With nothing cached, as another kctl would be.
		require.NoError(t, newErr)
		err = client.DeleteSession(ctx, "", "s")
		cancel()
		require.NoError(t, sub.Unsubscribe())
	}
	assert.Greater(t, cut, 2)
	assert.Zero(t, r.records())
}

func TestAQueueThatIsGoneMissesNoWork(t *testing.T) {
	for name, remove := range map[string][]string{"never made": nil, "deleted": {"keel-tool-count"}, "hand-offs too": {"keel-tool-count", "keel-agents"}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, calling("count", "{}"))
			var calls atomic.Int32
			only := func(role host.Role) *host.Host {
				return r.startWith(oneAgent+sealAtOnce, host.Options{Tools: countingTool("count", &calls), Roles: []host.Role{role}})
			}
			only(host.RoleTriggers) // It embeds the server, and so seals.
			if remove != nil {
				require.NoError(t, only(host.RoleTools).Close())
			}
			agents := only(host.RoleAgents)
			run := r.prompt(keel.Prompt{Text: "go"})
			keeltest.Await[events.ToolCall](t, r.follow(run))
			require.NoError(t, agents.Close())
			// holdsBack waits for all that may be trimmed to go.
			holdsBack := func(consumer string, kind events.Type) {
				keeltest.Eventually(t, consumer+" to hold back the log", func() bool {
					status, err := r.bus().Archive.Status(r.ctx)
					oldest, _ := r.bus().Streams.Next(r.ctx, bus.RunStream, ">", 1)
					return err == nil && len(status.Holders) == 1 && status.Holders[0].Name == consumer && oldest.Seq > 0 && status.Unsealed == 0
				})
				_, err := r.bus().Streams.Last(r.ctx, bus.RunStream, fmt.Sprintf("keel.log.*.*.*.%s.*", kind))
				require.NoError(t, err)
			}
			holdsBack("keel-tool-count", events.TypeToolCall)
			for _, consumer := range remove {
				require.NoError(t, r.jetStream().DeleteConsumer(r.ctx, bus.RunStream, consumer))
			}
			holdsBack("keel-tool-count", events.TypeToolCall)
			only(host.RoleTools)
			keeltest.Await[events.ToolResult](t, r.follow(run))
			holdsBack("keel-agents", events.TypeToolResult)

			only(host.RoleAgents)
			assert.Equal(t, "done", r.collect(run).Ended().Output)
			assert.EqualValues(t, 1, calls.Load())
			r.awaitSealed()
		})
	}
}

func TestTheQueueOfAToolThatNobodyRunsHoldsNoEndedRun(t *testing.T) {
	r := newRig(t, calling("count", "{}"))
	opts := host.Options{Tools: countingTool("count", new(atomic.Int32))}
	require.NoError(t, r.startWith(oneAgent, opts).Close())
	opts.Roles = []host.Role{host.RoleAgents}
	r.startWith(oneAgent+sealAtOnce, opts)
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Await[events.ToolCall](t, r.follow(run))
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	r.collect(run)
	r.awaitSealed()
}

// The copy is set up as docs/protocol.md says.
func TestACopyOfTheLogMissesNothingWhileItIsAway(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent+sealAtOnce)
	_, err := r.jetStream().CreateConsumer(r.ctx, bus.RunStream, jetstream.ConsumerConfig{
		Durable: "copy", DeliverSubject: "copy.runs", AckPolicy: jetstream.AckFlowControlPolicy,
	})
	require.NoError(t, err)
	r.say("", "hello")
	var logged uint64
	keeltest.Eventually(t, "the run to be sealed", func() bool {
		status, err := r.bus().Archive.Status(r.ctx)
		logged = status.Logged
		return err == nil && status.Unsealed == 0 && len(status.Holders) == 1
	})
	_, err = r.jetStream().CreateStream(r.ctx, jetstream.StreamConfig{Name: "COPY", Sources: []*jetstream.StreamSource{{
		Name: bus.RunStream, Consumer: &jetstream.StreamConsumerSource{Name: "copy", DeliverSubject: "copy.runs"},
	}}})
	require.NoError(t, err)
	r.awaitSealed()
	assert.Equal(t, logged, r.stream("COPY").CachedInfo().State.Msgs)
}

func TestSealingMakesRoomInAFullStore(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, keeltest.Configured(t, keeltest.FreePort(t), `jetstream {store_dir: $STORE}
		no_auth_user: u
		accounts {A {users: [{user: u, password: p}], jetstream {max_file: 6MB}}}`), ok)
	r.start(1, oneAgent)
	prompt := func() error {
		text := make([]byte, 16<<10)
		_, _ = rand.Read(text)
		_, err := r.client.Ask(r.ctx, "", keel.Prompt{Text: hex.EncodeToString(text)}) // It compresses to a half.
		return err
	}
	keeltest.Eventually(t, "the store to fill", func() bool { return errors.Is(prompt(), keel.ErrFull) })
	r.write("keel.yaml", strings.ReplaceAll(oneAgent, "$MODEL", r.model.URL)+sealAtOnce)
	r.awaitSealed()
	keeltest.Eventually(t, "prompts to be taken again", func() bool { return prompt() == nil })

	// At the account's own limit nothing at all is stored, and erasing must need no write.
	r.awaitEmptyInbox()
	r.awaitSealed()
	_, err := r.jetStream().CreateStream(r.ctx, jetstream.StreamConfig{Name: "ballast"})
	require.NoError(t, err)
	for size := 256 << 10; size > 0; size /= 4 {
		for err = nil; err == nil; {
			_, err = r.jetStream().Publish(r.ctx, "ballast", make([]byte, size))
		}
	}
	_, err = r.client.Prune(r.ctx, time.Now())
	require.NoError(t, err)
	assert.Zero(t, r.records())
}
