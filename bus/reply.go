package bus

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/internal/text"
)

// A requester chooses its reply subject, and Keel publishes there with a worker's
// permissions. So every answer goes through respond, which keeps it off the
// subjects where a message makes something happen.

// ErrReservedReply means that a request's reply subject is one that no answer may go to.
var ErrReservedReply = errors.New("no answer may go there; use an inbox, such as one under _INBOX")

// Reserver reports whether a subject is a tool's or a trigger's.
type Reserver func(ctx context.Context, subject string) (bool, error)

// ReserveSubjects keeps answers off the subjects that reserved reports, as well as Keel's and NATS's own.
func (b *Bus) ReserveSubjects(reserved Reserver) { b.reserved.Store(&reserved) }

// checkReply returns [ErrReservedReply] for a subject that no answer may go to.
// After any other error, that is not known.
func (b *Bus) checkReply(ctx context.Context, subject string) error {
	refuse := func(why string) error {
		return fmt.Errorf("the reply subject %q %s, so %w", text.Line(subject, 200), why, ErrReservedReply)
	}
	reserved := b.reserved.Load()
	switch {
	case subject == "":
		return nil
	case checkTokens(subject) != nil, strings.ContainsAny(subject, "*>"):
		return refuse("is malformed or has a wildcard")
	case strings.HasPrefix(subject, "$"), Within(subject, "keel.>"):
		return refuse("belongs to NATS or to Keel itself")
	case strings.HasPrefix(subject, nats.InboxPrefix), reserved == nil:
		return nil // No trigger may watch an inbox, so the usual request costs no lookup.
	}
	taken, err := (*reserved)(ctx, subject)
	if err != nil {
		return fmt.Errorf("check the reply subject: %w", err)
	}
	if taken {
		return refuse("belongs to a tool or a trigger")
	}
	return nil
}

// respond publishes the answer to a request, unless its subject is empty or
// reserved. A subject may have become so since the request was taken.
func (b *Bus) respond(ctx context.Context, answer *nats.Msg) error {
	if answer.Subject == "" {
		return nil
	}
	err := b.checkReply(ctx, answer.Subject)
	if errors.Is(err, ErrReservedReply) {
		b.warn("an answer is not sent", "error", err)
		return nil
	}
	if err != nil {
		return err
	}
	return b.nc.PublishMsg(answer)
}

// warn logs, if the bus is a worker's.
func (b *Bus) warn(msg string, args ...any) {
	if b.reports != nil {
		b.reports.Warn(msg, args...)
	}
}

// Captured reports whether some stream stores what is published on a subject.
func (b *Bus) Captured(ctx context.Context, subject string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := b.js.StreamNameBySubject(ctx, subject)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return false, nil
	}
	return err == nil, err
}
