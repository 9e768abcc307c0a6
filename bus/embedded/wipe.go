package embedded

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/minio/highwayhash"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
)

// A message that is deleted, purged, replaced or expired stays in its block file until the server
// compacts or drops that block, and by then the API cannot erase it. So Keel gives each such record
// the form that the server's own secure delete leaves. It keeps its length and its sequence, so the
// server's index stays true.

const (
	// stagingDir is in the account's folder, and holds the blocks that are to replace others.
	stagingDir = "wiped"
	// maxStaged bounds their bytes. A larger wipe closes the store once for each such part.
	maxStaged = 256 << 20
	// erasedFlag is set in the sequence of an erased message.
	erasedFlag = 1 << 63
)

// Wipe overwrites every message that has been removed from Keel's streams and still lies in their
// files. It prepares the new blocks while the server runs, and stops the server only to rename
// them. Clients then reconnect. If it is cut short, each block is whole, and it can be repeated.
//
// It returns the names of the streams that have a damaged or compressed block, which it may not have wiped.
func (s *Server) Wipe(ctx context.Context) (unreadable []string, err error) {
	s.wiping.Lock()
	defer s.wiping.Unlock()
	w := &wipe{staging: filepath.Join(accountPath(s.opts.Dir), stagingDir), blocks: map[string]wipedBlock{}}
	defer func() { err = errors.Join(err, os.RemoveAll(w.staging)) }()
	w.streams, err = s.removedMessages(ctx)
	if err != nil {
		return nil, err
	}
	for done := false; !done; {
		free, _ := diskSpace(s.opts.Dir)
		done, err = w.prepare(ctx, min(maxStaged, free/4))
		if err != nil {
			return nil, err
		}
		resume := s.link.Requests.Pause(ctx)
		err = s.whileClosed(func() error { return w.commit(done) })
		resume()
		if err != nil {
			return nil, err
		}
	}
	for path, block := range w.blocks {
		if block.unreadable {
			unreadable = append(unreadable, filepath.Base(filepath.Dir(filepath.Dir(path))))
		}
	}
	slices.Sort(unreadable)
	return slices.Compact(unreadable), nil
}

// whileClosed stops the server, calls f, and starts the server again.
func (s *Server) whileClosed(f func() error) error {
	s.restarting.Lock()
	defer s.restarting.Unlock()
	select {
	case <-s.stop:
		return errors.New("the server is closed")
	default:
	}
	// What replaced a value must be on the disk before that value is wiped, or a power cut would leave neither.
	unflushedSince := time.Now().Add(-2 * s.syncInterval())
	s.stopNATS()
	defer s.reopen("it was closed to wipe erased data")
	if err := flushTree(streamsPath(s.opts.Dir), unflushedSince); err != nil {
		return err
	}
	return f()
}

// removed is the messages that a stream had lost at some moment. None of them ever comes back.
type removed struct {
	stream, dir string
	// first is the sequence of its oldest message, and holes those missing after it, sorted.
	first uint64
	holes []uint64
	// config tells the stream from a later one of its name, which uses the same sequences.
	config fs.FileInfo
}

func (r removed) has(seq uint64) bool {
	_, isHole := slices.BinarySearch(r.holes, seq)
	return seq < r.first || isHole
}

// removedMessages leaves out the streams that have lost none, as most of the archive's volumes have.
func (s *Server) removedMessages(ctx context.Context) (all []removed, _ error) {
	js, err := jetstream.New(s.link.Bulk)
	if err != nil {
		return nil, err
	}
	for _, dir := range subdirs(streamsPath(s.opts.Dir)) {
		name := filepath.Base(dir)
		if !bus.IsKeelStream(name) || name == bus.DirectoryStream { // That holds only hashes, and has a hole for every write.
			continue
		}
		config, statErr := os.Stat(filepath.Join(dir, server.JetStreamMetaFile))
		stream, err := js.Stream(ctx, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			continue
		}
		if err := errors.Join(err, statErr); err != nil {
			return nil, fmt.Errorf("look at the stream %s: %w", name, err)
		}
		info, err := stream.Info(ctx, jetstream.WithDeletedDetails(true))
		if err != nil {
			return nil, fmt.Errorf("look at the stream %s: %w", name, err)
		}
		if state := info.State; state.FirstSeq > 1 || len(state.Deleted) > 0 {
			slices.Sort(state.Deleted)
			all = append(all, removed{stream: name, dir: dir, first: state.FirstSeq, holes: state.Deleted, config: config})
		}
	}
	return all, nil
}

// wipe is one call of [Server.Wipe].
type wipe struct {
	streams []removed
	staging string
	// blocks has those that have been read, by their paths.
	blocks map[string]wipedBlock
}

type wipedBlock struct {
	// read is the file as it was just before it was read.
	read fs.FileInfo
	// staged is the path of its replacement, or "" if it needs none.
	staged string
	// oldSum and newSum are the checksums with which it and its replacement end.
	oldSum, newSum []byte
	unreadable     bool
}

// prepare stages blocks until they exceed a number of bytes, and reports whether it got through all.
func (w *wipe) prepare(ctx context.Context, budget int64) (done bool, _ error) {
	if err := os.MkdirAll(w.staging, 0o700); err != nil {
		return false, err
	}
	for _, r := range w.streams {
		for _, path := range r.files(".blk") {
			if _, isRead := w.blocks[path]; isRead {
				continue
			}
			if budget < 0 || ctx.Err() != nil {
				return false, ctx.Err()
			}
			if err := w.stage(r, path); err != nil {
				return false, err
			}
			if block := w.blocks[path]; block.staged != "" {
				budget -= block.read.Size()
			}
		}
	}
	return true, nil
}

// commit puts the staged blocks in place, and first stages again those that the server has written
// since. If last, it also takes those that are new. The server must be stopped.
func (w *wipe) commit(last bool) error {
	for _, r := range w.streams {
		blocks := r.files(".blk")
		if len(blocks) > 0 && !isUnchanged(filepath.Join(r.dir, server.JetStreamMetaFile), r.config) {
			return fmt.Errorf("the stream %s was changed during the wipe", r.stream)
		}
		for _, path := range blocks {
			if _, isRead := w.blocks[path]; !isRead && !last {
				continue
			}
			if err := w.replace(r, path); err != nil {
				return err
			}
		}
		for _, path := range r.files(".new", ".tmp") { // The copies that a killed compaction leaves.
			if err := os.Remove(path); err != nil {
				return err
			}
		}
		if err := unlessGone(flushPath(filepath.Join(r.dir, blocksDir))); err != nil {
			return err
		}
	}
	return nil
}

func (w *wipe) replace(r removed, path string) error {
	if !isUnchanged(path, w.blocks[path].read) {
		if err := w.stage(r, path); err != nil {
			return err
		}
	}
	block := w.blocks[path]
	if block.staged == "" {
		return nil
	}
	if err := os.Rename(block.staged, path); err != nil {
		return err
	}
	block.staged = ""
	block.read, _ = os.Stat(path) // Without it, the block is only read again.
	w.blocks[path] = block
	return r.updateIndex(block.oldSum, block.newSum)
}

// stage reads a block, and writes its replacement if it has any removed message.
func (w *wipe) stage(r removed, path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return unlessGone(err)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return unlessGone(err)
	}
	name := r.stream + "-" + strings.TrimSuffix(filepath.Base(path), ".blk")
	key, tail := sha256.Sum256([]byte(name)), data[max(len(data)-checksumSize, 0):]
	block := wipedBlock{read: info, oldSum: slices.Clone(tail)}
	changed, whole := r.eraseIn(data, key[:])
	block.newSum, block.unreadable = slices.Clone(tail), !whole
	if changed {
		block.staged = filepath.Join(w.staging, name)
		if err := writeFlushed(block.staged, data); err != nil {
			return err
		}
	}
	w.blocks[path] = block
	return nil
}

// eraseIn erases the removed messages of a block. It leaves a corrupt record, whose sequence may be another's.
func (r removed) eraseIn(block, key []byte) (changed, whole bool) {
	whole = true
	for len(block) > 0 {
		rec := firstRecord(block)
		if rec == nil {
			return changed, false
		}
		block = block[len(rec):]
		switch {
		case !rec.isMessage() || !r.has(rec.seq()):
		case rec.intact(key):
			rec.erase(key)
			changed = true
		default:
			whole = false
		}
	}
	return changed, whole
}

// erase leaves only the record's length, sequence and time.
func (r record) erase(key []byte) {
	binary.LittleEndian.PutUint32(r, binary.LittleEndian.Uint32(r)&^headersFlag)
	binary.LittleEndian.PutUint64(r[seqAt:], r.seq()|erasedFlag)
	clear(r[subjectLenAt:])
	r.blank(key)
}

// updateIndex spares the server a reading of the whole stream. Its index ends with the last block's
// last checksum and then its own, and it builds a new one if either is wrong.
func (r removed) updateIndex(oldSum, newSum []byte) error {
	path := filepath.Join(r.dir, blocksDir, indexFile)
	index, err := os.ReadFile(path)
	if err != nil || len(index) < 2*checksumSize || bytes.Equal(oldSum, newSum) {
		return unlessGone(err)
	}
	key := sha256.Sum256([]byte(r.stream))
	body, sum := index[:len(index)-checksumSize], index[len(index)-checksumSize:]
	if !bytes.HasSuffix(body, oldSum) || binary.LittleEndian.Uint64(sum) != highwayhash.Sum64(body, key[:]) {
		return nil
	}
	copy(body[len(body)-checksumSize:], newSum)
	binary.LittleEndian.PutUint64(sum, highwayhash.Sum64(body, key[:]))
	return writeFlushed(path, index)
}

// files returns the paths of those among the stream's blocks that have one of some extensions.
// The oldest come first: a replaced value has no tombstone, and would come back if only its successor were wiped.
func (r removed) files(extensions ...string) (paths []string) {
	entries, _ := os.ReadDir(filepath.Join(r.dir, blocksDir)) // A stream that was deleted has none.
	for _, entry := range entries {
		if slices.Contains(extensions, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(r.dir, blocksDir, entry.Name()))
		}
	}
	slices.SortStableFunc(paths, func(a, b string) int { return len(a) - len(b) }) // Their names are numbers.
	return paths
}

func isUnchanged(path string, was fs.FileInfo) bool {
	now, err := os.Stat(path)
	return err == nil && was != nil && os.SameFile(now, was) && now.Size() == was.Size() && now.ModTime().Equal(was.ModTime())
}

func writeFlushed(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}
