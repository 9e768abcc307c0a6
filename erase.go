package keel

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// Erased is what an erasure removed, or in a dry run would remove, and what is out of its reach.
type Erased = kv.Erased

// EraseOptions changes [Client.EraseUser] and [Client.EraseTenant].
type EraseOptions struct {
	// DryRun only counts, and changes nothing.
	DryRun bool
}

// outOfReach is where no erasure can follow the data.
var outOfReach = []string{
	"backups, exported sessions and saved runs",
	"what model providers, tools, hooks and subscribers were sent, and your own streams",
	"logs, traces and metrics",
	"files in a workspace that callers share, or that is named by state",
	"others' runs that quote them, that they approved, cancelled or scored, or that a trigger started from their runs' events",
	"events that started no run of theirs, until those are trimmed",
	"damaged records, and the reports of them, whose owner cannot be read",
	"their keys, which kctl keys revoke stops",
	"what the file system or the disk keeps of overwritten files, such as snapshots",
}

// EraseUser removes all that came from a user of a tenant: prompts, sessions, runs, sub-agents' runs,
// forks, retries, notes, payloads, files, index entries, and the events in Keel's own stream that
// started the runs. Runs under way are cancelled. An embedded store's files are then overwritten, for
// which its server restarts. An empty tenant means the user who has none, and an empty user is an error.
//
// It records the request and waits while the runtime carries it out. From then on the erasure finishes
// whatever is killed, and even if ctx ends. With [ErrNoRuntime], that is when a runtime next starts.
func (c *Client) EraseUser(ctx context.Context, tenant, user string, opts EraseOptions) (Erased, error) {
	if user == "" {
		return Erased{}, errors.New("the user's name is empty; name the user to erase")
	}
	return c.requestErasure(ctx, events.Owner{Tenant: tenant, User: user}, opts)
}

// EraseTenant is [Client.EraseUser] for a tenant and all its users. An empty name is an error.
func (c *Client) EraseTenant(ctx context.Context, tenant string, opts EraseOptions) (Erased, error) {
	if tenant == "" {
		return Erased{}, errors.New("the tenant's name is empty; name the tenant to erase")
	}
	return c.requestErasure(ctx, events.Owner{Tenant: tenant}, opts)
}

func (c *Client) requestErasure(ctx context.Context, of events.Owner, opts EraseOptions) (Erased, error) {
	if err := of.Caller().Check(); err != nil {
		return Erased{}, err
	}
	if opts.DryRun {
		found, err := c.find(ctx, of)
		return found.count(), err
	}
	erasure := kv.Erasure{ID: rand.Text(), Of: of}
	if err := c.store().SaveErasure(ctx, erasure); err != nil {
		return Erased{}, fmt.Errorf("record the erasure: %w", err)
	}
	// After any other error the runtime finds the record by itself.
	if _, err := c.bus.Requests.Send(ctx, bus.EraseSubject, nil); errors.Is(err, ErrNoRuntime) && !c.isUnderWay(ctx, erasure.ID) {
		return Erased{}, fmt.Errorf("the erasure is recorded, and waits for a runtime: %w", err)
	}
	return c.awaitErasure(ctx, erasure.ID)
}

// isUnderWay reports whether a runtime has taken up an erasure. One that is restarting its server answers no request.
func (c *Client) isUnderWay(ctx context.Context, id string) bool {
	const reconnectTime = time.Second
	if err := bus.Pause(ctx, reconnectTime); err != nil {
		return false
	}
	_, sendErr := c.bus.Requests.Send(ctx, bus.EraseSubject, nil)
	erasure, err := c.store().Erasure(ctx, id)
	return !errors.Is(sendErr, ErrNoRuntime) || err == nil && erasure.Erased.OutOfReach != nil
}

func (c *Client) awaitErasure(ctx context.Context, id string) (Erased, error) {
	for {
		if err := bus.Pause(ctx, 100*time.Millisecond); err != nil {
			return Erased{}, fmt.Errorf("the erasure is recorded, and the runtime will finish it: %w", err)
		}
		read, cancel := context.WithTimeout(ctx, time.Second) // The server's restart loses a request.
		erasure, err := c.store().Erasure(read, id)
		cancel()
		switch {
		case errors.Is(err, bus.ErrNotFound), err != nil && c.bus.JetStream().Conn().IsClosed():
			return Erased{}, fmt.Errorf("the erasure's record cannot be read; erase again: %w", err)
		case !erasure.Finished.IsZero():
			return erasure.Erased, nil
		case erasure.Problem != "":
			return erasure.Erased, fmt.Errorf("the erasure is recorded, and the runtime keeps trying to finish it: %s", erasure.Problem)
		}
	}
}

// belongings is what the store was found to hold of a user or a tenant.
type belongings struct {
	*bus.Holdings
	sessions []events.Ref
	notes    []events.Note
	payloads []string
	// scored has their runs that have scores, even any whose log has gone.
	scored map[string]kv.ScoredRun
}

func (c *Client) find(ctx context.Context, of events.Owner) (belongings, error) {
	if of == (events.Owner{}) { // The client for no caller lists everyone's.
		return belongings{}, errors.New("the erasure names nobody")
	}
	theirs := c.For(of.Caller())
	held, err := c.bus.Holdings(ctx, theirs.lists)
	if err != nil {
		return belongings{}, err
	}
	found := belongings{Holdings: held, sessions: slices.Collect(maps.Keys(held.Sessions))}
	found.notes, err = theirs.Notes(ctx)
	if err != nil {
		return found, err
	}
	found.scored, err = c.store().ScoredRuns(ctx, func(run kv.ScoredRun) bool { return theirs.lists(run.Owner()) })
	if err != nil {
		return found, err
	}
	found.payloads, err = c.bus.Blobs.List(ctx, found.sessions...)
	return found, err
}

func (b belongings) count() Erased {
	if b.Holdings == nil {
		return Erased{}
	}
	return Erased{Sessions: len(b.sessions), Runs: b.Runs, Notes: len(b.notes), Payloads: len(b.payloads), Events: b.Events, OutOfReach: slices.Clone(outOfReach)}
}

// eraseRounds is how often an erasure looks for what is left. What the last finds came after it began.
const eraseRounds = 4

// CarryOut is the part of a recorded erasure that needs only NATS. It is for the runtime:
// applications call [Client.EraseUser]. If it is cut short, it can be repeated.
//
// It calls outside with the sessions that it found, before and after it erases them, to
// remove what they have outside the store.
func (c *Client) CarryOut(ctx context.Context, e *kv.Erasure, outside func(sessions []events.Ref) error) error {
	for round := range eraseRounds {
		found, err := c.find(ctx, e.Of)
		if err != nil {
			return err
		}
		if e.Erased.OutOfReach == nil { // The counts are stored first, since a second try would find less.
			e.Erased = found.count()
			if err := c.store().SaveErasure(ctx, *e); err != nil {
				return err
			}
		}
		if round > 0 && len(found.sessions)+len(found.notes)+len(found.scored) == 0 {
			return c.bus.Blobs.RemoveUnfinished(ctx)
		}
		if err := errors.Join(found.RemoveEvents(ctx), outside(found.sessions)); err != nil {
			return err
		}
		if err := c.eraseBelongings(ctx, found, round > 0); err != nil {
			return err
		}
		if err := outside(found.sessions); err != nil {
			return err
		}
	}
	e.Erased.OutOfReach = append(e.Erased.OutOfReach, "prompts that kept coming during the erasure; stop what sends them, and erase again")
	return c.bus.Blobs.RemoveUnfinished(ctx)
}

// eraseBelongings deletes each session. With orphans, it also removes what no session leads to, which is slow.
func (c *Client) eraseBelongings(ctx context.Context, found belongings, orphans bool) error {
	busy := false
	for _, session := range found.sessions {
		err := c.deleteSession(ctx, session)
		switch {
		case errors.Is(err, ErrBusy): // A sub-agent's goes with its parent.
			busy = true
		case err != nil && !errors.Is(err, ErrUnknownSession):
			return err
		}
	}
	for _, note := range found.notes {
		if err := c.store().EraseNotes(ctx, note.Owner); err != nil {
			return err
		}
	}
	for run := range found.scored {
		if err := c.store().EraseScores(ctx, run); err != nil {
			return err
		}
	}
	if !orphans || busy { // A run under way must not lose parts of its log.
		return nil
	}
	if err := c.bus.Blobs.Remove(ctx, found.payloads); err != nil {
		return err
	}
	for session, runs := range found.Sessions {
		for _, run := range runs {
			session.Run = run
			if err := c.eraseRun(ctx, session); err != nil {
				return err
			}
		}
	}
	return found.RemoveRest(ctx)
}
