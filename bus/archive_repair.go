package bus

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// The archive has all that the directory says, so a directory that is damaged is made again. So is
// one that is ahead of the archive, as after a power cut on a server that flushes each stream in its own time.

// errDirectoryDamaged is not [Permanent], so work that meets it waits for the repair.
var errDirectoryDamaged = errors.New("the archive's directory is damaged, and a runtime will make it again within minutes")

// errDirectoryChecksum is for a message that the server counts and cannot read. To replace it would
// stop the stream. The embedded server's scrub leaves none such.
var errDirectoryChecksum = errors.New("a message of " + DirectoryStream + " fails the server's checksum; " +
	"stop the runtimes and delete that stream, and the next to start makes it again from the archive")

// Realign brings the streams, the archive and its directory into line, if the store was damaged.
// To make the directory again takes minutes for a million runs. Call it once the streams and
// buckets exist, before anything writes to them.
func (a *Archive) Realign(ctx context.Context) error {
	if err := a.renumberStreams(ctx); err != nil {
		return err
	}
	s := &Sealer{archive: a}
	err := s.mayWrite()
	if err == nil {
		err = a.repair(ctx)
	}
	if err == nil {
		err = s.listUnfinished(ctx)
	}
	if errors.Is(err, ErrCannotSeal) || errors.Is(err, ErrConflict) || errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil // The directory is in another process's hands, or there is none.
	}
	return err
}

// renumberStreams numbers a stream that was deleted and made anew from past what the archive has
// of it. Its new messages would otherwise be taken for sealed ones, and trimmed.
func (a *Archive) renumberStreams(ctx context.Context) error {
	done, err := a.checkpoint(ctx)
	if err != nil && !errors.Is(err, errDirectoryDamaged) {
		return err
	}
	for stream, sealed := range done.Streams {
		info, err := a.streams.Info(ctx, stream)
		if err == nil && info.State.LastSeq < sealed.UpTo {
			err = a.streams.renumber(ctx, stream, sealed.Highest+1)
		}
		if err != nil {
			return fmt.Errorf("number the stream %s past the archive: %w", stream, err)
		}
	}
	return nil
}

// listUnfinished lists the records after the checkpoint. If the directory has lost its last writes,
// their runs have been trimmed already, and would otherwise start again until a sealer got to them.
func (s *Sealer) listUnfinished(ctx context.Context) error {
	done, err := s.archive.checkpoint(ctx)
	if err != nil {
		return err
	}
	end, err := s.archive.end(ctx)
	if err != nil {
		return err
	}
	return s.list(ctx, done.End, end)
}

// repair reads the whole directory, and makes it again if it is damaged.
func (a *Archive) repair(ctx context.Context) error {
	err := a.checkDirectory(ctx)
	if errors.Is(err, errDirectoryChecksum) {
		err = a.checkDirectory(ctx) // Replicas that are a write apart can hide a page from one reading.
	}
	if errors.Is(err, errDirectoryChecksum) {
		a.damage.Report(ctx, DirectoryStream, Msg{}, err)
	}
	if !errors.Is(err, errDirectoryDamaged) {
		return err
	}
	a.damage.Report(ctx, DirectoryStream, Msg{Time: time.Now()}, err)
	for {
		if err := a.rebuildDirectory(ctx); !errors.Is(err, ErrConflict) {
			return err
		}
	}
}

// checkDirectory returns [errDirectoryChecksum], or [errDirectoryDamaged] with what is wrong. It reads the archive's end
// before and after the directory, so that a sealer's progress meanwhile is not taken for damage.
func (a *Archive) checkDirectory(ctx context.Context) error {
	earlierEnd, err := a.end(ctx)
	if err != nil {
		return err
	}
	done, err := a.checkpoint(ctx)
	if err != nil {
		return err
	}
	subjects, err := a.directorySubjects(ctx)
	if err != nil {
		return err
	}
	readable, highest := map[string]bool{}, done.End
	for msg, err := range a.streams.Scan(ctx, DirectoryStream, ">", 0) {
		if err != nil {
			return err
		}
		readable[msg.Subject] = true
		if msg.Subject == checkpointSubject {
			continue
		}
		if isCorruptPage(msg) {
			return fmt.Errorf("%w: %s is corrupt", errDirectoryDamaged, msg.Subject)
		}
		var hashes []uint64
		for hash, at := range entriesOf(msg) {
			hashes, highest = append(hashes, hash), max(highest, at)
		}
		// Otherwise the first runs after a start would each read two pages, from blocks all over the stream.
		number, _ := pageNumber(msg.Subject)
		a.streams.embedded.Sealed().Note(number, msg.Seq, slices.Values(hashes))
	}
	switch found := uint64(len(readable)); {
	case found < subjects:
		return errDirectoryChecksum
	case found < done.Subjects:
		return fmt.Errorf("%w: it has lost pages", errDirectoryDamaged)
	case done.revision == 0 && earlierEnd > 0, earlierEnd > positionOf(done.End.volume()+1, 0):
		return fmt.Errorf("%w: its checkpoint is lost", errDirectoryDamaged)
	}
	end, err := a.end(ctx)
	if err == nil && highest > end {
		return fmt.Errorf("%w: it lists records that the archive has lost", errDirectoryDamaged)
	}
	return err
}

// checkCheckpoint is the part of [Archive.checkDirectory] that is cheap enough for every pass.
// It returns the state of the checkpoint's volume.
func (a *Archive) checkCheckpoint(ctx context.Context, done checkpoint) (*jetstream.StreamInfo, error) {
	name := volumeName(done.End.volume())
	volume, err := a.streams.Info(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) && done.End > 0 {
		return nil, errDirectoryDamaged
	}
	if err != nil {
		return nil, fmt.Errorf("look at the stream %s: %w", name, err)
	}
	subjects, err := a.directorySubjects(ctx)
	if err != nil {
		return nil, err
	}
	last := volume.State.LastSeq
	if last < done.End.seq() || done.revision == 0 && last > 0 || subjects < done.Subjects {
		return nil, errDirectoryDamaged
	}
	return volume, nil
}

// rebuildDirectory lists each owner's newest record, and saves a checkpoint from which all that the
// streams still hold is looked at again. It returns [ErrConflict] if the directory changes meanwhile.
func (a *Archive) rebuildDirectory(ctx context.Context) error {
	damaged, err := a.checkpoint(ctx)
	if err != nil && !errors.Is(err, errDirectoryDamaged) {
		return err
	}
	read, err := a.salvagePages(ctx)
	if err != nil {
		return err
	}
	done := checkpoint{Streams: map[string]sealedRange{}, revision: damaged.revision}
	done.End, err = a.end(ctx)
	if err != nil {
		return err
	}
	for _, p := range read {
		p.dropAfter(done.End)
	}
	highest := map[string]uint64{}
	for rec, err := range a.scan(ctx, ">", 0, positionOf(done.End.volume()+1, 0)) {
		if err != nil {
			return err
		}
		number, _ := hashOwner(rec.Owner)
		if read[number] == nil {
			read[number] = newPage(number, 0)
		}
		if read[number].find(rec.Owner) < rec.at {
			read[number].set(rec.Owner, rec.at)
		}
		done.End, highest[rec.Stream] = max(done.End, rec.at), max(highest[rec.Stream], rec.Last)
	}
	for _, stream := range sealedStreams {
		info, err := a.streams.Info(ctx, stream)
		if err != nil {
			return fmt.Errorf("look at the stream %s: %w", stream, err)
		}
		trimmed := max(info.State.FirstSeq, 1) - 1
		done.Streams[stream] = sealedRange{UpTo: trimmed, Highest: max(highest[stream], trimmed)}
	}
	if err := a.savePages(ctx, read); err != nil {
		return err
	}
	return a.saveCheckpoint(ctx, &done)
}

// salvagePages returns the pages that can be read, and an empty one for each that is corrupt.
func (a *Archive) salvagePages(ctx context.Context) (pages, error) {
	read := pages{}
	for msg, err := range a.streams.Scan(ctx, DirectoryStream, ">", 0) {
		number, isPage := pageNumber(msg.Subject)
		switch {
		case err != nil:
			return nil, err
		case msg.Subject == checkpointSubject:
		case !isPage: // Its subject is garbled.
			if err := a.streams.delete(ctx, DirectoryStream, msg.Seq); err != nil {
				return nil, err
			}
		case isCorruptPage(msg):
			read[number] = newPage(number, msg.Seq)
			read[number].changed = true
		default:
			read[number] = decodePage(number, msg)
		}
	}
	return read, nil
}

// isCorruptPage recognizes what the embedded server's scrub leaves of a page that failed its checksum.
func isCorruptPage(msg Msg) bool {
	_, isPage := pageNumber(msg.Subject)
	for _, at := range entriesOf(msg) {
		if at > math.MaxInt64 {
			return true
		}
	}
	return !isPage || len(msg.Data)%entryBytes != 0
}

// end returns the position of the last record that was appended to the newest volume.
func (a *Archive) end(ctx context.Context) (Position, error) {
	names, err := a.streams.Names(ctx)
	if err != nil {
		return 0, fmt.Errorf("list the archive's volumes: %w", err)
	}
	newest := 0
	for _, name := range names {
		volume, _ := VolumeNumber(name)
		newest = max(newest, volume)
	}
	info, err := a.streams.Info(ctx, volumeName(newest))
	if err != nil {
		return 0, fmt.Errorf("look at the stream %s: %w", volumeName(newest), err)
	}
	return positionOf(newest, info.State.LastSeq), nil
}
