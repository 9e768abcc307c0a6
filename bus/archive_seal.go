package bus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
)

// ErrCannotSeal means that the server is embedded in another process, which alone seals its store.
var ErrCannotSeal = errors.New("only the process that embeds this server may seal its store")

// SealPolicy says when messages are sealed.
type SealPolicy struct {
	// After is the age at which a message is.
	After time.Duration
	// MaxMessages and MaxBytes bound the log. Past either, its oldest messages are sealed sooner.
	// They default to [MaxUnsealed] and [MaxUnsealedBytes], or a quarter of a small store's limit.
	MaxMessages, MaxBytes uint64
	// Settle is how long the server may take to flush a write. No younger message is sealed, and no
	// younger record is trusted, since a power cut could keep one stream's write and lose another's.
	Settle time.Duration
	// LoopTools names the tools that the agent loop answers itself, whose calls need no queue.
	LoopTools []string
}

// SealProgress is what one pass of a [Sealer] did.
type SealProgress struct {
	// Runs counts the runs whose end it sealed.
	Runs int
	// More says that it left messages that are due, so the next pass need not wait.
	More bool
	// Unsealed is about how many messages of the log are not in the archive.
	Unsealed uint64
}

// Sealer moves old messages to the archive. A pass has four steps, and may be killed between
// or within any:
//
//  1. It appends a record for each run and session that has a message which is due.
//  2. It lists those records in the directory.
//  3. It saves a checkpoint.
//  4. Once that has settled, it trims the streams up to it.
//
// Every write is a compare-and-set, so several sealers do no harm, but they waste each other's
// work. One Sealer is not safe for concurrent use.
type Sealer struct {
	archive *Archive
	queues  *Queues
	// settling is the checkpoints that are too young to trim up to, oldest first.
	settling []checkpoint
	settled  checkpoint
	// checked is when it last looked through the directory for damage, and for empty volumes.
	checked time.Time
}

// checkEvery is how often a sealer does that unprompted. The directory has 32 MB for a million runs.
const checkEvery = time.Minute

// NewSealer returns a sealer of the bus's store, which must have been provisioned.
func (b *Bus) NewSealer() *Sealer { return &Sealer{archive: b.Archive, queues: b.Queues} }

// mayWrite returns [ErrCannotSeal] unless this process may seal the store. One that embeds a server
// remembers what the archive lacks, and would start a run a second time if another had sealed it unseen.
func (s *Sealer) mayWrite() error {
	streams := s.archive.streams
	if streams.embedded != nil {
		return nil
	}
	switch streams.nc.ConnectedServerName() {
	case "":
		return nats.ErrDisconnected
	case inproc.ServerName:
		return ErrCannotSeal
	}
	return nil
}

// Pass trims what earlier passes have sealed, and seals up to 20,000 more messages of each
// stream. It returns [ErrConflict] if another sealer is at work, and [ErrCannotSeal].
func (s *Sealer) Pass(ctx context.Context, policy SealPolicy) (SealProgress, error) {
	if err := s.mayWrite(); err != nil {
		return SealProgress{}, err
	}
	if time.Since(s.checked) > checkEvery {
		if err := s.archive.repair(ctx); err != nil {
			return SealProgress{}, err
		}
		if err := s.archive.dropEmptyVolumes(ctx); err != nil {
			return SealProgress{}, err
		}
		s.checked = time.Now()
	}
	progress, err := s.pass(ctx, policy)
	if errors.Is(err, errDirectoryDamaged) {
		s.checked = time.Time{}
	}
	return progress, err
}

func (s *Sealer) pass(ctx context.Context, policy SealPolicy) (SealProgress, error) {
	a := s.archive
	done, err := a.checkpoint(ctx)
	if err != nil {
		return SealProgress{}, err
	}
	volume, err := a.checkCheckpoint(ctx, done) // Before anything is trimmed on its word.
	if err != nil {
		return SealProgress{}, err
	}
	log, err := a.streams.Info(ctx, RunStream)
	if err != nil {
		return SealProgress{}, fmt.Errorf("look at the stream %s: %w", RunStream, err)
	}
	settled := log.TimeStamp.Add(-policy.Settle) // The server's clock stamped the messages.
	if err := s.trim(ctx, done, settled, policy); err != nil {
		return SealProgress{}, err
	}
	if err := s.prepare(ctx, &done, volume); err != nil {
		return SealProgress{}, err
	}

	p := &pass{archive: a, done: done, settled: settled, pages: pages{}}
	p.usage = sync.OnceValues(func() (Usage, error) {
		usage, err := a.store.accountUsage(ctx, log.Config.Replicas)
		replicas := int64(max(log.Config.Replicas, 1))
		return Usage{Used: usage.Used / replicas, Limit: usage.Limit / replicas}, err
	})
	maps.DeleteFunc(done.OpenCalls, func(_ string, seq uint64) bool { return seq < log.State.FirstSeq })
	until, err := p.horizon(ctx, log, policy)
	if err == nil {
		err = p.collect(ctx, until)
	}
	if err != nil {
		return SealProgress{}, err
	}
	if err := s.store(ctx, p); err != nil {
		return SealProgress{}, err
	}
	return SealProgress{Runs: p.ended, More: p.more, Unsealed: p.done.unsealed(log)}, nil
}

func (c checkpoint) unsealed(log *jetstream.StreamInfo) uint64 {
	return min(log.State.LastSeq-min(c.Streams[RunStream].UpTo, log.State.LastSeq), log.State.Msgs)
}

// prepare makes the archive ready for new records. It finishes the work of a sealer that was
// killed, and begins another volume if the last is full.
func (s *Sealer) prepare(ctx context.Context, done *checkpoint, info *jetstream.StreamInfo) error {
	a, volume := s.archive, done.End.volume()
	switch end := positionOf(volume, info.State.LastSeq); {
	case end != done.End:
		if err := s.list(ctx, done.End, end); err != nil {
			return err
		}
		done.End = end
	case a.streams.embedded != nil && info.State.Bytes >= a.maxVolume:
		if err := a.store.EnsureStream(ctx, volumeConfig(volume+1, info.Config.Replicas)); err != nil {
			return err
		}
		done.End = positionOf(volume+1, 0)
	default:
		return nil
	}
	return a.saveCheckpoint(ctx, done)
}

// store takes a pass through steps 1 to 3.
func (s *Sealer) store(ctx context.Context, p *pass) error {
	if !p.found {
		return nil
	}
	a, start := s.archive, p.done.End
	if p.done.revision == 0 { // So that records with no checkpoint always mean that it was lost.
		if err := a.saveCheckpoint(ctx, &p.done); err != nil {
			return err
		}
	}
	if err := s.append(ctx, p.records); err != nil {
		return err
	}
	p.done.End += Position(len(p.records))
	err := a.savePages(ctx, p.pages)
	whole := err == nil
	if errors.Is(err, ErrConflict) { // An eraser or another sealer has written a page, and some records may be stale.
		err = s.list(ctx, start, p.done.End)
	}
	if err != nil {
		return err
	}
	for stream, reached := range p.reached {
		sealed := p.done.Streams[stream]
		sealed.Highest = max(sealed.Highest, reached.Highest)
		if whole { // Otherwise the next pass reads the same messages, and seals those that are left.
			sealed.UpTo = reached.UpTo
		}
		p.done.Streams[stream] = sealed
	}
	p.more = p.more || !whole
	return a.saveCheckpoint(ctx, &p.done)
}

// append stores records at the positions that they were given, or returns [ErrConflict].
func (s *Sealer) append(ctx context.Context, records []*record) error {
	msgs := make([]*nats.Msg, len(records))
	for i, rec := range records {
		msg, err := rec.encode()
		if err != nil {
			return err
		}
		msgs[i] = msg
	}
	for batch := range batches(msgs) {
		first := records[0].at
		batch[0].Header = nats.Header{jetstream.ExpectedLastSeqHeader: {strconv.FormatUint(first.seq()-1, 10)}}
		if err := s.archive.streams.publishAll(ctx, volumeName(first.volume()), batch); err != nil {
			return fmt.Errorf("append to the archive: %w", err)
		}
		records = records[len(batch):]
	}
	return nil
}

// list is step 2 for the stored records in (after, upTo], whoever wrote them and however long
// ago. It deletes those whose owner may have been erased meanwhile. After [ErrConflict], call it again.
func (s *Sealer) list(ctx context.Context, after, upTo Position) error {
	a, read := s.archive, pages{}
	var stale []Position
	for rec, err := range a.scan(ctx, ">", after, upTo) {
		if err != nil {
			return err
		}
		listed, err := s.listOne(ctx, read, rec)
		if err != nil {
			return err
		}
		if !listed {
			stale = append(stale, rec.at)
		}
	}
	if err := a.savePages(ctx, read); err != nil {
		return err
	}
	for _, at := range stale {
		if err := a.deleteRecord(ctx, at); err != nil {
			return err
		}
	}
	return nil
}

// listOne points a record's page at it, unless it is stale.
func (s *Sealer) listOne(ctx context.Context, read pages, rec *record) (listed bool, _ error) {
	p, err := s.archive.pageOf(ctx, read, rec.Owner)
	if err != nil {
		return false, err
	}
	newest := p.find(rec.Owner)
	if newest >= rec.at {
		return true, nil
	}
	// If the page is no newer than the record, nothing was erased. Its source may be gone all the
	// same: it was trimmed, and then the directory lost its last writes.
	if p.revision > rec.PageRevision {
		// Even a stale record's page is written, or the sealer that made it could still list it once it is deleted.
		p.changed = true
		stored, err := s.archive.isStored(ctx, rec.Source)
		if !stored || newest != rec.Prev {
			return false, err
		}
	}
	p.set(rec.Owner, rec.at)
	return true, nil
}

// isStored reports whether a message is still in its stream. Ask only after reading its owner's
// page: an erasure removes the messages and then writes the page, so one of the two shows it.
func (a *Archive) isStored(ctx context.Context, msg source) (bool, error) {
	_, err := a.streams.get(ctx, msg.Stream, getRequest{Seq: msg.Seq})
	return err == nil, ignoreNotFound(err)
}
