package inproc

import (
	"iter"
	"slices"
	"sync"
	"time"
)

// Sealed is what the process knows of the archive without asking. It can know, since only the
// process that embeds a server seals its store. A nil Sealed knows nothing.
type Sealed struct {
	mu      sync.RWMutex
	pages   map[int]pageHashes
	trimmed map[string]uint64
	// created is when the directory was created that all this is about.
	created time.Time
}

// pageHashes has the low bits of every hash in a page of the directory, sorted. That is the page
// at a revision, and whatever may be about to replace it.
type pageHashes struct {
	revision uint64
	low      []uint32
}

// Sealed returns nil for a Link that is nil or Shared.
func (l *Link) Sealed() *Sealed {
	if l == nil || l.Shared {
		return nil
	}
	return &l.sealed
}

// ForgetUnless drops all that is known, unless it is of the directory that was created at a time.
// A restore replaces that under a running server.
func (s *Sealed) ForgetUnless(created time.Time) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !created.Equal(s.created) {
		s.pages, s.trimmed, s.created = nil, nil, created
	}
}

// Lacks reports whether a page of the directory is known not to have a hash.
func (s *Sealed) Lacks(page int, hash uint64) bool {
	if s == nil {
		return false
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	hashes, known := s.pages[page]
	_, found := slices.BinarySearch(hashes.low, uint32(hash))
	return known && !found
}

// Note takes in the hashes of a page that was read at a revision, or that is about to be written after it.
func (s *Sealed) Note(page int, revision uint64, hashes iter.Seq[uint64]) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var low []uint32
	switch known := s.pages[page]; {
	case revision < known.revision:
		return
	case revision == known.revision:
		low = slices.Clone(known.low)
	}
	for hash := range hashes {
		low = append(low, uint32(hash))
	}
	slices.Sort(low)
	if s.pages == nil {
		s.pages = map[int]pageHashes{}
	}
	s.pages[page] = pageHashes{revision, slices.Clone(slices.Compact(low))} // Without the room that appending left.
}

// Trimmed returns a sequence up to which a stream is known to have no messages.
func (s *Sealed) Trimmed(stream string) uint64 {
	if s == nil {
		return 0
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.trimmed[stream]
}

// SetTrimmed notes that a stream has been trimmed up to a sequence.
func (s *Sealed) SetTrimmed(stream string, upTo uint64) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.trimmed == nil {
		s.trimmed = map[string]uint64{}
	}
	s.trimmed[stream] = upTo
}
