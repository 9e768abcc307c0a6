package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// erasedPrefix is where workers hear that they must forget a run.
const erasedPrefix = "keel.erased."

// Purge removes the messages of a stream that match a filter. A missing stream has none.
func (b *Bus) Purge(ctx context.Context, stream, filter string) error {
	return b.PurgeBefore(ctx, stream, filter, 0)
}

// PurgeBefore is [Bus.Purge] for the messages before a sequence, or for all if that is 0.
func (b *Bus) PurgeBefore(ctx context.Context, stream, filter string, seq uint64) error {
	resp, err := b.call(ctx, "STREAM.PURGE."+stream, fmt.Appendf(nil, `{"filter":%q,"seq":%d}`, filter, seq))
	if err == nil && resp.Error != nil && resp.Error.ErrorCode != jetstream.JSErrCodeStreamNotFound {
		err = resp.Error
	}
	if err != nil {
		return fmt.Errorf("purge %s: %w", stream, err)
	}
	return nil
}

// Children returns the sub-agents' runs that a run has called for.
func (r Runs) Children(ctx context.Context, run string) ([]events.Ref, error) {
	var children []events.Ref
	for rec, err := range r.Log(ctx, run, Record{}) {
		if err != nil {
			return nil, err
		}
		if call, _ := rec.Event.Data.(events.ToolCall); call.ChildRun != "" {
			children = append(children, ChildOf(run, call))
		}
	}
	return children, nil
}

// SubagentPrefix begins the name of the tool that calls a sub-agent.
const SubagentPrefix = "agent__"

// ChildOf derives a sub-agent's run, in a session of its own, from the call.
func ChildOf(run string, call events.ToolCall) events.Ref {
	return events.RefOf(strings.TrimPrefix(call.Name, SubagentPrefix), "", ChildPromptID(run, call))
}

// ChildPromptID stands for the prompt that a sub-agent's run does not have.
func ChildPromptID(run string, call events.ToolCall) string { return run + ":" + call.CallID }

// Erase removes a run's timers, its chunks and last its log, which is what finds the others.
func (r Runs) Erase(ctx context.Context, run string) error { return r.EraseBefore(ctx, run, 0) }

// EraseBefore is [Runs.Erase], but spares the events from a sequence on, unless that is 0.
func (r Runs) EraseBefore(ctx context.Context, run string, seq uint64) error {
	run = safeToken(run)
	err := errors.Join(r.bus.Purge(ctx, timerStream, "keel.timer.*."+run+".*"), r.bus.Purge(ctx, chunkStream, "keel.chunk."+run+".>"))
	if err == nil {
		err = r.bus.PurgeBefore(ctx, runStream, runFilter(run), seq)
	}
	if err != nil {
		return err
	}
	return r.bus.nc.Publish(erasedPrefix+run, nil)
}

// OnErased calls f with each run whose log is erased from now on.
func (r Runs) OnErased(f func(run string)) (*nats.Subscription, error) {
	return r.bus.nc.Subscribe(erasedPrefix+"*", func(msg *nats.Msg) { f(strings.TrimPrefix(msg.Subject, erasedPrefix)) })
}

// EraseTickets takes a run out of the line for a place.
func (qs Queues) EraseTickets(ctx context.Context, ref events.Ref) error {
	return qs.bus.Purge(ctx, ticketStream, ticketPrefix+Escape(ref.Agent)+"."+Escape(ref.Session)+"."+safeToken(ref.Run))
}

// Erase removes the tasks of ref's session.
func (ts Tasks) Erase(ctx context.Context, ref events.Ref) error {
	return ts.bus.Purge(ctx, taskStream, taskSubjects(ref)+"*")
}

// Erase removes the payloads that [Blobs.OfSession] names.
func (bs Blobs) Erase(ctx context.Context, owners ...events.Ref) error {
	names, err := bs.OfSession(ctx, owners...)
	if err != nil {
		return err
	}
	return bs.Remove(ctx, names)
}

// OfSession names the payloads of runs, or of whole sessions where Run is empty.
func (bs Blobs) OfSession(ctx context.Context, owners ...events.Ref) (names []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	store, err := bs.bus.blobStore(ctx)
	if err != nil {
		return nil, err
	}
	objects, err := store.List(ctx)
	if err != nil && !errors.Is(err, jetstream.ErrNoObjectsFound) {
		return nil, fmt.Errorf("list payloads: %w", err)
	}
	for _, object := range objects {
		if slices.ContainsFunc(owners, func(owner events.Ref) bool { return strings.HasPrefix(object.Name, blobFolder(owner)) }) {
			names = append(names, object.Name)
		}
	}
	return names, nil
}

// Remove removes payloads by name.
func (bs Blobs) Remove(ctx context.Context, names []string) error {
	ctx, cancel := context.WithTimeout(ctx, blobTimeout)
	defer cancel()
	store, err := bs.bus.blobStore(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := store.Delete(ctx, name); err != nil && !errors.Is(err, jetstream.ErrObjectNotFound) {
			return fmt.Errorf("erase payloads: %w", err)
		}
	}
	return nil
}

// blobFolder begins the name of each payload of a run, or of a session and all its runs.
// The session is hashed because the store spells a name out in a subject, a third longer.
func blobFolder(owner events.Ref) string {
	return strings.TrimSuffix(Escape(owner.Agent)+"/"+naming.Digest(owner.Session)+"/"+owner.Run, "/") + "/"
}
