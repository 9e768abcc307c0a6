package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Errors of reads and writes.
var (
	// ErrNotFound means that no stored message matches.
	ErrNotFound = errors.New("not found")
	// ErrConflict means that a guarded write lost to another. Read, and decide again.
	ErrConflict = errors.New("another write came first")
	// ErrBehind means that a stream's leader has yet to store what a replica delivered.
	ErrBehind = errors.New("the stream's leader is behind")
	// ErrNoStreams means that a stream is missing, usually because no runtime has ever
	// started on this NATS account.
	ErrNoStreams = errors.New("this NATS server has no Keel streams")
	// ErrUnknownRun means that a run is neither in the log nor queued.
	ErrUnknownRun = errors.New("no such run")
	// ErrUnreadable means that something stored is corrupt or gone, so a retry cannot help.
	ErrUnreadable = errors.New("unreadable")
)

// The server's error codes that nats.go has no names for.
const (
	errAccountFull     jetstream.ErrorCode = 10002
	errNoPeers         jetstream.ErrorCode = 10005 // Too few servers of a cluster can take a stream.
	errServerFull      jetstream.ErrorCode = 10023
	errMessageTooLarge jetstream.ErrorCode = 10054
	errHeaderTooLarge  jetstream.ErrorCode = 10097
	errStreamSealed    jetstream.ErrorCode = 10109
	// errDuplicateInFlight is a replicated stream's answer while it stores another message with the same id.
	errDuplicateInFlight jetstream.ErrorCode = 10158
)

// Permanent reports whether a retry would meet err again, because the fault is in the
// data: it cannot be encoded, stored or read. An error that is not known to be
// permanent counts as transient, since a retry loses nothing and giving up ends a run.
func Permanent(err error) bool {
	switch {
	case err == nil:
		return false
	case errors.Is(err, ErrUnreadable), errors.Is(err, nats.ErrMaxPayload), errors.Is(err, nats.ErrBadSubject), errors.Is(err, nats.ErrBadHeaderMsg):
		return true
	case hasType[*json.MarshalerError](err), hasType[*json.UnsupportedValueError](err), hasType[*json.SyntaxError](err):
		return true
	default:
		return slices.Contains([]jetstream.ErrorCode{errMessageTooLarge, errHeaderTooLarge, errStreamSealed}, errorCode(err))
	}
}

// Unavailable reports whether err says that NATS cannot be reached or cannot store, and
// so says nothing of the request itself.
func Unavailable(err error) bool {
	return transient(err) || errors.Is(err, nats.ErrConnectionClosed) || errors.Is(err, nats.ErrReconnectBufExceeded)
}

// transient reports whether err is what a restart, an election or a concurrent write causes.
func transient(err error) bool {
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		return apiErr.Code == 503 || apiErr.ErrorCode == errDuplicateInFlight
	}
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, nats.ErrTimeout) ||
		errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrNoStreamResponse)
}

// Unready reports whether a start failed only because NATS is still starting, or because
// another process was creating the same stream, so that it is worth a retry. fewPeers means
// that the cluster has too few servers, which may never change.
func Unready(err error) (unready, fewPeers bool) {
	code := errorCode(err)
	raced := code == jetstream.JSErrCodeStreamNameInUse || code == jetstream.JSErrCodeStreamNotFound || errors.Is(err, ErrNoStreams) ||
		errors.Is(err, jetstream.ErrBucketExists) || errors.Is(err, jetstream.ErrBucketNotFound)
	disconnected := errors.Is(err, nats.ErrDisconnected) || errors.Is(err, nats.ErrConnectionReconnecting)
	fewPeers = code == errNoPeers
	return transient(err) && code != errServerFull || raced || disconnected || fewPeers, fewPeers
}

// WithFix adds the remedy to an error that a limit of the server or the account caused.
// It returns any other error, and nil, unchanged.
func WithFix(err error) error {
	const needs = "Keel needs about 35 streams, and a consumer for each tool and two for each agent"
	fix := map[jetstream.ErrorCode]string{
		errNoPeers:     "lower --replicas to the number of servers, start the others, or give them more storage",
		errServerFull:  "free some space, or raise the server's max_file_store",
		errAccountFull: "free some space, or raise the account's storage limit",
		10026:          "raise the account's max_consumers: " + needs,
		10027:          "raise the account's max_streams: " + needs,
		10028:          "raise the memory limit of the account or the server: replicated chunks take up to 128 MiB",
		10047:          "raise the storage limit of the account or the server, or set --max-store to it",
		10065:          "take the subjects under keel. out of your own streams",
		10113:          "turn off the account's max_bytes_required, or create the stream yourself with a limit and discard: new",
		10120:          "set --replicas to a tier that the account has",
	}[errorCode(err)]
	if fix == "" {
		return err
	}
	return fmt.Errorf("%w; %s", err, fix)
}

// errorCode returns the code of a JetStream API error, or 0 for any other.
func errorCode(err error) jetstream.ErrorCode {
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		return apiErr.ErrorCode
	}
	return 0
}

func hasType[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
