// Package batch gathers a trigger's events into batches.
//
// Begin with [Grouper], which is all the rules. It is pure and goes by the times at which the events
// were stored, so a live trigger, one that reads a backlog and a backtest all make the same batches.
// [Log] stores the events of a live trigger's batches until their runs start, and [Seen] recognizes
// an event that comes again.
package batch

import (
	"cmp"
	"container/heap"
	"time"

	"github.com/keel-agents/keel/internal/naming"
)

const (
	// MaxOpen bounds the memory of a trigger whose keys never repeat. One more closes the batch that is due first.
	MaxOpen = 100_000
	// minSize is the least that an event counts for. It bounds the events in a batch, and so the
	// header in which a prompt lists them.
	minSize = 64
)

// Rule says when a batch closes. With the zero Rule, each closes at once.
type Rule struct {
	Quiet, MaxWait time.Duration
	Max, MaxBytes  int
}

// Event is all that the rules need to know of an event.
type Event struct {
	// ID is unique to its message.
	ID string `json:"id"`
	// Group is the same for the events that may share a batch.
	Group string `json:"group"`
	// Time is when it was stored.
	Time time.Time `json:"time"`
	// Size is the bytes that it takes in a prompt.
	Size int `json:"size"`
}

// Batch is a tally of its events. It does not hold them.
type Batch struct {
	// ID is that of its first event.
	ID, Group string
	Events    int
	// Prompt is the id of its prompt, and ClosedAt the time at which the rule closed it. Both are zero while it is open.
	Prompt   string
	ClosedAt time.Time

	bytes       int
	first, last time.Time
	lastID      string
	due         time.Time
	// index is its position in the heap.
	index int
}

func (b *Batch) add(e Event) {
	if b.Events == 0 {
		b.ID, b.Group, b.first = e.ID, e.Group, e.Time
	}
	if e.Time.After(b.last) { // The clock of a stream's new leader may be behind.
		b.last = e.Time
	}
	b.Events, b.bytes, b.lastID = b.Events+1, b.bytes+max(e.Size, minSize), e.ID
}

// Grouper puts events into batches, and closes those by a [Rule]. It keeps one small value for
// each batch, and nothing for an event. It is not safe for concurrent use.
type Grouper struct {
	rule   Rule
	open   map[string]*Batch
	byDue  dueHeap
	closed []*Batch
	events int
}

// NewGrouper returns a grouper with no batches.
func NewGrouper(rule Rule) *Grouper { return &Grouper{rule: rule, open: map[string]*Batch{}} }

// Add puts an event into the open batch of its group, or a new one, and returns that batch.
func (g *Grouper) Add(e Event) *Batch {
	g.MakeRoom(e)
	b := g.open[e.Group]
	if b == nil {
		b = new(Batch)
	}
	b.add(e)
	g.events++
	g.schedule(b)
	return b
}

// MakeRoom closes the batches that must close before an event, and returns the id of the batch that it would join.
func (g *Grouper) MakeRoom(e Event) string {
	g.CloseDue(e.Time)
	b := g.open[e.Group]
	switch {
	case b == nil:
	case b.bytes+max(e.Size, minSize) > g.rule.MaxBytes:
		g.close(b, e.Time)
	default:
		return b.ID
	}
	return e.ID
}

// CloseDue closes the batches that are due at a time. Every event from before then must have been added.
func (g *Grouper) CloseDue(now time.Time) {
	for len(g.byDue) > 0 && !g.byDue[0].due.After(now) {
		g.close(g.byDue[0], g.byDue[0].due)
	}
}

// Closed returns the closed batches, in the order in which they closed. They stay until [Grouper.Pop].
func (g *Grouper) Closed() []*Batch { return g.closed }

// Pop forgets the first closed batch.
func (g *Grouper) Pop() {
	g.events -= g.closed[0].Events
	g.closed[0], g.closed = nil, g.closed[1:]
}

// Waiting counts the batches, open or closed, and their events.
func (g *Grouper) Waiting() (batches, events int) { return len(g.open) + len(g.closed), g.events }

// NextDue returns when the first open batch will close unless more events come, or zero if none is open.
func (g *Grouper) NextDue() time.Time {
	if len(g.byDue) == 0 {
		return time.Time{}
	}
	return g.byDue[0].due
}

// restore takes back a stored batch. The closed ones must come first, in their order.
func (g *Grouper) restore(b *Batch) {
	g.events += b.Events
	if b.Prompt != "" {
		g.closed = append(g.closed, b)
		return
	}
	if earlier := g.open[b.Group]; earlier != nil { // A crash came before its close was stored.
		g.close(earlier, b.first)
	}
	g.schedule(b)
}

// schedule sets when a batch that is new or has grown is due, and closes it if it is full.
func (g *Grouper) schedule(b *Batch) {
	b.due = b.first.Add(min(b.last.Sub(b.first)+g.rule.Quiet, g.rule.MaxWait))
	if g.open[b.Group] == b {
		heap.Fix(&g.byDue, b.index)
	} else {
		g.open[b.Group] = b
		heap.Push(&g.byDue, b)
	}
	switch {
	case b.Events >= g.rule.Max:
		g.close(b, b.last)
	case len(g.open) > MaxOpen:
		g.close(g.byDue[0], b.last)
	}
}

func (g *Grouper) close(b *Batch, at time.Time) {
	heap.Remove(&g.byDue, b.index)
	delete(g.open, b.Group)
	// The last event counts too. After a restore from a backup, a batch that ends elsewhere must not pass for one that has run.
	b.Prompt, b.ClosedAt = naming.Digest(b.ID, b.lastID), at
	g.closed = append(g.closed, b)
}

// dueHeap is a [heap.Interface] with the batch that is due first on top.
type dueHeap []*Batch

func (h dueHeap) Len() int { return len(h) }

func (h dueHeap) Less(i, j int) bool {
	return cmp.Or(h[i].due.Compare(h[j].due), h[i].first.Compare(h[j].first), cmp.Compare(h[i].ID, h[j].ID)) < 0
}

func (h dueHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *dueHeap) Push(value any) {
	b, _ := value.(*Batch)
	b.index, *h = len(*h), append(*h, b)
}

func (h *dueHeap) Pop() any {
	last := len(*h) - 1
	b := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return b
}
