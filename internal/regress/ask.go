package regress

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
)

// outside returns all that a rerun may reach. Each sample has answers of its own, so a repeat never gets another's.
func (t *trial) outside(ctx context.Context, sample string, setup loop.Setup) loop.Outside {
	return loop.Outside{
		Ask: func(call loop.CallModel, hash string) (loop.ModelReply, error) {
			req := call.Request
			if setup.Agent.Stream {
				req.OnDelta = func(providers.Delta) {}
			}
			return t.ask(ctx, naming.Digest(sample, hash), call.Model, req)
		},
		Wait:         func(pause time.Duration, reason string) error { return t.wait(ctx, pause, reason) },
		UseSkillTool: t.Candidate.UseSkillTool,
	}
}

// wouldAsk stops a dry trial at the first request that only a model can answer.
type wouldAsk struct {
	// inputTokens is an estimate of that request's.
	inputTokens int
}

func (wouldAsk) Error() string { return "only a model can answer the request" }

// ask returns the stored answer with a name, or else makes one attempt and stores its answer.
// The model's failure is in the attempt.
func (t *trial) ask(ctx context.Context, name string, model events.ModelSpec, req providers.Request) (loop.ModelReply, error) {
	if t.Models != nil {
		stored, err := t.run.answer(ctx, name)
		if !errors.Is(err, bus.ErrNotFound) {
			return loop.ModelReply{Response: stored.Response, Took: stored.Took}, err
		}
	}
	least := new(loop.UsageMeter).Usage(model, req, events.LLMResponse{}, nil)
	if t.dry {
		return loop.ModelReply{}, wouldAsk{least.Input}
	}
	if err := t.checkModel(model); err != nil {
		return loop.ModelReply{}, err
	}
	if err := t.purse.open(t.MaxDollars, least.Dollars); err != nil {
		return loop.ModelReply{}, err
	}
	var attempt loop.ModelReply
	defer func() { t.purse.pay(attempt.Response.Usage) }()
	if err := t.awaitRate(ctx, model); err != nil {
		return attempt, err
	}
	began := time.Now()
	attempt.Response, attempt.Err = agents.Generate(ctx, t.Models, model, req)
	attempt.Took, t.result.Paid = time.Since(began), t.result.Paid.Plus(attempt.Response.Usage)
	if attempt.Err != nil {
		return attempt, context.Cause(ctx)
	}
	// It has been paid for, so it is stored even after Ctrl-C.
	saving, cancel := context.WithTimeout(context.WithoutCancel(ctx), saveTimeout)
	defer cancel()
	if err := t.run.saveAnswer(saving, name, kv.PaidAnswer{Response: attempt.Response, Took: attempt.Took}); err != nil {
		return attempt, fmt.Errorf("keep an answer, so that it is not paid for twice: %w", err)
	}
	return attempt, nil
}

const saveTimeout = 30 * time.Second

func (b *Backtest) wait(ctx context.Context, pause time.Duration, reason string) error {
	if b.OnRetry != nil {
		b.OnRetry(reason)
	}
	return bus.Pause(ctx, pause)
}

func (b *Backtest) awaitRate(ctx context.Context, model events.ModelSpec) error {
	if model.RequestsPerMinute == 0 {
		return nil
	}
	reserve := b.Reserve
	if reserve == nil {
		reserve = b.rates.reserve
	}
	at, err := reserve(ctx, model.Provider, loop.RateInterval(model.RequestsPerMinute))
	if err != nil {
		return err
	}
	return bus.Pause(ctx, time.Until(at))
}

// localRates keeps to rate limits where there is no store to share them in. The zero value is ready.
type localRates struct {
	mu   sync.Mutex
	next map[string]time.Time
}

func (r *localRates) reserve(_ context.Context, provider string, gap time.Duration) (time.Time, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	at := time.Now()
	if next := r.next[provider]; next.After(at) {
		at = next
	}
	if r.next == nil {
		r.next = map[string]time.Time{}
	}
	r.next[provider] = at.Add(gap)
	return at, nil
}

// purse counts what model calls cost. A call's cost is known only afterwards, so near a limit they
// go one at a time, and no more than one answer can pass it. The zero value is ready.
type purse struct {
	// admitting lets one call at a time wait for room.
	admitting sync.Mutex
	underWay  sync.WaitGroup

	mu    sync.Mutex
	paid  events.Usage
	calls int
	// dearest is the most that one call has cost.
	dearest float64
}

// open admits a call whose input costs about least, or returns [ErrMaxDollars]. The call must then be paid.
func (p *purse) open(limit, least float64) error {
	p.admitting.Lock()
	defer p.admitting.Unlock()
	if limit > 0 && !p.hasRoomForAll(limit, least) {
		p.underWay.Wait()
		if paid := p.total().Dollars; paid >= limit || paid+least > limit {
			return ErrMaxDollars
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calls++
	p.underWay.Add(1)
	return nil
}

// hasRoomForAll reports whether the limit would hold if this call and all under way cost twice the dearest so far.
func (p *purse) hasRoomForAll(limit, least float64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.dearest > 0 && p.paid.Dollars+float64(p.calls+1)*2*max(p.dearest, least) <= limit
}

func (p *purse) pay(usage events.Usage) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paid, p.dearest = p.paid.Plus(usage), max(p.dearest, usage.Dollars)
	p.calls--
	p.underWay.Done()
}

func (p *purse) total() events.Usage {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.paid
}
