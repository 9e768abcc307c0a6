//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// restart kills the runtime and its server, starts them again, and returns the run once it has ended.
func (r *rig) restart(p *process, run string) keeltest.Log {
	p.kill()
	restarted := time.Now()
	r.serve()
	log := r.collect(run)
	assert.Less(r.t, time.Since(restarted), promptly)
	return log
}

func TestKillInAModelStream(t *testing.T) {
	var answers, payments atomic.Int32
	r := newRig(t, config, func(req keeltest.Request, reply *keeltest.Reply) {
		switch {
		case req.Results() == nil:
			reply.Call("pay", "{}")
		case answers.Add(1) == 1:
			reply.Text("Half an ans")
			<-reply.Done()
		default:
			reply.Say("A whole answer.")
		}
	})
	p := r.serve()
	r.service("shop.pay", func(*nats.Msg) string { payments.Add(1); return "paid" })
	asking := r.spawn("kctl", "ask", "--session", "s", "--id", "1", "go")
	r.await(&asking.stdout, "Half an ans")
	queued, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "next", Session: "s", PromptOptions: events.PromptOptions{Tools: []string{}}})
	require.NoError(t, err)

	log := r.restart(p, events.RefOf("default", "s", "1").Run)
	assert.Equal(t, "A whole answer.", log.Ended().Output)
	assert.Equal(t, []string{"step.start", "llm.retry", "llm.response", "step.end", "run.ended"}, log.Types()[7:])
	assert.Equal(t, 0, r.exitCode(asking), "kctl follows the run through the restart")
	assert.Equal(t, "Half an ans\nA whole answer.\n", asking.stdout.String())

	assert.Equal(t, events.StatusCompleted, r.collect(queued.Run).Ended().Status, "a queued prompt is not lost")
	assert.EqualValues(t, 1, payments.Load())
	assert.Len(t, r.model.Requests(), 3+2, "only the call in flight is made again")
}

func TestKillInAnIdempotentTool(t *testing.T) {
	r := newRig(t, config, callThenReport("look"))
	p := r.serve()
	keys := make(chan string, 10)
	var calls atomic.Int32
	r.service("shop.look", func(msg *nats.Msg) string {
		keys <- msg.Header.Get("Idempotency-Key")
		return map[int32]string{2: "found"}[calls.Add(1)]
	})
	answers, err := r.nc.SubscribeSync(nats.NewInbox())
	require.NoError(t, err)
	require.NoError(t, r.nc.PublishRequest("keel.ask.default.s", answers.Subject, []byte(`{"text":"go","id":"1"}`)))
	key := keeltest.Receive(t, "the call", keys)

	assert.Equal(t, "found", r.restart(p, events.RefOf("default", "s", "1").Run).Ended().Output)
	assert.Equal(t, key, <-keys)
	assert.EqualValues(t, 2, calls.Load())
	assert.Len(t, r.model.Requests(), 2)
	answer, err := answers.NextMsg(keeltest.Patience)
	require.NoError(t, err, "an ask is answered though its worker died")
	assert.Contains(t, string(answer.Data), `"output":"found"`)
}

func TestKillInAToolThatIsNotIdempotent(t *testing.T) {
	r := newRig(t, config, callThenReport("pay"))
	p := r.serve()
	payments := make(chan bool, 10)
	r.service("shop.pay", func(*nats.Msg) string { payments <- true; return "" })
	run := r.prompt("go")
	keeltest.Receive(t, "the call", payments)

	log := r.restart(p, run)
	assert.Equal(t, events.ToolUnknown, keeltest.All[events.ToolResult](log)[0].Status)
	assert.Contains(t, log.Ended().Output, "may or may not have taken effect", "the model is told")
	assert.Empty(t, payments)
	assert.Len(t, r.model.Requests(), 2)
	listed, _ := r.do(0, "kctl", "runs", "--unknown")
	assert.Contains(t, listed, "completed (1 unknown)")
}

func TestSignalsStopTheRuntimeCleanly(t *testing.T) {
	r := newRig(t, config, callThenReport("pay"))
	p := r.serve()
	payments := make(chan *nats.Msg, 10)
	r.service("shop.pay", func(msg *nats.Msg) string { payments <- msg; return "" })
	run := r.prompt("go")
	payment := keeltest.Receive(t, "the call", payments)

	p.signal(syscall.SIGTERM)
	r.await(&p.stderr, "stopping")
	require.NoError(t, payment.Respond([]byte("paid")))
	assert.Equal(t, 0, r.exitCode(p))

	p = r.serve()
	assert.Equal(t, "paid", r.collect(run).Ended().Output)
	p.signal(syscall.SIGINT)
	assert.Equal(t, 0, r.exitCode(p))
	assert.NotRegexp(t, "WARN|ERROR", p.stderr.String())
}

// A frozen worker's pulls still take messages, and a queue group would still hand it asks.
func TestAFrozenWorkerHoldsUpNoRunAndNoAsk(t *testing.T) {
	const asks = 20
	r := newRig(t, config, callThenReport("look"))
	frozen := r.worker()
	r.worker()
	r.service("shop.look", func(*nats.Msg) string { return "found" })
	answers, err := r.nc.SubscribeSync("answers.*")
	require.NoError(t, err)

	frozen.signal(syscall.SIGSTOP)
	froze := time.Now()
	for i := range asks {
		require.NoError(t, r.nc.PublishRequest("keel.ask.default", fmt.Sprint("answers.", i), []byte("go")))
	}
	runs := map[string]bool{}
	for len(runs) < asks {
		msg, err := answers.NextMsg(keeltest.Patience)
		require.NoError(t, err)
		var answer events.Answer
		require.NoError(t, json.Unmarshal(msg.Data, &answer))
		runs[answer.Run] = true
	}
	assert.Less(t, time.Since(froze), promptly)

	// Thawed, it hears the same asks and messages, and must add nothing.
	frozen.signal(syscall.SIGCONT)
	frozen.signal(syscall.SIGTERM)
	assert.Equal(t, 0, r.exitCode(frozen))
	r.collect(r.prompt("go"))
	listed, _ := r.do(0, "kctl", "runs", "--json")
	assert.Equal(t, asks+1, strings.Count(listed, "\n"))
	assert.Len(t, r.model.Requests(), 2*(asks+1))
}

// If the thawed worker took the call back, the two would trade it for ever. If it
// acknowledged, nothing would bring the run back once its successor died.
func TestAThawedWorkerLeavesTheCallToItsSuccessor(t *testing.T) {
	var calls atomic.Int32
	began, release := make(chan bool, 10), make(chan bool)
	r := newRig(t, config, func(_ keeltest.Request, reply *keeltest.Reply) {
		switch call := calls.Add(1); call {
		case 1:
			began <- true
			<-release
			reply.Say("from the thawed worker")
		case 2:
			began <- true
			<-reply.Done()
		default:
			reply.Say(fmt.Sprint("call ", call))
		}
	})
	first := r.worker("--log-level", "debug")
	run := r.prompt("go")
	keeltest.Receive(t, "the first call", began)
	first.signal(syscall.SIGSTOP)
	successor := r.worker()
	keeltest.Receive(t, "the successor's call", began)

	close(release)
	first.signal(syscall.SIGCONT)
	r.await(&first.stderr, "a later delivery has taken over")
	assert.EqualValues(t, 2, calls.Load())
	successor.kill()

	log := r.collect(run)
	assert.Equal(t, "call 3", log.Ended().Output)
	assert.Len(t, keeltest.All[events.LLMRetry](log), 2)
}

func TestALoneWorkerThatSleepsIsNotItsOwnSuccessor(t *testing.T) {
	r := newRig(t, config, callThenReport("pay"))
	p := r.worker()
	payments := make(chan *nats.Msg, 10)
	r.service("shop.pay", func(msg *nats.Msg) string { payments <- msg; return "" })
	run := r.prompt("go")
	payment := keeltest.Receive(t, "the call", payments)

	p.signal(syscall.SIGSTOP)
	time.Sleep(bus.AckWait + time.Second) // The freeze is the fault. The server shows no sign that a delivery has expired.
	p.signal(syscall.SIGCONT)
	js, err := jetstream.New(r.nc)
	require.NoError(t, err)
	consumer, err := js.Consumer(r.ctx, "KEEL_RUNS", "keel-tool-pay")
	require.NoError(t, err)
	require.Equal(t, 1, consumer.CachedInfo().NumAckPending)

	require.NoError(t, payment.Respond([]byte("paid")))
	assert.Equal(t, "paid", r.collect(run).Ended().Output)
}

func TestAnAskerThatIsSlowToReconnectIsStillAnswered(t *testing.T) {
	var calls atomic.Int32
	r := newRig(t, config, func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text("a")
		if calls.Add(1) == 1 {
			<-reply.Done()
		}
		reply.Say("b")
	})
	p := r.serve()
	inbox, run := nats.NewInbox(), events.RefOf("default", "", "1").Run
	require.NoError(t, r.nc.PublishRequest("keel.ask.default", inbox, []byte(`{"text":"go","id":"1"}`)))
	keeltest.Await[events.LLMChunk](t, r.follow(run))
	r.restart(p, run)

	answers, err := r.nc.SubscribeSync(inbox)
	require.NoError(t, err)
	answer, err := answers.NextMsg(keeltest.Patience)
	require.NoError(t, err)
	assert.Contains(t, string(answer.Data), `"output":"ab"`)
}

// While the server is down every advertisement expires, and that makes no agent unknown.
func TestAnOutageOfTheServerFailsNoOtherWorkersRun(t *testing.T) {
	r := newRig(t, config, echo)
	r.write("other.yaml", "agents: {other: {}}")
	server := r.serve("--config", "other.yaml")
	owner := r.serve("--nats", r.url)
	owner.signal(syscall.SIGSTOP)
	run := r.prompt("still here")
	server.kill()
	r.expireAdvertisements()

	r.serve("--config", "other.yaml")
	r.do(0, "kctl", "ask", "--agent", "other", "hi")
	owner.signal(syscall.SIGCONT)
	assert.Equal(t, "still here", r.collect(run).Ended().Output)
}

// expireAdvertisements leaves the store of a stopped runtime as a long outage would.
func (r *rig) expireAdvertisements() {
	server, err := embedded.Start(embedded.Options{Dir: filepath.Join(r.dir, ".keel")})
	require.NoError(r.t, err)
	defer func() { require.NoError(r.t, server.Close()) }()
	nc, err := server.Connect()
	require.NoError(r.t, err)
	defer nc.Close()
	js, err := jetstream.New(nc)
	require.NoError(r.t, err)
	registry, err := js.Stream(r.ctx, "KV_KEEL_REGISTRY")
	require.NoError(r.t, err)
	require.NoError(r.t, registry.Purge(r.ctx))
}

func TestSignedReasoningSurvivesRestartsAndGoesOnlyToItsMaker(t *testing.T) {
	const signature = "c2lnbmVk+/=="
	requests := make(chan string, 10)
	var calls atomic.Int32
	claude := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		requests <- string(body)
		content, stop := `{"type":"text","text":"Found."}`, "end_turn"
		if calls.Add(1) == 1 {
			content, stop = `{"type":"thinking","thinking":"Look first.","signature":"`+signature+`"},{"type":"tool_use","id":"toolu_1","name":"look","input":{}}`, "tool_use"
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"type":"message","role":"assistant","content":[%s],"stop_reason":%q,"usage":{"input_tokens":1,"output_tokens":1}}`, content, stop)
	}))
	t.Cleanup(claude.Close)
	r := newRig(t, strings.NewReplacer(
		"providers:", "providers:\n  claude: {type: anthropic, base_url: "+claude.URL+"}",
		"model: main/m", "model: claude/m\n    stream: false\n    fallback: [main/m]",
	).Replace(config), echo)

	p := r.serve()
	looks := make(chan bool, 10)
	r.service("shop.look", func(*nats.Msg) string { looks <- true; return map[int]string{2: "here"}[len(looks)] })
	run, _ := r.do(0, "kctl", "ask", "--detach", "--session", "s", "go")
	keeltest.Eventually(t, "the call", func() bool { return len(looks) == 1 })
	p.kill()
	p = r.serve()
	log := r.collect(strings.TrimSpace(run))
	assert.Empty(t, keeltest.All[events.LLMChunk](log))
	assert.NotContains(t, <-requests, signature)
	assert.Contains(t, <-requests, signature, "from the log")

	p.kill()
	r.serve()
	r.do(0, "kctl", "ask", "--session", "s", "--model", "main/m", "and you?")
	assert.Len(t, r.model.Requests()[0].Messages, 5)
	assert.NotContains(t, string(r.model.Requests()[0].Body), signature)
	r.do(0, "kctl", "ask", "--session", "s", "back again")
	assert.Contains(t, <-requests, signature, "from the session")
}
