package bus

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// unroutedKept is how long one reading of a shared subject is used, and so held in memory.
const unroutedKept = 10 * time.Second

// unroutedIndex has the prompts that were found to need routing, for each subject that was read lately.
// All sessions share one reading, so a burst is not read again for each prompt that overtakes it.
type unroutedIndex struct {
	mu        sync.Mutex
	bySubject map[string]*unroutedPrompts
}

type unroutedPrompts struct {
	// read is the sequence up to which bySession has them all, oldest first.
	read      uint64
	bySession map[string][]uint64
}

// RouteAhead is [Inbox.Route] that leaves other sessions' prompts where they are. Those of
// q's own session go first, so its order holds. A prompt that has left the inbox is skipped.
func (in *Inbox) RouteAhead(ctx context.Context, q Queued) (err error) {
	seqs := []uint64{q.Seq}
	if !q.OpensSession() {
		seqs, err = in.unroutedUpTo(ctx, q)
	}
	if err != nil {
		return err
	}
	for _, seq := range seqs {
		// Read again, so as not to bring back a prompt that has been routed or erased.
		msg, err := in.streams.At(ctx, PromptStream, seq)
		if errors.Is(err, ErrNotFound) {
			continue
		}
		if err != nil {
			return err
		}
		if now := ReadPrompt(msg); now.subject != q.subject || now.Ref.SessionKey() != q.Ref.SessionKey() {
			return nil // A power cut has given the sequence to another prompt.
		}
		if err := in.routeAlone(ctx, msg); err != nil {
			return err
		}
	}
	return nil
}

// unroutedUpTo returns the sequences of the prompts of q's session on q's subject, up to and including q.
func (in *Inbox) unroutedUpTo(ctx context.Context, q Queued) ([]uint64, error) {
	index := &in.unrouted
	index.mu.Lock()
	defer index.mu.Unlock()
	found := index.of(q.subject)
	if found.read < q.Seq {
		for msg, err := range in.streams.Scan(ctx, PromptStream, q.subject, found.read) {
			if err != nil {
				return nil, err
			}
			if other := ReadPrompt(msg); other.subject == q.subject && other.NeedsRouting() {
				session := other.Ref.SessionKey()
				found.bySession[session] = append(found.bySession[session], msg.Seq)
			}
			found.read = msg.Seq
			if msg.Seq >= q.Seq {
				break
			}
		}
	}
	seqs := found.bySession[q.Ref.SessionKey()]
	end, _ := slices.BinarySearch(seqs, q.Seq+1)
	return seqs[:end], nil
}

// of returns what is known of a subject. The caller holds the lock.
func (u *unroutedIndex) of(subject string) *unroutedPrompts {
	if u.bySubject == nil {
		u.bySubject = map[string]*unroutedPrompts{}
	}
	if u.bySubject[subject] == nil {
		u.bySubject[subject] = &unroutedPrompts{bySession: map[string][]uint64{}}
		time.AfterFunc(unroutedKept, func() {
			u.mu.Lock()
			defer u.mu.Unlock()
			delete(u.bySubject, subject)
		})
	}
	return u.bySubject[subject]
}
