package bus

import (
	"encoding/json"
	"errors"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// A stream's answers to a message that it will never take.
const (
	errMessageTooLarge jetstream.ErrorCode = 10054
	errHeaderTooLarge  jetstream.ErrorCode = 10097
	errStreamSealed    jetstream.ErrorCode = 10109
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

func hasType[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
