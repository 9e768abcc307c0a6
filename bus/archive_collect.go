package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/keel-agents/keel/events"
)

const (
	// MaxUnsealed is the default bound of the log in messages. See [SealPolicy]. Under load it also
	// bounds memory, since the server keeps each block for 10 seconds after writing it, unless it is trimmed.
	MaxUnsealed = 50_000
	// MaxUnsealedBytes is the default bound of the log in bytes.
	MaxUnsealedBytes = 256 << 20

	// These bound the memory of a pass: what it reads of each stream, and what it reads ahead.
	passMessages = 20_000
	passBytes    = 16 << 20
	// smallestPass is what it still reads in a store that is full.
	smallestPass = 32 << 10
)

// errListedAhead means that a page lists a record after the checkpoint. Either another sealer has
// just stored that, or the archive has lost it.
var errListedAhead = fmt.Errorf("%w, or %w", ErrConflict, errDirectoryDamaged)

// pass finds what a [Sealer] is to seal next, and makes the records. It writes nothing.
type pass struct {
	archive *Archive
	done    checkpoint
	// settled is the time after which no message may be sealed yet.
	settled time.Time
	// usage is for one replica. It asks the server once, and only if it is called.
	usage func() (Usage, error)
	// budget bounds in bytes what is read of each stream, and what is read ahead.
	budget int

	// records have their positions, and pages point at them.
	records []*record
	pages   pages
	// reached is how far each stream is sealed once they are stored.
	reached map[string]sealedRange
	// found says that a message was due, and more that some were left.
	found, more bool
	ended       int
	readAhead   atomic.Int64
}

// group is the messages of one run or session that are due.
type group struct {
	selection
	msgs []Msg
	// started is a session's runs whose start is due.
	started []*group
	page    *page
	// unsealed is what goes in its new records, and prev the record that they follow.
	unsealed []Msg
	prev     *record
}

// horizon returns the time up to which messages are due.
func (p *pass) horizon(ctx context.Context, log *jetstream.StreamInfo, policy SealPolicy) (time.Time, error) {
	until := log.TimeStamp.Add(-policy.After)
	average := max(log.State.Bytes/max(log.State.Msgs, 1), 1)
	maxBytes := cmp.Or(policy.MaxBytes, MaxUnsealedBytes)
	if log.State.Bytes > passBytes { // A sealed run takes a fraction of the space, so a small store has its runs sealed sooner.
		usage, err := p.usage()
		if err != nil {
			return until, err
		}
		if usage.Limit > 0 {
			maxBytes = min(maxBytes, uint64(max(usage.Limit/4, passBytes)))
		}
	}
	keep := min(cmp.Or(policy.MaxMessages, MaxUnsealed), maxBytes/average)
	if log.State.Msgs > keep {
		oldestKept, err := p.archive.streams.Next(ctx, RunStream, ">", log.State.LastSeq-keep)
		if err != nil && !errors.Is(err, ErrNotFound) {
			return until, err
		}
		if oldestKept.Time.After(until) {
			until = oldestKept.Time
		}
	}
	if until.After(p.settled) {
		return p.settled, nil
	}
	return until, nil
}

// collect makes the records of every run and session that has a message from before a time.
func (p *pass) collect(ctx context.Context, until time.Time) error {
	p.reached = map[string]sealedRange{}
	logged, err := p.due(ctx, RunStream, until)
	if err != nil {
		return err
	}
	if p.more {
		until = logged[len(logged)-1].Time // So that a short session and its run are sealed together.
	}
	values, err := p.due(ctx, sessionStream, until)
	if err != nil {
		return err
	}
	runs, sessions := p.byOwner(ctx, logged, values)
	groups := slices.Concat(runs, sessions)
	if err := p.readPages(ctx, groups); err != nil { // Every page comes before any source: see [Archive.isStored].
		return err
	}
	if err := concurrently(ctx, groups, p.findUnsealed); err != nil {
		return err
	}
	for _, g := range runs {
		p.sealRun(g)
	}
	for _, g := range sessions {
		p.sealSession(g)
	}
	return nil
}

// concurrently calls f for each item, several at a time. A pass makes four reads for each run,
// and would fall behind a busy runtime if it waited for each in turn.
func concurrently[T any](ctx context.Context, items []T, f func(context.Context, T) error) error {
	const atOnce = 32
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(atOnce)
	for _, item := range items {
		calls.Go(func() error { return f(ctx, item) })
	}
	return calls.Wait()
}

// readPages gives each group its page of the directory.
func (p *pass) readPages(ctx context.Context, groups []*group) error {
	for _, g := range groups {
		number, _ := hashOwner(g.owner)
		g.page = cmp.Or(p.pages[number], &page{number: number})
		p.pages[number] = g.page
	}
	return concurrently(ctx, slices.Collect(maps.Values(p.pages)), func(ctx context.Context, into *page) error {
		read, err := p.archive.readPage(ctx, into.number)
		if err == nil {
			*into = *read
		}
		return err
	})
}

// due returns a stream's next messages from before a time.
func (p *pass) due(ctx context.Context, stream string, until time.Time) (msgs []Msg, _ error) {
	after := p.done.Streams[stream].UpTo
	first, err := p.archive.streams.Next(ctx, stream, ">", after+1) // Most passes end here.
	if err != nil || first.Time.After(until) {
		return nil, ignoreNotFound(err)
	}
	if err := p.setBudget(); err != nil {
		return nil, err
	}
	bytes, plainEvent := 0, nats.Header{"Content-Type": {eventContentType}}
	for msg, err := range p.archive.streams.Scan(ctx, stream, ">", after) {
		if err != nil || msg.Time.After(until) {
			return msgs, err
		}
		if len(msgs) == passMessages || bytes > p.budget {
			p.more = true
			break
		}
		// An event's decoded headers take more memory than its body, and only a guard of 0 is looked at again.
		if !beginsAnew(msg) && msg.Header.Get("Content-Type") == eventContentType {
			msg.Header = plainEvent
		}
		msgs, bytes = append(msgs, msg), bytes+len(msg.Data)
		p.reached[stream], p.found = sealedRange{UpTo: msg.Seq, Highest: msg.Seq}, true
	}
	return msgs, nil
}

// setBudget keeps a pass small where the store has little room. Nothing is trimmed until all of a pass
// is stored, so one that did not fit would take the last of the space, and free none.
func (p *pass) setBudget() error {
	usage, err := p.usage()
	p.budget = passBytes
	if usage.Limit > 0 {
		p.budget = int(min(max((usage.Limit-usage.Used)/8, smallestPass), passBytes))
	}
	return err
}

// byOwner groups messages. Runs come in the order of their first messages and sessions in that
// of their heads, so that lists can read the archive backwards.
func (p *pass) byOwner(ctx context.Context, logged, values []Msg) (runs, sessions []*group) {
	groups := map[string]*group{}
	groupOf := func(sel selection, list *[]*group) *group {
		if groups[sel.owner] == nil {
			groups[sel.owner] = &group{selection: sel}
			*list = append(*list, groups[sel.owner])
		}
		return groups[sel.owner]
	}
	for _, msg := range values {
		session := groupOf(sessionOf(msg.Subject), &sessions)
		session.msgs = append(session.msgs, msg)
	}
	for _, msg := range logged {
		if isForeign(msg) {
			p.archive.damage.Report(ctx, RunStream, msg, errForeign)
			continue
		}
		run := groupOf(logOf(runOf(msg.Subject)), &runs)
		run.msgs = append(run.msgs, msg)
		if isType(msg.Subject, events.TypeRunStarted) {
			session := groupOf(sessionOfRun(RefOfLogged(msg)), &sessions)
			session.started = append(session.started, run)
		}
	}
	slices.SortStableFunc(sessions, func(a, b *group) int { return cmp.Compare(a.headSeq(), b.headSeq()) })
	return runs, sessions
}

// headSeq returns the sequence of a session's head, or 0 if that is not among its messages.
func (g *group) headSeq() (seq uint64) {
	for _, msg := range g.msgs {
		if isHead(msg.Subject) {
			seq = msg.Seq
		}
	}
	return seq
}

// findUnsealed finds what to seal of a group, so that its owner takes few records. That is a run
// as far as it goes, and of a session in use, all but the head.
func (p *pass) findUnsealed(ctx context.Context, g *group) (err error) {
	g.unsealed, g.prev, err = p.unsealed(ctx, g)
	if err != nil || len(g.unsealed) == 0 {
		return err
	}
	due := len(g.unsealed)
	switch last := g.unsealed[due-1]; {
	case g.stream == RunStream && !isType(last.Subject, events.TypeRunEnded):
		g.unsealed, err = p.withRest(g.unsealed, p.archive.runs.messages(ctx, runOf(last.Subject), last.Seq))
		g.unsealed = slices.DeleteFunc(g.unsealed, isForeign)
	case g.stream == sessionStream && g.headSeq() == 0:
		g.unsealed, err = p.withRest(g.unsealed, p.archive.streams.Walk(ctx, sessionStream, g.filter, last.Seq))
		if i := slices.IndexFunc(g.unsealed[due:], func(msg Msg) bool { return isHead(msg.Subject) }); i >= 0 {
			g.unsealed = g.unsealed[:due+i]
		}
	}
	return err
}

// sealRun makes a run's records.
func (p *pass) sealRun(g *group) {
	if slices.ContainsFunc(g.unsealed, func(msg Msg) bool { return isType(msg.Subject, events.TypeRunEnded) }) {
		p.ended++
	} else if g.prev.end() == nil {
		p.done.noteCalls(g.msgs)
	}
	p.addRecords(g, g.prev, g.unsealed)
}

// sealSession makes a session's records, which also note the runs that it has had.
func (p *pass) sealSession(g *group) {
	prev := g.prev
	rec := p.addRecords(g, prev, g.unsealed)
	for _, run := range g.started {
		if len(run.msgs) == 0 { // It was erased, or its start was void.
			continue
		}
		id := runOf(run.msgs[0].Subject)
		if slices.Contains(prev.Runs, id) {
			continue
		}
		if rec == nil || rec.size() > maxRecord {
			rec = p.addRecord(g, cmp.Or(rec, prev), source{RunStream, run.msgs[0].Seq})
		}
		rec.Runs = append(rec.Runs, id)
	}
}

// unsealed returns the messages of a group that no record has, and its owner's newest record,
// which is empty if there is none. It takes out of the group what has been erased or is void.
func (p *pass) unsealed(ctx context.Context, g *group) (msgs []Msg, prev *record, err error) {
	prev = &record{at: g.page.find(g.owner)}
	if prev.at > p.done.End {
		return nil, nil, errListedAhead
	}
	if prev.at != 0 {
		found, err := p.archive.read(ctx, recordKey{g.owner, prev.at, g.page.revision})
		if err != nil && !errors.Is(err, ErrNotFound) {
			return nil, nil, err
		}
		prev = cmp.Or(found, prev)
	}
	for len(g.msgs) > 0 { // An erasure takes the oldest, so one that is still there vouches for the rest.
		stored, err := p.archive.isStored(ctx, source{g.stream, g.msgs[0].Seq})
		if err != nil {
			return nil, nil, err
		}
		if stored {
			break
		}
		g.msgs = g.msgs[1:]
	}
	var valid []Msg
	for _, msg := range g.msgs {
		void := false
		if prev.at != 0 {
			void, err = p.archive.isVoid(ctx, selection{g.stream, g.owner, msg.Header.Get(jetstream.ExpectedLastSubjSeqSubjHeader)}, msg)
		}
		if err != nil {
			return nil, nil, err
		}
		if !void {
			valid = append(valid, msg)
		}
	}
	g.msgs = valid
	return slices.DeleteFunc(slices.Clone(valid), func(msg Msg) bool { return msg.Seq <= prev.Last }), prev, nil
}

// withRest adds an owner's later messages to those that are due, as far as they have settled.
func (p *pass) withRest(msgs []Msg, rest iter.Seq2[Msg, error]) ([]Msg, error) {
	for msg, err := range rest {
		if err != nil || msg.Time.After(p.settled) || p.readAhead.Load() > int64(p.budget) {
			return msgs, err
		}
		msgs = append(msgs, msg)
		p.readAhead.Add(int64(len(msg.Data)))
	}
	return msgs, nil
}

// addRecords puts messages in as few records as will hold them, and returns the last, or nil.
// A head ends its record, since a session is erased up to a head, and a record goes whole or not at all.
func (p *pass) addRecords(g *group, prev *record, msgs []Msg) (last *record) {
	bytes := 0
	for i, msg := range msgs {
		size := len(msg.Subject) + len(msg.Data)
		if last == nil || bytes+size > maxRecord || isHead(msgs[i-1].Subject) {
			last, bytes = p.addRecord(g, cmp.Or(last, prev), source{g.stream, msg.Seq}), 0
		}
		last.add(msg)
		bytes += size
		reached := p.reached[g.stream]
		reached.Highest = max(reached.Highest, msg.Seq)
		p.reached[g.stream] = reached
	}
	return last
}

// addRecord begins the record that follows prev, and lists it.
func (p *pass) addRecord(g *group, prev *record, from source) *record {
	rec := &record{Stream: g.stream, Owner: g.owner, Prev: prev.at, Last: prev.Last, Source: from, PageRevision: g.page.revision}
	p.records = append(p.records, rec)
	rec.at = p.done.End + Position(len(p.records))
	g.page.set(g.owner, rec.at)
	return rec
}
