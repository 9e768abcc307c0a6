package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// A consumer delivers in order, so one tenant's backlog in it would hold up every other. A ticket
// therefore first waits on a subject that no consumer has, and a [Dispatcher] moves it to its
// agent's queue when a slot is free.

const (
	ticketPrefix = "keel.ticket." // agent, session, run
	// waitingPrefix cannot be an agent's, since no name is escaped to its last token.
	waitingPrefix = ticketPrefix + "=waiting." // agent, tenant, session, run
)

// Tickets returns the queue that enforces an agent's max_running. It delivers tickets in order,
// with at most limit unacknowledged over all workers, or any number if limit is 0. A worker
// holds a ticket while its run works, so the server keeps the count, and a crash leaks no slot.
func Tickets(agent string, limit int) Queue {
	return Queue{
		stream: ticketStream, name: ticketQueuePrefix + agent, filters: []string{ticketFilter(agent)},
		limit: max(limit, 1024), maxPending: limit,
		readable: func(msg Msg) bool { return ReadTicket(msg).Run != "" },
	}
}

// HasTicket reports whether a run holds a slot or waits for one.
func (qs *Queues) HasTicket(ctx context.Context, ref events.Ref) (bool, error) {
	// In the order in which a ticket moves, so that it is not missed between the two.
	if waits, err := qs.streams.has(ctx, ticketStream, waitingSubject(ref)); waits || err != nil {
		return waits, err
	}
	return qs.streams.has(ctx, ticketStream, ticketSubject(ref))
}

// EraseTickets removes a run's tickets.
func (qs *Queues) EraseTickets(ctx context.Context, ref events.Ref) error {
	ref.Run = safeToken(ref.Run) // A wildcard would erase those of other runs.
	return errors.Join(qs.streams.Purge(ctx, ticketStream, waitingSubject(ref), 0), qs.streams.Purge(ctx, ticketStream, ticketSubject(ref), 0))
}

// ReadTicket returns the run of a message from [Tickets].
func ReadTicket(msg Msg) events.Ref {
	agent, rest, _ := strings.Cut(strings.TrimPrefix(msg.Subject, ticketPrefix), ".")
	session, run, _ := strings.Cut(rest, ".")
	return RefOfTokens(agent, session, run)
}

func ticketFilter(agent string) string { return ticketPrefix + naming.Escape(agent) + ".>" }

func ticketSubject(ref events.Ref) string {
	return ticketPrefix + naming.Escape(ref.Agent) + "." + naming.Escape(ref.SessionKey()) + "." + ref.Run
}

// tenantPrefix begins the subjects of a tenant's waiting tickets. Its "t" makes a token of no tenant too.
func tenantPrefix(agent, tenant string) string {
	return waitingPrefix + naming.Escape(agent) + ".t" + naming.Escape(tenant) + "."
}

func waitingSubject(ref events.Ref) string {
	return tenantPrefix(ref.Agent, ref.Tenant) + naming.Escape(ref.SessionKey()) + "." + ref.Run
}

// readWaiting returns the run of a waiting ticket. ok is false for a message that Keel did not write.
func readWaiting(msg Msg) (_ events.Ref, ok bool) {
	t := strings.Split(strings.TrimPrefix(msg.Subject, waitingPrefix), ".")
	if len(t) != 4 {
		return events.Ref{}, false
	}
	ref := RefOfTokens(t[0], t[2], t[3])
	return ref, waitingSubject(ref) == msg.Subject && CheckAgent(ref.Agent) == nil
}

// Dispatcher shares each agent's slots among tenants. A free slot goes to the oldest ticket of the
// tenant that holds the fewest, or of those the one that had its turn longest ago.
//
// Each worker runs one. It keeps nothing that it cannot lose, and only chooses the order: the
// consumer enforces the limit. The worker that releases a slot fills it, since only that one is
// sure to know whose turn has just ended.
type Dispatcher struct {
	streams *Streams
	wake    chan struct{}
	stopped chan struct{}

	// seen is the sequence up to which the waiting tickets are in agents. Only [Dispatcher.Run] uses the two.
	seen   uint64
	agents map[string]*waitingTenants

	mu sync.Mutex
	// released has the subjects of the tickets that are done with, and since when their
	// acknowledgements have been on their way. That is the zero time until they are sent.
	released map[string]time.Time
	// nextPass is closed at the end of the next pass to begin.
	nextPass chan struct{}
}

// waitingTenants is who waits for one agent's slots.
type waitingTenants struct {
	// from has, for each tenant that may have a waiting ticket, a sequence at or before its oldest.
	from map[string]uint64
	// served has when each tenant was last seen to have a slot, for as long as any tenant waits.
	served map[string]time.Time
}

const (
	// dispatchEvery is how soon a dispatcher does what another left undone when it was killed.
	dispatchEvery = time.Second
	// ackTime is the longest that an acknowledgement is taken to be on its way.
	ackTime = time.Second
)

// NewDispatcher returns a dispatcher, which does nothing until [Dispatcher.Run].
func (qs *Queues) NewDispatcher() *Dispatcher {
	return &Dispatcher{
		streams: qs.streams, wake: make(chan struct{}, 1), stopped: make(chan struct{}), nextPass: make(chan struct{}),
		agents: map[string]*waitingTenants{}, released: map[string]time.Time{},
	}
}

// TakeTicket queues a run for one of its agent's slots. A repeat with the same occasion,
// within the stream's duplicate window, adds no ticket.
func (d *Dispatcher) TakeTicket(ctx context.Context, ref events.Ref, occasion string) error {
	defer d.notify()
	_, err := d.streams.publish(ctx, &nats.Msg{Subject: waitingSubject(ref)}, jetstream.WithMsgID(ref.Run+"-"+occasion))
	if err != nil {
		return fmt.Errorf("queue for a slot: %w", err)
	}
	return nil
}

// Releasing wraps the handler of [Tickets], so that a slot is filled as soon as that is done with
// it. The ticket is acknowledged only then, so that no other worker sees the slot free.
func (d *Dispatcher) Releasing(handle Handler) Handler {
	return func(ticket Delivery) error {
		if err := handle(ticket); err != nil {
			return err
		}
		d.mu.Lock()
		d.released[ticket.Subject] = time.Time{}
		filled := d.nextPass
		d.mu.Unlock()
		d.notify()
		select {
		case <-filled:
		case <-d.stopped:
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		if _, still := d.released[ticket.Subject]; still {
			d.released[ticket.Subject] = time.Now()
		}
		return nil
	}
}

func (d *Dispatcher) notify() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

// Run fills free slots until ctx ends.
func (d *Dispatcher) Run(ctx context.Context, log *slog.Logger) {
	defer close(d.stopped)
	ticker := time.NewTicker(dispatchEvery)
	defer ticker.Stop()
	for {
		if err := d.dispatch(ctx); err != nil && ctx.Err() == nil {
			log.Debug("cannot give out slots, and will try again", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-d.wake:
		case <-ticker.C:
		}
	}
}

func (d *Dispatcher) dispatch(ctx context.Context) error {
	d.mu.Lock()
	maps.DeleteFunc(d.released, func(_ string, since time.Time) bool { return !since.IsZero() && time.Since(since) > ackTime })
	// A slot that is released during this pass is for the next, which knows all who waited for it.
	released := maps.Clone(d.released)
	defer close(d.nextPass)
	d.nextPass = make(chan struct{})
	d.mu.Unlock()
	if len(d.agents) == 0 {
		d.seen = 0 // It costs nothing now, and a stream that lost its end uses sequences again.
	}
	errs := []error{d.findWaiting(ctx)}
	for agent, tenants := range d.agents {
		err := d.fillSlots(ctx, agent, tenants, released)
		if errors.Is(err, ErrConflict) {
			d.notify()
		} else {
			errs = append(errs, err)
		}
		if len(tenants.from) == 0 {
			delete(d.agents, agent)
		}
	}
	return errors.Join(errs...)
}

// findWaiting notes the tenants of the tickets that have come since it last looked.
func (d *Dispatcher) findWaiting(ctx context.Context) error {
	for msg, err := range d.streams.Walk(ctx, ticketStream, waitingPrefix+">", d.seen) {
		if err != nil {
			return err
		}
		d.seen = msg.Seq
		ref, ok := readWaiting(msg)
		if !ok {
			continue
		}
		if d.agents[ref.Agent] == nil {
			d.agents[ref.Agent] = &waitingTenants{from: map[string]uint64{}, served: map[string]time.Time{}}
		}
		from := d.agents[ref.Agent].from
		from[ref.Tenant] = cmp.Or(from[ref.Tenant], msg.Seq)
	}
	return nil
}

// fillSlots returns [ErrConflict] if the agent's queue changed after its slots were counted. Without
// that guard, two dispatchers could fill one slot, and the second ticket would jump the next turn.
func (d *Dispatcher) fillSlots(ctx context.Context, agent string, tenants *waitingTenants, released map[string]time.Time) error {
	newest, err := d.streams.Last(ctx, ticketStream, ticketFilter(agent))
	if ignoreNotFound(err) != nil {
		return err
	}
	free, held, err := d.slots(ctx, agent, released)
	if err != nil {
		return err
	}
	now := time.Now()
	for tenant := range held {
		tenants.served[tenant] = now
	}
	for free > 0 && len(tenants.from) > 0 {
		tenant := slices.MinFunc(slices.Collect(maps.Keys(tenants.from)), func(a, b string) int {
			return cmp.Or(cmp.Compare(held[a], held[b]), tenants.served[a].Compare(tenants.served[b]), cmp.Compare(tenants.from[a], tenants.from[b]))
		})
		msg, err := d.streams.Next(ctx, ticketStream, tenantPrefix(agent, tenant)+">", tenants.from[tenant])
		if errors.Is(err, ErrNotFound) {
			delete(tenants.from, tenant)
			continue
		}
		if err == nil {
			newest.Seq, err = d.promote(ctx, msg, newest.Seq)
		}
		if err != nil {
			return err
		}
		tenants.from[tenant], tenants.served[tenant] = msg.Seq+1, time.Now()
		held[tenant]++
		free--
	}
	return nil
}

// slots returns how many of an agent's slots are free, and how many each tenant holds. A tenant
// that has just released its only one is there with 0.
func (d *Dispatcher) slots(ctx context.Context, agent string, released map[string]time.Time) (free int, held map[string]int, _ error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	consumer, err := d.streams.js.Consumer(ctx, ticketStream, ticketQueuePrefix+agent)
	if err != nil {
		return 0, nil, err
	}
	held, free = map[string]int{}, consumer.CachedInfo().Config.MaxAckPending
	if free <= 0 {
		return math.MaxInt, held, nil // Its limit has been lifted.
	}
	info, err := d.streams.call(ctx, "STREAM.INFO."+ticketStream, fmt.Appendf(nil, `{"subjects_filter":%q}`, ticketFilter(agent)))
	for subject, count := range info.State.Subjects {
		if _, done := released[subject]; done {
			count--
		}
		held[ReadTicket(Msg{Subject: subject}).Tenant] += int(count)
		free -= int(count)
	}
	return free, held, err
}

// promote moves a waiting ticket to its agent's queue, if that ends at the sequence after, and returns
// the new end. If a dispatcher is killed halfway, the id keeps the ticket from being queued twice.
// Past the duplicate window, the loop drops the second.
func (d *Dispatcher) promote(ctx context.Context, waiting Msg, after uint64) (end uint64, err error) {
	ref, ok := readWaiting(waiting)
	if !ok {
		return after, d.streams.delete(ctx, ticketStream, waiting.Seq)
	}
	ticket := nats.NewMsg(ticketSubject(ref))
	ticket.Header.Set(jetstream.MsgIDHeader, fmt.Sprint("promoted-", waiting.Seq, "-", waiting.Time.UnixNano()))
	end, err = d.streams.PublishGuarded(ctx, ticket, ticketFilter(ref.Agent), after)
	if err != nil {
		return 0, err
	}
	d.mu.Lock()
	delete(d.released, ticket.Subject) // That was the run's last ticket, and not this one.
	d.mu.Unlock()
	return end, d.streams.delete(ctx, ticketStream, waiting.Seq)
}
