package bus

import (
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/nats-io/nats.go"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/keel-agents/keel/events"
)

// record is one message of the archive: msgpack, compressed with zstd and [dictionary].
// It has consecutive messages of one run or session, and never changes.
type record struct {
	// Stream is where its messages were, and so what their sequences count.
	Stream string `msgpack:"stream"`
	Owner  string `msgpack:"owner"`
	// Prev is the owner's record before it, or 0.
	Prev Position `msgpack:"prev"`
	// Last is the sequence of the owner's newest message, in this record or an earlier one.
	Last uint64      `msgpack:"last"`
	Msgs []sealedMsg `msgpack:"msgs"`
	// Runs is set in a session's record, to its runs whose start was sealed with it, oldest first.
	Runs []string `msgpack:"runs,omitempty"`
	// Source is a message that it was made from. If that has been erased, so has its owner.
	Source source `msgpack:"source"`
	// PageRevision is that of its owner's page when it was made. An erasure since then has raised it.
	PageRevision uint64 `msgpack:"page"`

	at Position
}

// sealedMsg is a [Msg] without its headers, which only guarded its write.
type sealedMsg struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // The library reads its tag.

	Subject string
	Seq     uint64
	Nanos   int64
	Data    []byte
}

// source names a message of a stream.
type source struct {
	Stream string `msgpack:"stream"`
	Seq    uint64 `msgpack:"seq"`
}

// The kinds of record, which end their subjects, so that the server can skip those that a reader
// does not want. A run's says whether it has the run's start, and whether it has its end.
const (
	sessionKind = "session"
	anyRun      = "run.*.*"
	runStarts   = "run.start.*"
	runEnds     = "run.*.end"
	// These two are the first and the last record of a run that has several.
	startOnly = "run.start.open"
	endOnly   = "run.rest.end"
)

func (r *record) kind() string {
	if r.Stream == sessionStream {
		return sessionKind
	}
	from, to := "rest", "open"
	if isType(r.Msgs[0].Subject, events.TypeRunStarted) {
		from = "start"
	}
	if r.end() != nil {
		to = "end"
	}
	return "run." + from + "." + to
}

// end returns the run.ended in a run's record, or nil.
func (r *record) end() *sealedMsg {
	for i := range r.Msgs {
		if isType(r.Msgs[i].Subject, events.TypeRunEnded) {
			return &r.Msgs[i]
		}
	}
	return nil
}

func (r *record) add(msg Msg) {
	r.Msgs, r.Last = append(r.Msgs, sealedMsg{Subject: msg.Subject, Seq: msg.Seq, Nanos: msg.Time.UnixNano(), Data: msg.Data}), msg.Seq
}

func (r *record) messages() []Msg {
	msgs := make([]Msg, len(r.Msgs))
	for i, m := range r.Msgs {
		msgs[i] = m.unsealed()
	}
	return msgs
}

func (m sealedMsg) unsealed() Msg {
	return Msg{Subject: m.Subject, Seq: m.Seq, Time: time.Unix(0, m.Nanos).UTC(), Data: m.Data, Sealed: true}
}

// size is about the bytes that it takes, uncompressed.
func (r *record) size() int {
	const perItem = 64
	bytes := perItem * (1 + len(r.Runs))
	for _, m := range r.Msgs {
		bytes += perItem + len(m.Subject) + len(m.Data)
	}
	return bytes
}

// maxRecord is the size past which an owner's messages go on in another record. With a message
// of [MaxInline] it fits the server's payload, even if nothing in it compresses.
const maxRecord = 512 << 10

// These fail only for a bad option.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		enc, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(maxRecord),
			// The next level takes twice as long to set its dictionary up, and saves 4%.
			zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderDictRaw(dictionaryID, []byte(dictionary)))
		return enc
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		dec, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(maxRecordReads), zstd.WithDecoderMaxMemory(64<<20),
			zstd.WithDecoderDictRaw(dictionaryID, []byte(dictionary)))
		return dec
	})
)

func (r *record) encode() (*nats.Msg, error) {
	packed, err := msgpack.Marshal(r)
	return &nats.Msg{Subject: volumeSubject(r.at.volume(), r.kind()), Data: compressor().EncodeAll(packed, nil)}, err
}

func decodeRecord(data []byte) (*record, error) {
	packed, err := decompressor().DecodeAll(data, nil)
	if err != nil {
		return nil, err
	}
	rec := &record{}
	return rec, msgpack.Unmarshal(packed, rec)
}
