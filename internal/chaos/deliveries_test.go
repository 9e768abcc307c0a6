//go:build linux

package chaos

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const endpointSecret = "whsec_a2VlbC1leGFtcGxlLXNlY3JldC0yNC1i"

// endpoint is the one under notify. It refuses the first attempt at each request for approval.
type endpoint struct {
	trial *trial
	mu    sync.Mutex
	// ids has the webhook-id of each event that it has been sent, and taken those that it has accepted.
	ids   map[string]string
	taken map[string]bool
}

// postedAs names an event. The time tells it from one that a power cut took back.
func postedAs(e events.Event) string {
	return fmt.Sprint(e.Run, " ", e.Type(), " ", e.Sequence, " ", e.Time.UnixNano())
}

func (p *endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return // Its sender was killed.
	}
	var e events.Event
	verifier, _ := standard.NewWebhook(endpointSecret) // The secret is well formed.
	if verifier.Verify(body, r.Header) != nil || json.Unmarshal(body, &e) != nil {
		p.trial.find(undelivered, "a delivery is not a signed event: %.300s", body)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	name, id := postedAs(e), r.Header.Get(standard.HeaderWebhookID)
	earlier, repeated := p.ids[name]
	if repeated && earlier != id {
		p.trial.find(undelivered, "%s came as %s and as %s", name, earlier, id)
	}
	p.ids[name] = id
	if !repeated && e.Type() == events.TypeApprovalRequested {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	p.taken[name] = true
}

// judgeDeliveries checks that the endpoint has taken each event that it is to get, and that no delivery is left.
func (u *users) judgeDeliveries(runs map[string]*storedRun) {
	missing := map[string]bool{}
	for _, run := range runs {
		for _, e := range run.Log {
			if e.Type() == events.TypeRunEnded || e.Type() == events.TypeApprovalRequested {
				missing[postedAs(e)] = true
			}
		}
	}
	ctx, cancel := context.WithTimeout(u.ctx, keeltest.Patience)
	defer cancel()
	var left []keel.Delivery
	done := u.retry(ctx, func(ctx context.Context) (err error) {
		p := u.world.endpoint
		p.mu.Lock()
		maps.DeleteFunc(missing, func(name string, _ bool) bool { return p.taken[name] })
		p.mu.Unlock()
		left, err = u.client.Deliveries(ctx, keel.DeliveryFilter{})
		if err == nil && len(missing)+len(left) > 0 {
			return bus.ErrBehind
		}
		return err
	})
	if !done {
		u.find(undelivered, "the endpoint lacks %.500s, and these wait: %.500s", fmt.Sprint(missing), fmt.Sprint(left))
	}
}
