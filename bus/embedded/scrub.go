package embedded

import (
	"crypto/sha256"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keel-agents/keel/bus"
)

// The server cannot remove a record that fails its checksum, and its API has no way round that. In a
// bucket, each later write of that key stops the stream. And when the server next rebuilds its index,
// as after a kill, it cuts the block off at that record. So Keel overwrites such a record in place.

// CorruptRecord names a record that failed its checksum.
type CorruptRecord struct {
	Stream  string
	Seq     uint64
	Subject string
	// Restored is true if the record is as it was written again. Otherwise its content is lost.
	Restored bool
}

// Scrubbed returns the corrupt records that [Start] found and overwrote.
func (s *Server) Scrubbed() []CorruptRecord { return s.scrubbed }

// scrub overwrites the corrupt records of the buckets, the inbox, the archive's directory and its
// newest volume. The older volumes take too long to read. The server must be stopped.
// It writes nothing to a healthy store. If it is cut short, the next start finds the rest.
func (s *Server) scrub() (found []CorruptRecord) {
	dirs, newestVolume := subdirs(streamsPath(s.opts.Dir)), 0
	for _, dir := range dirs {
		volume, _ := bus.VolumeNumber(filepath.Base(dir))
		newestVolume = max(newestVolume, volume)
	}
	var scans []*scan
	for _, dir := range dirs {
		stream := filepath.Base(dir)
		volume, isVolume := bus.VolumeNumber(stream)
		if stream == bus.PromptStream || stream == bus.DirectoryStream || strings.HasPrefix(stream, "KV_KEEL_") || isVolume && volume == newestVolume {
			scans = append(scans, scanStream(stream, filepath.Join(dir, blocksDir)))
		}
	}
	if !slices.ContainsFunc(scans, func(sc *scan) bool { return sc.anyIntact }) {
		return nil // The store of a server that computes its checksums in another way would look like this.
	}
	for _, sc := range scans {
		for _, p := range sc.patches {
			if err := sc.apply(p); err != nil {
				s.opts.Logger.Error("cannot overwrite a corrupt record", "error", err)
				continue
			}
			r := CorruptRecord{Stream: sc.stream, Seq: p.record.seq() &^ deletionFlags, Subject: string(p.record.subject()), Restored: p.restored}
			s.opts.Logger.Error("a stored record failed its checksum; check the disk", "stream", r.Stream, "seq", r.Seq, "subject", r.Subject, "restored", r.Restored)
			found = append(found, r)
		}
	}
	return found
}

// scan is the result of reading a stream's block files.
type scan struct {
	stream, dir string
	patches     []patch
	anyIntact   bool
	// otherDamage is set if a block has damage that no patch covers.
	otherDamage bool
}

// patch is a record to write over a corrupt one.
type patch struct {
	path     string
	offset   int
	record   record
	restored bool
}

func scanStream(stream, dir string) *scan {
	sc := &scan{stream: stream, dir: dir}
	files, _ := os.ReadDir(dir) // The server reports a folder that cannot be read.
	for _, file := range files {
		if index, isBlock := strings.CutSuffix(file.Name(), ".blk"); isBlock {
			key := sha256.Sum256([]byte(stream + "-" + index))
			whole := sc.readBlock(filepath.Join(dir, file.Name()), key[:])
			sc.otherDamage = sc.otherDamage || !whole
		}
	}
	return sc
}

// readBlock adds a block's patches, and reports whether it got to the end. It stops at damage that
// it cannot be sure of, such as the unfinished write that a power cut leaves and the server drops.
func (sc *scan) readBlock(path string, key []byte) (whole bool) {
	block, err := os.ReadFile(path)
	if err != nil {
		return false
	}
	var lastSeq uint64
	for offset := 0; offset < len(block); {
		rest := block[offset:]
		r := firstRecord(rest)
		if r.intact(key) {
			sc.anyIntact = true
		} else {
			restored := restoreBit(rest, key)
			r = firstRecord(rest)
			if !restored {
				if !isIsolated(rest, lastSeq, key) {
					return false
				}
				r.blank(key)
			}
			sc.patches = append(sc.patches, patch{path, offset, slices.Clone(r), restored})
		}
		if r.isMessage() {
			lastSeq = r.seq()
		}
		offset += len(r)
	}
	return true
}

// restoreBit undoes one flipped bit in the lengths, sequence, time or subject of the first record,
// which a blank must keep. The checksum tells which bit it was. It reports whether it found one.
func restoreBit(data, key []byte) bool {
	if len(data) < subjectAt {
		return false
	}
	for bit := range 8 * min(record(data).subjectEnd(), len(data), maxRestoredBytes) {
		data[bit/8] ^= 1 << (bit % 8)
		if firstRecord(data).intact(key) {
			return true
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
	return false
}

// isIsolated reports whether the corrupt first record is safe to blank: it was written whole, its
// sequence is in order, and an intact record or the block's end follows, which proves its length.
func isIsolated(data []byte, lastSeq uint64, key []byte) bool {
	r := firstRecord(data)
	if r == nil || !r.isMessage() || r.seq() <= lastSeq || r.torn() {
		return false
	}
	next := firstRecord(data[len(r):])
	return len(r) == len(data) || next.intact(key) && (!next.isMessage() || r.seq() < next.seq())
}

func (sc *scan) apply(p patch) error {
	// A blank's subject may be damaged too. With the old one in its index, the server would acknowledge each write of
	// that key and then drop it. But to build a new index, it would cut a block off at any other damage.
	if !p.restored && !sc.otherDamage {
		if err := unlessGone(os.Remove(filepath.Join(sc.dir, indexFile))); err != nil {
			return err
		}
	}
	file, err := os.OpenFile(p.path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(p.record, int64(p.offset))
	return errors.Join(err, file.Sync(), file.Close())
}
