package listing

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"math"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/iterate"
)

// Query asks for the runs that have started, from a position on.
type Query struct {
	Filter Filter
	Sort   Sort
	// Top is the log's last sequence when the list began. A run that started later is left out.
	Top uint64
	// After is the position of the last run that was seen, and AfterTime is that run's Time.
	After     Position
	AfterTime time.Time `json:",omitzero"`
}

// includes reports whether a run that matches the filter is still to come.
func (q Query) includes(r Run) bool { return r.Seq <= q.Top && q.Sort.Position(r).compare(q.After) < 0 }

func (q *Query) pass(r Run) { q.After, q.AfterTime = q.Sort.Position(r), r.Time }

// Listed is a run in a list, and the cursor from which that list goes on after it.
type Listed struct {
	Run
	Cursor string
}

// Runs yields the runs that match a filter, in an order, after a cursor or from the beginning
// if that is "". If brief, their text is cut as by [Run.Brief].
func Runs(ctx context.Context, b *bus.Bus, f Filter, sort Sort, cursor string, brief bool) iter.Seq2[Listed, error] {
	return iterate.Over(func(emit func(Listed) error) error {
		l, err := openList(ctx, b, f, cmp.Or(sort, SortNewest), cursor)
		if err != nil {
			return err
		}
		defer l.stopPrompts()
		return l.merge(ctx, func(run Run) error {
			if brief {
				run = run.Brief()
			} else if run.Shortened {
				whole, err := describe(ctx, b, run.ID, false)
				if err != nil {
					return ignoreErased(err)
				}
				run = whole.Run
			}
			return emit(Listed{Run: run, Cursor: l.cursor()})
		})
	})
}

// Total counts the runs that match a filter, and adds up what they spent, each sub-agent once.
func Total(ctx context.Context, b *bus.Bus, f Filter) (Totals, error) {
	l, err := openList(ctx, b, f, SortNewest, "")
	if err != nil {
		return Totals{}, err
	}
	defer l.stopPrompts()
	totals, err := indexFor(ctx, b, f).total(ctx, l.query)
	if err != nil {
		totals, err = totalFromStore(ctx, b, l.query)
	}
	if err != nil {
		return Totals{}, err
	}
	err = l.emitPrompts(ctx, time.Time{}, func(run Run) error {
		totals.Runs, totals.Usage = totals.Runs+1, totals.Usage.Plus(run.Usage)
		return nil
	})
	return totals, err
}

// Find returns one run, whether it is queued, under way or ended, or [bus.ErrUnknownRun].
func Find(ctx context.Context, b *bus.Bus, id string) (Run, error) {
	for range 2 { // It may leave the inbox between the two looks.
		s, err := describe(ctx, b, id, false)
		if err == nil {
			return s.Run, nil
		}
		if !errors.Is(err, bus.ErrUnknownRun) {
			return Run{}, err
		}
		q, err := b.Inbox.Find(ctx, "", id)
		if err == nil {
			return queued(q, false).Run, nil
		}
		if !errors.Is(err, bus.ErrNotFound) {
			return Run{}, err
		}
	}
	return Run{}, bus.ErrUnknownRun
}

// list merges the runs that had started when it began with the prompts that were then queued.
// It reads both from their newest end, so a page costs the same however many there are.
type list struct {
	bus     *bus.Bus
	query   Query
	matches func(*Summary) bool

	// prompt is the next one to consider. Its Seq is 0 once there are no more.
	prompt      bus.Queued
	nextPrompt  func() (bus.Queued, error, bool)
	stopPrompts func()
	// queued holds the runs that were listed for a prompt, since one may be in the inbox twice.
	queued map[string]bool
}

// listCursor is how far a list has got.
type listCursor struct {
	Sort       Sort      `json:"o"`
	Top        uint64    `json:"t"`
	Rank       int64     `json:"r,omitempty"`
	Seq        uint64    `json:"s"`
	Time       time.Time `json:"st,omitzero"`
	Prompt     uint64    `json:"p,omitempty"`
	PromptTime time.Time `json:"pt,omitzero"`
}

func (l *list) cursor() string {
	q := l.query
	raw, _ := json.Marshal(listCursor{ // Numbers and stored times always encode.
		Sort: q.Sort, Top: q.Top, Rank: q.After.Rank, Seq: q.After.Seq, Time: q.AfterTime, Prompt: l.prompt.Seq, PromptTime: l.prompt.Time,
	})
	return base64.RawURLEncoding.EncodeToString(raw)
}

func parseCursor(cursor string, sort Sort) (listCursor, error) {
	if cursor == "" {
		return listCursor{Sort: sort, Rank: math.MaxInt64, Prompt: math.MaxUint64}, nil
	}
	var at listCursor
	raw, err := base64.RawURLEncoding.DecodeString(cursor)
	if err == nil {
		err = json.Unmarshal(raw, &at)
	}
	if err != nil || at.Sort != sort || max(at.Top, at.Seq) > math.MaxInt64 {
		return at, ErrBadCursor
	}
	return at, nil
}

func openList(ctx context.Context, b *bus.Bus, f Filter, sort Sort, cursor string) (*list, error) {
	if err := sort.Check(); err != nil {
		return nil, fmt.Errorf("%w: Sort %w", ErrBadFilter, err)
	}
	at, err := parseCursor(cursor, sort)
	if err := cmp.Or(f.Check(), err); err != nil {
		return nil, err
	}
	l := &list{
		bus: b, matches: f.matcher(), queued: map[string]bool{}, stopPrompts: func() {},
		query: Query{Filter: f, Sort: sort, Top: at.Top, After: Position{Rank: at.Rank, Seq: at.Seq}, AfterTime: at.Time},
	}
	// The inbox is read before the log's end. The other way round, a run could start after
	// the one read and leave the inbox before the other.
	if at.Prompt > 0 && f.admits(events.StatusQueued) && len(f.Scores) == 0 {
		err = l.openPrompts(ctx, at)
	}
	if err == nil && cursor == "" {
		l.query.Top, err = lastLogged(ctx, b)
	}
	if err != nil {
		l.stopPrompts()
		return nil, err
	}
	return l, nil
}

func lastLogged(ctx context.Context, b *bus.Bus) (uint64, error) {
	info, err := b.Streams.Info(ctx, bus.RunStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return 0, bus.ErrNoStreams
	}
	if err != nil {
		return 0, fmt.Errorf("list the runs: %w", err)
	}
	return info.State.LastSeq, nil
}

func (l *list) openPrompts(ctx context.Context, at listCursor) error {
	f, from := l.query.Filter, at.PromptTime
	if from.IsZero() {
		from = seekTime(f.Until, time.Nanosecond)
	}
	l.nextPrompt, l.stopPrompts = iter.Pull2(l.bus.Inbox.Newest(ctx, f.Agent, f.sessionKey(), from))
	for {
		if err := l.advance(); err != nil || l.prompt.Seq <= at.Prompt {
			return err
		}
	}
}

func (l *list) advance() (err error) {
	l.prompt, err, _ = l.nextPrompt()
	if l.prompt.Time.Before(l.query.Filter.Since) {
		l.prompt = bus.Queued{}
	}
	return err
}

// merge emits the list. Queued prompts go among the newest by their time, and last in any other order.
func (l *list) merge(ctx context.Context, emit func(Run) error) error {
	for run, err := range started(ctx, l.bus, l.query) {
		if err == nil && l.query.Sort == SortNewest {
			err = l.emitPrompts(ctx, run.Time, emit)
		}
		if err != nil {
			return err
		}
		l.query.pass(run)
		if err := emit(run); err != nil {
			return err
		}
	}
	return l.emitPrompts(ctx, time.Time{}, emit)
}

// emitPrompts emits the runs of the prompts that were stored after a time.
func (l *list) emitPrompts(ctx context.Context, after time.Time, emit func(Run) error) error {
	for l.prompt.Seq > 0 && l.prompt.Time.After(after) {
		s, err := l.ifQueued(ctx, l.prompt)
		if err != nil {
			return err
		}
		if err := l.advance(); err != nil {
			return err
		}
		if s == nil {
			continue
		}
		l.queued[s.ID] = true
		if err := emit(s.Run); err != nil {
			return err
		}
	}
	return nil
}

// ifQueued returns a prompt's run as it is now, if that matches and had not started when the list began.
func (l *list) ifQueued(ctx context.Context, q bus.Queued) (*Summary, error) {
	s := queued(q, l.query.Filter.needsLog())
	if l.queued[s.ID] || !l.matches(s) {
		return nil, nil
	}
	start, err := startOf(ctx, l.bus, s.ID)
	if errors.Is(err, bus.ErrUnknownRun) {
		// Its run may have been erased since it was read, and then it has left the inbox.
		_, err := l.bus.Inbox.At(ctx, q.Seq)
		if errors.Is(err, bus.ErrNotFound) {
			return nil, nil
		}
		return s, err
	}
	if err != nil || start.Seq <= l.query.Top {
		return nil, err
	}
	s, err = summarize(ctx, l.bus, start, l.query.Filter.needsLog())
	if err != nil || !l.matches(s) {
		return nil, ignoreErased(err)
	}
	return s, nil
}

// started yields what a query asks for from an index, and from the store once no index answers.
func started(ctx context.Context, b *bus.Bus, q Query) iter.Seq2[Run, error] {
	return iterate.Over(func(emit func(Run) error) error {
		index := indexFor(ctx, b, q.Filter)
		for limit := firstPage; ; limit = min(4*limit, MaxPage) {
			erasures := b.Runs.Erasures()
			page, err := index.runs(ctx, q, limit)
			if err != nil {
				return runsFromStore(ctx, b, q, emit)
			}
			for _, run := range page.Runs {
				if b.Runs.Erasures() != erasures {
					page.More, limit = true, 1 // The caller erases as it goes, and must not meet what it has erased.
					break
				}
				q.pass(run)
				if err := emit(run); err != nil {
					return err
				}
			}
			if !page.More {
				return nil
			}
		}
	})
}

// ignoreErased drops the error of a run that was erased while a list was being read.
func ignoreErased(err error) error {
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	return err
}
