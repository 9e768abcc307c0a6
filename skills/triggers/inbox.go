package triggers

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// inboxStarts tracks how far back the waits of the prompts in the inbox may look. That does not follow
// the inbox's order, since a trigger's prompt can be for an old event. It reads each prompt once.
type inboxStarts struct {
	mu   sync.Mutex
	next uint64
	// candidates has each prompt that looks further back than all behind it, so both fields ascend.
	candidates []promptStart
}

type promptStart struct {
	seq uint64
	at  time.Time
}

// oldest returns the earliest such time, or zero for an empty inbox. A prompt that has left
// counts until those before it have, which only spares more.
func (s *inboxStarts) oldest(ctx context.Context, b *bus.Bus) (time.Time, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var front uint64
	for q, err := range b.Inbox.List(ctx, "") {
		if err != nil {
			return time.Time{}, err
		}
		front = q.Seq
		break
	}
	if front == 0 {
		s.next, s.candidates = 0, nil
		return time.Time{}, nil
	}
	for q, err := range b.Inbox.ListFrom(ctx, "", s.next) {
		if err != nil {
			return time.Time{}, err
		}
		s.add(promptStart{seq: q.Seq, at: cmp.Or(cmp.Or(q.Prompt.Trigger, &events.Cause{}).Time, q.Accepted)})
	}
	for _, candidate := range s.candidates {
		if candidate.seq >= front {
			return candidate.at, nil
		}
		s.candidates = s.candidates[1:]
	}
	return time.Time{}, nil
}

func (s *inboxStarts) add(start promptStart) {
	kept := len(s.candidates)
	for kept > 0 && !s.candidates[kept-1].at.Before(start.at) {
		kept--
	}
	s.candidates, s.next = append(s.candidates[:kept], start), start.seq+1
}
