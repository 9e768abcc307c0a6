package embedded

import (
	"bytes"
	"encoding/binary"

	"github.com/minio/highwayhash"
)

// record is one entry of a block file, in the server's format: its length (4 bytes), sequence (8), time (8)
// and subject's length (2), the subject, the headers' length (4) if it has any, the content, and a checksum.
type record []byte

const (
	seqAt, subjectLenAt, subjectAt = 4, 20, 22
	checksumSize                   = 8
	// headersFlag is set in the length.
	headersFlag = 1 << 31
	// deletionFlags are set in the sequence of an erased message and of a tombstone.
	deletionFlags = 3 << 62
	sectorSize    = 512
	// maxRestoredBytes bounds the search for a flipped bit, which hashes the record once for each.
	maxRestoredBytes = 512
	// undecodable is a byte that neither msgpack nor UTF-8 allows.
	undecodable = 0xc1
)

// firstRecord returns the record with which data begins, or nil if its lengths are impossible.
func firstRecord(data []byte) record {
	r := record(data)
	if len(r) < subjectAt {
		return nil
	}
	size := int(binary.LittleEndian.Uint32(r) &^ headersFlag)
	if size > len(r) || size < r.contentAt()+checksumSize {
		return nil
	}
	return r[:size]
}

func (r record) seq() uint64     { return binary.LittleEndian.Uint64(r[seqAt:]) }
func (r record) isMessage() bool { return r.seq()&deletionFlags == 0 && len(r.subject()) > 0 }
func (r record) subjectEnd() int {
	return subjectAt + int(binary.LittleEndian.Uint16(r[subjectLenAt:]))
}
func (r record) subject() []byte  { return r[subjectAt:r.subjectEnd()] }
func (r record) content() []byte  { return r[r.contentAt() : len(r)-checksumSize] }
func (r record) checksum() []byte { return r[len(r)-checksumSize:] }

func (r record) contentAt() int {
	if binary.LittleEndian.Uint32(r)&headersFlag != 0 {
		return r.subjectEnd() + 4
	}
	return r.subjectEnd()
}

func (r record) sum(key []byte) []byte {
	hash, _ := highwayhash.New64(key) // It fails only for a key that is not 32 bytes.
	for _, part := range [][]byte{r[seqAt:subjectLenAt], r.subject(), r.content()} {
		_, _ = hash.Write(part)
	}
	return hash.Sum(nil)
}

// intact also checks the headers' length, which the checksum leaves out.
func (r record) intact(key []byte) bool {
	if r == nil {
		return false
	}
	hasHeaders := r.contentAt() > r.subjectEnd()
	if hasHeaders && uint64(binary.LittleEndian.Uint32(r[r.subjectEnd():])) > uint64(len(r.content())) {
		return false
	}
	return bytes.Equal(r.sum(key), r.checksum())
}

// torn reports whether part of the record never reached the disk, and so reads as zeros.
func (r record) torn() bool {
	return bytes.Contains(r, make([]byte, sectorSize)) || bytes.HasSuffix(r, []byte{0, 0})
}

// blank gives the record a good checksum, no headers, and a content that no reader takes for a value or a prompt.
func (r record) blank(key []byte) {
	binary.LittleEndian.PutUint32(r, binary.LittleEndian.Uint32(r)&^headersFlag)
	copy(r.content(), bytes.Repeat([]byte{undecodable}, len(r)))
	copy(r.checksum(), r.sum(key))
}
