package agents

import (
	"errors"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

const (
	sweepEvery = time.Second
	// removeAfter is how long a passed prompt waits for a purge before it is deleted by itself.
	removeAfter = 3 * sweepEvery
	// A run keeps its prompt for keepPrompt, or only for sweepEvery while the inbox is crowded:
	// it has over longInbox prompts, or over manyOverdue passed ones that no purge could reach.
	keepPrompt  = time.Minute
	longInbox   = 4096
	manyOverdue = 256
	// sweepWidth is how many prompts are examined at once, so that their writes share flushes.
	sweepWidth = 64
)

// sweeper removes prompts from the inbox, so that no run waits for that. Deleting one costs a flush, so
// it purges all those before the first that is still needed, and deletes singly only those that
// are held up behind that one. A run that lasts trades its prompt for a [bus.LongRun].
//
// Every worker sweeps, and any may die at any point: a prompt is removed only once its session's
// stored head says that it is not needed.
type sweeper struct {
	w *Worker
	// strays is how far [sweeper.removeStrays] has come.
	strays struct {
		begun   bool
		checked uint64
	}

	mu sync.Mutex
	// notes are by the prompt's sequence. They save reads, and point out the prompts that lie
	// behind a queued one. Without its note, a prompt goes once all those before it have.
	notes map[uint64]promptNote
}

// promptNote is what this worker last saw of a prompt: its session's head, and when.
type promptNote struct {
	head kv.Head
	at   time.Time
}

// promptState is how far a prompt in the inbox has come.
type promptState int

const (
	promptQueued promptState = iota
	promptRunning
	promptPassed
)

func newSweeper(w *Worker) *sweeper { return &sweeper{w: w, notes: map[uint64]promptNote{}} }

// run sweeps until the worker stops.
func (sw *sweeper) run() {
	sw.w.running.Go(func() { sw.repeat(sw.removeStrays) })
	sw.repeat(sw.sweep)
}

// note records that the prompt which a head names has started its run, or been passed.
func (sw *sweeper) note(head kv.Head) {
	sw.mu.Lock()
	defer sw.mu.Unlock()
	old := sw.notes[head.PromptSeq].head
	if head.Active && old.Run == head.Run && !old.Active {
		return // The run ended before its starter got here.
	}
	sw.notes[head.PromptSeq] = promptNote{head, time.Now()}
}

// noted returns the head that was noted for a run's prompt. A note from before a reconnect does
// not count, since the server may have lost what it describes.
func (sw *sweeper) noted(run string, prompt uint64) (kv.Head, bool) {
	sw.mu.Lock()
	n := sw.notes[prompt]
	sw.mu.Unlock()
	return n.head, n.head.Run == run && n.at.After(sw.w.connection.since())
}

// hasTaken reports whether this worker has started or passed a prompt lately.
func (sw *sweeper) hasTaken(prompt uint64) bool {
	sw.mu.Lock()
	defer sw.mu.Unlock()
	return sw.notes[prompt].head.Run != ""
}

// watch has a prompt examined at the next sweep, as if this worker had started it long ago.
func (sw *sweeper) watch(prompt uint64) {
	sw.mu.Lock()
	defer sw.mu.Unlock()
	if _, known := sw.notes[prompt]; !known {
		sw.notes[prompt] = promptNote{head: kv.Head{Active: true}}
	}
}

func (sw *sweeper) forget(prompt uint64) {
	sw.mu.Lock()
	defer sw.mu.Unlock()
	delete(sw.notes, prompt)
}

// overdue drops the notes before a sequence. It returns, in order, the prompts of the others that
// have been passed for [removeAfter], and those that have been running for keep.
func (sw *sweeper) overdue(first uint64, keep time.Duration) (passed, running []uint64) {
	sw.mu.Lock()
	defer sw.mu.Unlock()
	maps.DeleteFunc(sw.notes, func(prompt uint64, _ promptNote) bool { return prompt < first })
	for _, prompt := range slices.Sorted(maps.Keys(sw.notes)) {
		switch n := sw.notes[prompt]; {
		case !n.head.Active && time.Since(n.at) > removeAfter:
			passed = append(passed, prompt)
		case n.head.Active && time.Since(n.at) > keep:
			running = append(running, prompt)
		}
	}
	return passed, running
}

// repeat calls step every [sweepEvery] until the worker stops. What a step leaves, the next does.
func (sw *sweeper) repeat(step func() error) {
	w := sw.w
	for {
		if err := bus.Pause(w.accepting, sweepEvery); err != nil {
			return
		}
		err := step()
		if err != nil && w.accepting.Err() == nil {
			w.log.Debug("cannot sweep the inbox, and will try again", "error", err)
		}
	}
}

func (sw *sweeper) sweep() error {
	w := sw.w
	inbox, err := w.bus.Streams.Info(w.accepting, bus.PromptStream)
	if err != nil {
		return err
	}
	keep := sw.keepFor(inbox.State)
	if inbox.State.Msgs == 0 {
		return nil
	}
	purged, err := sw.purge(inbox.State.LastSeq, keep)
	if err != nil {
		return err
	}
	passed, running := sw.overdue(purged+1, keep)
	var group errgroup.Group
	group.SetLimit(sweepWidth)
	for _, prompt := range slices.Concat(passed, running) {
		group.Go(func() error { return sw.removeSingly(prompt, keep) })
	}
	return group.Wait()
}

// keepFor returns how long a run may keep its prompt, with the inbox as it is.
func (sw *sweeper) keepFor(inbox jetstream.StreamState) time.Duration {
	keep := keepPrompt
	if configured := sw.w.config.KeepPrompt; configured != nil {
		keep = min(keep, configured())
	}
	passed, _ := sw.overdue(inbox.FirstSeq, keep)
	if len(passed) > manyOverdue || inbox.Msgs > longInbox {
		return min(keep, sweepEvery)
	}
	return keep
}

// purge removes the inbox's oldest prompts, as far as they are passed. It stops at about the
// sequence last, so that new prompts cannot keep it going, and returns how far it came.
func (sw *sweeper) purge(last uint64, keep time.Duration) (upTo uint64, err error) {
	w := sw.w
	next, stop := iter.Pull2(w.bus.Inbox.Scan(w.accepting))
	defer stop()
	// The batches grow, so that a sweep which stops at the first prompt examines no other.
	for width, more := 1, true; more && upTo < last; width = min(2*width, sweepWidth) {
		var group errgroup.Group
		seqs, states := make([]uint64, width), make([]promptState, width)
		for i := range width {
			q, listErr, ok := next()
			if listErr != nil || !ok {
				err = listErr
				break
			}
			seqs[i] = q.Seq
			group.Go(func() (err error) {
				states[i], err = sw.examine(q, keep)
				return err
			})
		}
		err = errors.Join(err, group.Wait())
		for i := 0; i < width && more; i++ {
			more = states[i] == promptPassed
			if more {
				upTo = seqs[i]
			}
		}
	}
	return upTo, errors.Join(err, w.bus.Inbox.PurgeUpTo(w.accepting, upTo))
}

// removeSingly removes a prompt that no purge has reached, if it is passed.
func (sw *sweeper) removeSingly(prompt uint64, keep time.Duration) error {
	w := sw.w
	q, err := w.bus.Inbox.At(w.accepting, prompt)
	if errors.Is(err, bus.ErrNotFound) {
		sw.forget(prompt)
		return nil
	}
	if err != nil {
		return err
	}
	state, err := sw.examine(q, keep)
	if err == nil && state == promptPassed {
		err = w.bus.Inbox.EraseUpTo(w.accepting, q.Ref, q.Seq) // A session's prompts must go in order.
	}
	if err == nil && state != promptRunning {
		sw.forget(prompt)
	}
	return err
}

// examine returns a prompt's state. If its run has lasted for keep, it first lets the prompt go.
func (sw *sweeper) examine(q bus.Queued, keep time.Duration) (promptState, error) {
	w := sw.w
	if head, ok := sw.noted(q.Ref.Run, q.Seq); ok && !head.Active {
		return promptPassed, nil
	}
	head, err := w.store.CurrentHead(w.accepting, q.Ref)
	if err != nil {
		return promptQueued, err
	}
	passed, err := w.store.HasPassed(w.accepting, head, q)
	switch {
	case passed:
		return promptPassed, nil
	case err != nil, !head.Claimed(q):
		return promptQueued, err
	}
	s, err := w.run(q.Ref.Run).read(w.accepting)
	switch {
	case errors.Is(err, bus.ErrUnknownRun):
		return promptQueued, nil // It waits for a slot.
	case err != nil:
		return promptQueued, err
	case s.Started.PromptSeq != q.Seq: // A duplicate, which still holds its reply subject.
		return promptRunning, nil
	case s.Ended != nil, time.Since(s.First.Time) < keep:
		return promptRunning, nil
	}
	return sw.release(q, head)
}

// release stores what takes the place of a running prompt: its run's record, and the head that names it.
func (sw *sweeper) release(q bus.Queued, head kv.Head) (_ promptState, err error) {
	w := sw.w
	head.LongRun, err = w.bus.Inbox.AddLongRun(w.lifetime, q)
	if err == nil {
		err = w.store.SaveHead(w.lifetime, q.Ref, &head)
	}
	switch {
	case errors.Is(err, bus.ErrConflict): // The run has ended, or another worker came first.
		return promptRunning, w.bus.Inbox.RemoveLongRun(w.lifetime, q.Ref.Run, head.LongRun)
	case err != nil:
		return promptRunning, err
	}
	return promptPassed, nil
}

const (
	// strayAfter is how long after its record a head may still be written.
	strayAfter = 10 * time.Second
	// strayLookback is how many of the records from before its start a worker checks.
	strayLookback = 4 * sweepWidth
)

// removeStrays checks each new [bus.LongRun] once, and removes it unless its session's head names
// it. A worker that dies in [sweeper.release] leaves such a record, and no run's end would remove it.
func (sw *sweeper) removeStrays() error {
	w := sw.w
	if !sw.strays.begun {
		records, err := w.bus.Streams.Info(w.accepting, bus.LongRunStream)
		if err != nil {
			return err
		}
		sw.strays.begun, sw.strays.checked = true, records.State.LastSeq-min(records.State.LastSeq, strayLookback)
	}
	for record, err := range w.bus.Inbox.LongRuns(w.accepting, sw.strays.checked) {
		if err != nil || time.Since(record.Time) < strayAfter {
			return err
		}
		var head kv.Head
		if record.Ref.Run != "" {
			head, err = w.store.Head(w.accepting, record.Ref)
		}
		if err == nil && head.LongRun != record.Seq {
			err = w.bus.Inbox.RemoveLongRun(w.accepting, record.Ref.Run, record.Seq)
		}
		if err != nil {
			return err
		}
		sw.strays.checked = record.Seq
	}
	return nil
}
