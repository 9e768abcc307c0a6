package kv

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// A head and its session's inbox are read together here, because each lags the other in one case:
//
//   - A prompt that the session has passed stays in the inbox until the next purge.
//   - The first run of a session with no name starts before there is a head.

// Claim makes a prompt the one that the session is on. The caller saves the head.
func (h *Head) Claim(q bus.Queued) {
	h.Run, h.PromptSeq, h.Active, h.LongRun = q.Ref.Run, q.Seq, true, 0
}

// Claimed reports whether a prompt is the last that the session took. It compares the run too,
// since an inbox that has lost its end in a power cut uses sequences again.
func (h Head) Claimed(q bus.Queued) bool { return q.Seq == h.PromptSeq && q.Ref.Run == h.Run }

// Passed returns the sequence up to which a session no longer needs its prompts that are still in
// the inbox, or 0 if it needs them all.
//
// A session's prompts are removed in order. So if the one that it took last is gone, all those that
// are left came later, whatever their sequences.
func (s *Store) Passed(ctx context.Context, head Head) (uint64, error) {
	if head.PromptSeq == 0 {
		return 0, nil
	}
	q, err := s.bus.Inbox.At(ctx, head.PromptSeq)
	switch {
	case errors.Is(err, bus.ErrNotFound):
		return 0, nil
	case err != nil, !head.Claimed(q):
		return 0, err
	case head.Active && head.LongRun == 0:
		return head.PromptSeq - 1, nil
	default:
		return head.PromptSeq, nil
	}
}

// HasPassed reports whether a session with this head no longer needs one of its prompts.
func (s *Store) HasPassed(ctx context.Context, head Head, q bus.Queued) (bool, error) {
	switch {
	case q.NeedsRouting(), q.Seq > head.PromptSeq:
		return false, nil
	case head.Claimed(q):
		return !head.Active || head.LongRun > 0, nil
	}
	passed, err := s.Passed(ctx, head)
	return q.Seq <= passed, err
}

// RemovePassed removes the prompts that ref's session has passed. Call it before erasing one of
// the session's runs, whose log is the last thing that keeps its prompt from running again.
func (s *Store) RemovePassed(ctx context.Context, ref events.Ref, head Head) error {
	passed, err := s.Passed(ctx, head)
	if err != nil || passed == 0 {
		return err
	}
	return s.bus.Inbox.EraseUpTo(ctx, ref, passed)
}

// CurrentHead is [Store.Head], except for a session whose first run has started with no head.
// It then returns the head that a claim would have stored, which can be saved.
func (s *Store) CurrentHead(ctx context.Context, ref events.Ref) (Head, error) {
	head, err := s.Head(ctx, ref)
	if err != nil || head.Exists() {
		return head, err
	}
	q, err := s.bus.Inbox.Next(ctx, ref)
	if err == nil && q.OpensSession() {
		_, err = s.bus.Runs.LastEvent(ctx, q.Ref.Run)
		if err == nil {
			head.Claim(q)
			return head, nil
		}
	}
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return head, err
	}
	return s.Head(ctx, ref) // It may have been written, and the prompt purged, since the first read.
}

// mostExamined bounds the prompts whose heads one listing or count reads, so that a long queue
// does not slow it.
const mostExamined = 1024

// CurrentSessions is [Store.Sessions] with those whose first run is under way and has no head yet.
func (s *Store) CurrentSessions(ctx context.Context, agent string) iter.Seq2[Session, error] {
	return func(yield func(Session, error) bool) {
		nextPrompt, stop := iter.Pull2(s.bus.Inbox.Newest(ctx, agent, "", time.Time{}))
		defer stop()
		q, promptErr, more := nextPrompt()
		examined := 0
		// yieldNewer yields the sessions with no head whose prompts came after a time.
		yieldNewer := func(than time.Time) bool {
			for more && examined < mostExamined && (promptErr != nil || q.Time.After(than)) {
				head, err := Head{}, promptErr
				if err == nil && q.OpensSession() {
					head, err = s.CurrentHead(ctx, q.Ref)
				}
				if err != nil {
					yield(Session{}, err)
					return false
				}
				if !head.Exists() && head.Claimed(q) && !yield(Session{Ref: q.Ref, Head: head, Updated: q.Time}, nil) {
					return false
				}
				q, promptErr, more = nextPrompt()
				examined++
			}
			return true
		}
		for session, err := range s.Sessions(ctx, agent) {
			if err == nil && !yieldNewer(session.Updated) {
				return
			}
			if !yield(session, err) || err != nil {
				return
			}
		}
		yieldNewer(time.Time{})
	}
}

// Backlog is [bus.Queues.Backlog] without the passed prompts among the inbox's oldest 1,024.
func (s *Store) Backlog(ctx context.Context) (bus.Backlog, error) {
	backlog, err := s.bus.Queues.Backlog(ctx)
	if err != nil {
		return backlog, err
	}
	examined := 0
	for q, err := range s.bus.Inbox.Scan(ctx) {
		examined++
		if err != nil || examined > mostExamined {
			return backlog, err
		}
		head, err := s.Head(ctx, q.Ref)
		if err != nil {
			return backlog, err
		}
		passed, err := s.HasPassed(ctx, head, q)
		if err != nil {
			return backlog, err
		}
		agent := backlog.KeyOf(q.Subject())
		if passed && backlog.Prompts[agent] > 0 {
			backlog.Prompts[agent]--
		}
	}
	return backlog, nil
}
