package bus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/naming"
)

// Starts yields the run.started events of an agent's session, newest first. An empty name
// matches all. It begins at about the time from, or with the newest if that is zero.
func (r *Runs) Starts(ctx context.Context, agent, session string, from time.Time) iter.Seq2[Record, error] {
	filter := logPrefix + "*." + naming.Token(agent) + "." + naming.Token(session) + "." + string(events.TypeRunStarted)
	return r.records(ctx, RunStream, iterate.Over(func(emit func(Msg) error) error {
		sealed := r.sealedStarts(ctx)
		if agent != "" && session != "" {
			sealed = r.sealedStartsOf(ctx, RefOfTokens(naming.Escape(agent), naming.Escape(session), ""))
		}
		listed := map[string]bool{}
		for _, starts := range []iter.Seq2[Msg, error]{r.streams.WalkBack(ctx, RunStream, filter, from), sealed} {
			for start, err := range starts {
				if err != nil {
					return err
				}
				run := runOf(start.Subject)
				if listed[run] || start.Sealed && !from.IsZero() && start.Time.After(from) || !naming.Within(start.Subject, filter) {
					continue
				}
				if !start.Sealed || session != "" { // The whole archive has each start once, and is too long to remember.
					listed[run] = true
				}
				if err := emit(start); err != nil {
					return err
				}
			}
		}
		return nil
	}))
}

// sealedStarts yields each run.started in the archive, newest first.
func (r *Runs) sealedStarts(ctx context.Context) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		for rec, err := range r.archive.newestFirst(ctx, runStarts) {
			if err != nil {
				return err
			}
			if err := emit(rec.Msgs[0].unsealed()); err != nil {
				return err
			}
		}
		return nil
	})
}

// sealedStartsOf is [Runs.sealedStarts] for one session.
func (r *Runs) sealedStartsOf(ctx context.Context, session events.Ref) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		for run, err := range r.SealedIn(ctx, session) {
			if err != nil {
				return err
			}
			for first, err := range r.archive.forward(ctx, logOf(run).owner, 0) {
				if err == nil {
					err = emit(first)
				}
				if err != nil {
					return err
				}
				break
			}
		}
		return nil
	})
}

// SealedIn yields the ids of a session's runs whose start has been sealed, newest first. One may
// come twice, and may have been erased since.
func (r *Runs) SealedIn(ctx context.Context, session events.Ref) iter.Seq2[string, error] {
	return iterate.Over(func(emit func(string) error) error {
		for rec, err := range r.archive.recordsOf(ctx, sessionOfRun(session).owner) {
			if err != nil {
				return err
			}
			for _, run := range slices.Backward(rec.Runs) {
				if err := emit(run); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// EndsBefore yields each run.ended that was stored before a time, about oldest first. It loads
// nothing from [Blobs], so an event's data may be missing. It may miss one that is trimmed meanwhile.
func (r *Runs) EndsBefore(ctx context.Context, before time.Time) iter.Seq2[Record, error] {
	return iterate.Over(func(emit func(Record) error) error {
		emitEnd := func(msg Msg) error {
			rec := Record{Seq: msg.Seq}
			err := rec.Event.UnmarshalJSON(msg.Data)
			if err != nil || rec.Event.Run != runOf(msg.Subject) {
				return nil // A corrupt message is no proof that the run has ended.
			}
			return emit(rec)
		}
		oldest, err := r.streams.Next(ctx, RunStream, ">", 1)
		if errors.Is(err, ErrNotFound) {
			oldest.Seq = math.MaxUint64
		} else if err != nil {
			return err
		}
		for rec, err := range r.archive.oldestFirst(ctx, runEnds, 0) {
			if err != nil {
				return err
			}
			if !rec.Msgs[0].unsealed().Time.Before(before) {
				break
			}
			if end := rec.end().unsealed(); end.Time.Before(before) && end.Seq < oldest.Seq {
				if err := emitEnd(end); err != nil {
					return err
				}
			}
		}
		for msg, err := range r.streams.Walk(ctx, RunStream, typeFilter(events.TypeRunEnded), oldest.Seq-1) {
			if err != nil || !msg.Time.Before(before) {
				return err
			}
			if err := emitEnd(msg); err != nil {
				return err
			}
		}
		return nil
	})
}

// Unended returns the ids of the runs whose log has a start and no end, sorted. It lists the
// subjects of the log, which holds up writes for a moment, and reads the first and last record of
// each run that was sealed before it ended.
func (r *Runs) Unended(ctx context.Context) ([]string, error) {
	ended, err := r.runsWith(ctx, events.TypeRunEnded) // First, since an end may be trimmed with its start.
	if err != nil {
		return nil, err
	}
	started, err := r.runsWith(ctx, events.TypeRunStarted)
	if err != nil {
		return nil, err
	}
	for _, in := range []struct {
		kind string
		runs map[string]bool
	}{{startOnly, started}, {endOnly, ended}} {
		for rec, err := range r.archive.oldestFirst(ctx, in.kind, 0) {
			if err != nil {
				return nil, err
			}
			in.runs[runOf(rec.Msgs[0].Subject)] = true
		}
	}
	maps.DeleteFunc(started, func(run string, _ bool) bool { return ended[run] })
	return slices.Sorted(maps.Keys(started)), nil
}

// runsWith returns the set of runs that have an event of a type.
func (r *Runs) runsWith(ctx context.Context, kind events.Type) (map[string]bool, error) {
	stream, err := r.streams.js.Stream(ctx, RunStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, ErrNoStreams
	}
	if err != nil {
		return nil, fmt.Errorf("list the runs: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(typeFilter(kind)))
	if err != nil {
		return nil, fmt.Errorf("list the runs: %w", err)
	}
	runs := map[string]bool{}
	for subject := range info.State.Subjects {
		runs[runOf(subject)] = true
	}
	return runs, nil
}

// recentEvents is how far back [Runs.Recent] looks.
const recentEvents = 1000

// Recent returns the runs that have not ended, and have one of the latest 1,000 logged events.
func (r *Runs) Recent(ctx context.Context) (runs []string, _ error) {
	met, read := map[string]bool{}, 0
	for msg, err := range r.streams.WalkBack(ctx, RunStream, ">", time.Time{}) {
		read++
		if err != nil || read > recentEvents {
			return runs, err
		}
		run := runOf(msg.Subject)
		if !met[run] && !strings.HasSuffix(msg.Subject, "."+string(events.TypeRunEnded)) {
			runs = append(runs, run)
		}
		met[run] = true
	}
	return runs, nil
}

// Erase removes a run's timers, its jobs' results, its chunks, and its events before a sequence, or all of them
// if before is 0. The log goes last, so that an erasure which fails can be repeated.
func (r *Runs) Erase(ctx context.Context, run string, before uint64) error {
	run = safeToken(run)
	err := errors.Join(
		r.streams.Purge(ctx, timerStream, "keel.timer.*."+run+".*", 0),
		r.streams.Purge(ctx, resultStream, JobResultSubject(run, "*"), 0),
		r.streams.Purge(ctx, ChunkStream, "keel.chunk."+run+".>", 0),
	)
	if err == nil {
		err = r.announceErasure(ctx, run, before)
	}
	if err == nil {
		err = r.archive.erase(ctx, logOf(run), before)
	}
	if err != nil {
		return err
	}
	return r.streams.nc.Publish(erasedPrefix+run, nil)
}

// OnErased calls f with the id of each run that is erased from now on, so that a worker can
// drop what it has cached. The caller ends the subscription.
func (r *Runs) OnErased(f func(run string)) (*nats.Subscription, error) {
	return r.streams.nc.Subscribe(erasedPrefix+"*", func(msg *nats.Msg) { f(strings.TrimPrefix(msg.Subject, erasedPrefix)) })
}
