//go:build linux

package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

const deskConfig = `
providers:
  main: {type: openai-chat, base_url: "%s", retry_for: 1h}
agents:
  default:
    model: main/m
    when_busy: steer
    permissions: {tools: {allow: [refund]}}
    approve: [{tool: refund, void_on: {event: shop.changed, filter: data.id == args.id}}]
tools:
  refund: {http: {method: POST, url: "%s"}, timeout: 1h}
`

// desk is a trial in which people step in. In each session the model asks for one refund, whose order
// then changes, and for another, which a person corrects. Two more prompts come meanwhile.
type desk struct {
	*users

	paidMu sync.Mutex
	paid   []string
}

// newDesk replaces the trial's config, so it comes before any worker starts.
func newDesk(u *users) *desk {
	d := &desk{users: u}
	shop := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // A worker that is killed in mid-request has paid nothing.
		d.paidMu.Lock()
		defer d.paidMu.Unlock()
		d.paid = append(d.paid, string(body))
	}))
	u.t.Cleanup(shop.Close)
	model := keeltest.NewModel(u.t, func(req keeltest.Request, reply *keeltest.Reply) {
		var said []string
		results := 0
		for _, m := range req.Messages {
			if m.Role == events.RoleUser {
				said = append(said, strings.Split(m.Text, "\n\n")...)
			}
			results += len(m.ToolCalls)
		}
		if results < 2 {
			reply.Call("refund", fmt.Sprintf(`{"id":"%s-%d","amount":500}`, said[0], results))
			return
		}
		reply.Say(strings.Join(said, ","))
	})
	u.write("keel.yaml", fmt.Sprintf(deskConfig, model.URL, shop.URL))
	u.write("skills/orders/SKILL.md", "---\nname: orders\ndescription: Unused.\n---\nNothing.\n")
	return d
}

// play takes one session through it all, and judges it.
func (d *desk) play(ctx context.Context, session string) {
	t := d.t
	must := func(request func(context.Context) error) { require.True(t, d.retry(ctx, request), session) }
	prompt := func(text string) string {
		p := keel.Prompt{Session: session, ID: text, Text: text}
		must(func(ctx context.Context) error { _, err := d.client.Prompt(ctx, "", p); return err })
		return p.Ref(events.DefaultAgent).Run
	}
	first, asked := prompt(session), 0
	var joined []string
	var log keeltest.Log
	for e, err := range d.client.Follow(ctx, first) {
		require.NoError(t, err, "after %v", log.Types())
		log = append(log, e)
		request, isRequest := e.Data.(events.ApprovalRequested)
		if !isRequest {
			continue
		}
		asked++
		if asked == 1 {
			joined = []string{prompt("b"), prompt("c"), prompt("b")}
			must(func(ctx context.Context) error {
				_, err := d.js.Publish(ctx, "shop.changed", fmt.Appendf(nil, `{"id":"%s-0"}`, session))
				return err
			})
			continue
		}
		must(func(ctx context.Context) error {
			err := d.client.Approve(ctx, first, keel.Verdict{CallID: request.CallID, Arguments: json.RawMessage(`{"id":"` + session + `-1","amount":40}`)})
			if errors.Is(err, keel.ErrNotWaiting) {
				return nil // An earlier try was stored.
			}
			return err
		})
	}
	require.NoError(t, log.Check())

	assert.Equal(t, session+",b,c", log.Ended().Output)
	for _, run := range joined {
		ended := keeltest.Await[events.RunEnded](t, d.client.Follow(ctx, run))
		assert.Equal(t, []string{first, log.Ended().Output}, []string{ended.Joined, ended.Output})
	}
	results := keeltest.All[events.ToolResult](log)
	require.Len(t, results, 2)
	assert.True(t, results[0].Withdrawn)
	d.paidMu.Lock()
	defer d.paidMu.Unlock()
	paid := regexp.MustCompile(`\{"id":"`+session+`-[^}]*\}`).FindAllString(strings.Join(d.paid, "\n"), -1)
	if results[1].Status != events.ToolUnknown || paid != nil {
		assert.Equal(t, []string{`{"id":"` + session + `-1","amount":40}`}, paid)
	}
}

func (d *desk) judge() {
	d.heard = time.Now() // Nothing watches the runs here, and the inbox is given less time after a silence.
	d.awaitEmptyInbox()
	verified.AllRuns(d.t, d.client)
	d.mustBeClean()
}

// crashAtDesk is [crash] for one session at the desk. It returns the first worker's writes.
func crashAtDesk(t *testing.T, at crashPoint) []string {
	server := keeltest.Server(t)
	tr := newTrial(t, runtimeBinary, nil, 0)
	d := newDesk(tr.connectUsers(server))
	wire := tr.crashProxy(strings.TrimPrefix(server.URL, "nats://"), at)
	victim, successor := tr.worker("victim", "--nats", wire.address), tr.worker("successor", "--nats", server.URL)
	victim.start()
	defer wire.arm(victim, successor)()
	d.play(keeltest.Context(t), "a")
	d.judge()
	return wire.list()
}

func TestACrashAtEveryWriteOfARunThatPeopleStepInto(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	slots := make(chan struct{}, crashesAtOnce)
	always := regexp.MustCompile(`run\.steered|run\.resumed|approval\.resolved`)
	for i, write := range crashAtDesk(t, crashPoint{}) {
		if !always.MatchString(write) && (uint64(i)+*seed)%chosenStride() != 0 {
			continue
		}
		for _, at := range []crashPoint{{write, false}, {write, true}} {
			slots <- struct{}{}
			cases.Go(func() {
				defer func() { <-slots }()
				t.Run(at.String(), func(t *testing.T) { crashAtDesk(t, at) })
			})
		}
	}
}

func TestPeopleStepInOnAClusterUnderKills(t *testing.T) {
	t.Parallel()
	c := newTrial(t, runtimeBinary, nil, 0).startCluster()
	d := newDesk(c.connectUsers(c.nats()))
	for _, worker := range c.workers {
		worker.start()
	}
	var over atomic.Bool
	var desks sync.WaitGroup
	for i := range 3 {
		desks.Go(func() {
			for n := 0; !over.Load(); n++ {
				d.play(keeltest.Context(t), fmt.Sprintf("s%d_%d", i, n))
			}
		})
	}
	rng := rand.New(rand.NewPCG(*seed, 2))
	for i := range forPass(3, 9) {
		time.Sleep(time.Duration(rng.Int64N(int64(time.Second))))
		kill(c.workers[i%len(c.workers)].process, 0)()
	}
	over.Store(true)
	desks.Wait()
	d.judge()
}
