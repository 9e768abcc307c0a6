//go:build linux

package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/local"
	"github.com/keel-agents/keel/internal/naming"
)

// openSessions bounds the backlog, so that a slow machine takes longer and no more.
const openSessions = 300

// runaway is more events than any job needs. A run that goes round in circles is no sign of life.
const runaway = 500

// users send a plan's prompts, watch the runs, and approve, cancel and ship as it
// says. They repeat each request until it is acknowledged.
type users struct {
	*trial
	js      jetstream.JetStream
	client  *keel.Client
	bus     *bus.Bus
	auditor auditor
	working sync.WaitGroup
	// follow begins to pass the runs' events to react.
	follow func(context.Context)
	// batched counts the events that were seen to have shared a flush.
	batched atomic.Int64

	mu sync.Mutex
	// seen is what Watch gave of each run.
	seen  map[string]keeltest.Log
	heard time.Time
	// acknowledged has the jobs whose prompt or event was stored.
	acknowledged map[string]bool
	ended        map[string]chan struct{}
	// scored has the runs whose score was stored.
	scored []string
}

// connectUsers connects, and makes the shop's stream. Do it before any worker starts, or Keel takes those subjects.
func (tr *trial) connectUsers(servers keeltest.NATS) *users {
	// Frequent pings, to leave a frozen server.
	nc, err := nats.Connect(servers.URL, nats.MaxReconnects(-1), nats.ReconnectWait(50*time.Millisecond), nats.PingInterval(time.Second),
		nats.Timeout(keeltest.Patience/10), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}), local.Authenticate(servers.URL))
	require.NoError(tr.t, err)
	tr.t.Cleanup(nc.Close)
	u := &users{trial: tr, seen: map[string]keeltest.Log{}, acknowledged: map[string]bool{}, ended: map[string]chan struct{}{}}
	u.follow = u.watch
	for name := range tr.world.jobs {
		u.ended[name] = make(chan struct{})
	}
	u.js, err = jetstream.New(nc)
	require.NoError(tr.t, err)
	u.client, err = keel.New(nc)
	require.NoError(tr.t, err)
	u.bus, err = bus.New(nc)
	require.NoError(tr.t, err)
	u.retry(keeltest.Context(tr.t), func(ctx context.Context) error {
		_, err := u.js.CreateStream(ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}, Replicas: servers.Replicas})
		return err
	})
	return u
}

// retry repeats a request until it succeeds, and reports whether it did before ctx ended.
func (u *users) retry(ctx context.Context, request func(context.Context) error) bool {
	for {
		try, cancel := context.WithTimeout(ctx, 3*time.Second)
		err := request(try)
		cancel()
		if err == nil {
			return true
		}
		if err := bus.Pause(ctx, 200*time.Millisecond); err != nil {
			return false
		}
	}
}

// play begins a session after each gap, and calls sent once all have begun. It returns
// when every run has ended, or when nothing has happened for [keeltest.Patience].
func (u *users) play(p plan, gap time.Duration, sent func()) {
	ctx, cancel := context.WithCancel(u.ctx)
	defer u.working.Wait()
	defer cancel()
	u.heard = time.Now()
	u.follow(ctx)
	u.audit()
	u.working.Go(func() {
		for u.silence() < keeltest.Patience && ctx.Err() == nil {
			_ = bus.Pause(ctx, time.Second)
		}
		cancel()
	})
	var sessions sync.WaitGroup
	open := make(chan struct{}, openSessions)
	for _, s := range p {
		open <- struct{}{}
		if err := bus.Pause(ctx, gap); err != nil {
			break
		}
		sessions.Go(func() { u.playSession(ctx, s); <-open })
	}
	sent()
	sessions.Wait()
}

func (u *users) silence() time.Duration {
	u.mu.Lock()
	defer u.mu.Unlock()
	return time.Since(u.heard)
}

func (u *users) playSession(ctx context.Context, s session) {
	for i, j := range s.jobs {
		if j.late && i == 1 && u.seals {
			u.awaitEnds(ctx, s.jobs[:i])
			u.awaitTrimmed(ctx, sessionStream, "$KV.KEEL_SESSIONS."+s.agent+"."+naming.Escape(s.ref(j).SessionKey())+".>")
		}
		sent := u.retry(ctx, func(ctx context.Context) error { return u.send(ctx, s, j) })
		if !sent {
			return
		}
		u.mu.Lock()
		u.acknowledged[j.name] = true
		u.mu.Unlock()
		if j.cancelAt == promptStored {
			u.cancel(ctx, s.ref(j).Run)
		}
	}
	u.awaitEnds(ctx, s.jobs)
	u.score(ctx, s)
	if s.repeats {
		u.repeat(ctx, s, s.jobs[0])
	}
}

func (u *users) awaitEnds(ctx context.Context, jobs []*job) {
	for _, j := range jobs {
		select {
		case <-u.ended[j.name]:
		case <-ctx.Done():
		}
	}
}

// repeat sends a job's prompt again at each stage of its run's sealing, and last when that has been trimmed.
func (u *users) repeat(ctx context.Context, s session, j *job) {
	for last := false; !last && ctx.Err() == nil; {
		_ = bus.Pause(ctx, time.Second)
		stored := u.isTrimmed(ctx, bus.RunStream, logFilter(s.ref(j).Run))
		last = stored == nil || !u.seals
		u.retry(ctx, func(ctx context.Context) error { return u.send(ctx, s, j) })
	}
}

func (u *users) send(ctx context.Context, s session, j *job) (err error) {
	prompt := keel.Prompt{Text: j.name, ID: j.name, Session: s.name}
	prompt.Caller = s.caller
	for _, earlier := range j.resends {
		prompt.History = append(prompt.History, events.Message{Role: events.RoleUser, Text: earlier})
	}
	body, _ := json.Marshal(prompt) // Strings always encode.
	switch s.entrance {
	case byClient:
		_, err = u.client.Prompt(ctx, s.agent, prompt)
	case byPublish:
		_, err = u.js.Publish(ctx, "keel.prompt."+s.agent, body)
	case byTrigger:
		if s.burst > 0 {
			return u.sendBurst(ctx, s, j)
		}
		_, err = u.js.Publish(ctx, "shop.ordered", fmt.Appendf(nil, `{"specversion":"1.0","type":"order","source":"shop","id":%q,"data":%s}`, j.name, body))
	}
	return err
}

// watch returns once Watch knows where to begin. It has by the time it subscribes.
func (u *users) watch(ctx context.Context) {
	nc := u.js.Conn()
	before := nc.NumSubscriptions()
	u.working.Go(func() {
		for e, err := range u.client.Watch(ctx) {
			if err != nil && ctx.Err() == nil {
				u.find(misread, "Watch failed: %v", err)
			} else if err == nil && e.Type() != events.TypeLLMChunk {
				u.react(ctx, e)
			}
		}
	})
	keeltest.Eventually(u.t, "Watch to subscribe", func() bool { return nc.NumSubscriptions() > before })
}

func (u *users) react(ctx context.Context, e events.Event) {
	u.mu.Lock()
	defer u.mu.Unlock()
	earlier := u.seen[e.Run]
	u.seen[e.Run] = append(earlier, e)
	if len(earlier) < runaway {
		u.heard = time.Now()
	}
	j := u.world.jobOf(u.seen[e.Run])
	u.reactToWait(ctx, e, j)
	if j == nil || slices.ContainsFunc(earlier, func(before events.Event) bool { return before.Type() == e.Type() }) {
		return // People act on the first event of each type.
	}
	switch d := e.Data.(type) {
	case events.ApprovalRequested:
		u.working.Go(func() { u.answer(ctx, e.Run, d.CallID, j) })
	case events.RunEnded:
		select {
		case <-u.ended[j.name]:
		default:
			close(u.ended[j.name])
		}
	}
	if e.Type() == j.cancelAt {
		u.working.Go(func() { u.cancel(ctx, e.Run) })
	}
	if e.Type() == j.shipAt && slices.Contains(slices.Concat(j.steps...), await) {
		u.working.Go(func() { u.ship(ctx, j) })
	}
}

func (u *users) answer(ctx context.Context, run, callID string, j *job) {
	if j.late {
		u.awaitTrimmed(ctx, bus.RunStream, logFilter(run))
	}
	answer := u.client.Approve
	if j.deny {
		answer = u.client.Deny
	}
	u.retry(ctx, func(ctx context.Context) error {
		return except(answer(ctx, run, keel.Verdict{CallID: callID}), keel.ErrNotWaiting)
	})
}

func (u *users) cancel(ctx context.Context, run string) {
	u.retry(ctx, func(ctx context.Context) error {
		return except(u.client.Cancel(ctx, run, events.CancelRequested{}), keel.ErrEnded)
	})
}

func (u *users) ship(ctx context.Context, j *job) {
	u.retry(ctx, func(ctx context.Context) error {
		_, err := u.js.Publish(ctx, "shop.shipped."+j.name, []byte("parcel of "+j.name))
		return err
	})
}

// except drops the error which says that an earlier try got through.
func except(err, done error) error {
	if errors.Is(err, done) {
		return nil
	}
	return err
}
