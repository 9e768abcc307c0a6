package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// Errors of requests. [Requests.Send] also returns those of [Runs.Control].
var (
	// ErrNoRuntime means that NATS is up and no runtime is connected to it.
	ErrNoRuntime = errors.New("no runtime is connected to this NATS server")
	// ErrBadControl means that a request is malformed.
	ErrBadControl = errors.New("bad request")
	// ErrModelCall means that a direct model call failed.
	ErrModelCall = errors.New("the model call failed")

	errReservedReply = errors.New("no answer may go there; use an inbox, such as one under _INBOX")
)

// errorCodes carries errors across NATS, in micro's error header.
var errorCodes = map[string]error{"400": ErrBadControl, "404": ErrUnknownRun, "409": ErrNotWaiting, "410": ErrEnded, "502": ErrModelCall}

// remoteError is an error in a runtime's reply.
type remoteError struct{ code, message string }

func (e remoteError) Error() string { return e.message }
func (e remoteError) Unwrap() error { return errorCodes[e.code] }

// Requests sends and serves core NATS requests. An error travels in the headers that NATS
// micro uses, so the package's errors keep their identity.
//
// A requester chooses its reply subject, and Keel publishes there with a worker's permissions.
// So every answer goes through respond, which keeps it off the subjects where a message would
// make something happen.
type Requests struct {
	nc  *nats.Conn
	log *slog.Logger
	// isReserved is nil until a worker has started on the bus.
	isReserved atomic.Pointer[func(context.Context, string) (bool, error)]
	// dispatchers holds the dispatcher of each subscription, for [Requests.Drain].
	dispatchers sync.Map
}

// Send asks a runtime, and returns the body of its reply or the error in its headers. It
// waits until ctx ends, and returns [ErrNoRuntime] at once if nobody serves the subject.
func (rq *Requests) Send(ctx context.Context, subject string, body []byte) ([]byte, error) {
	reply, err := rq.nc.RequestWithContext(ctx, subject, body)
	if errors.Is(err, nats.ErrNoResponders) {
		return nil, ErrNoRuntime
	}
	if err != nil {
		return nil, fmt.Errorf("no answer from the runtime: %w", err)
	}
	if code := reply.Header.Get(micro.ErrorCodeHeader); code != "" {
		return nil, remoteError{code: code, message: reply.Header.Get(micro.ErrorHeader)}
	}
	return reply.Data, nil
}

// RequestHandler returns the answer to a request. name is the last token of the request's
// subject, unescaped.
type RequestHandler func(name string, body []byte) ([]byte, error)

// Serve answers requests concurrently. If subject ends in *, those for one name are handled
// in order. With a queue group, one member gets each request, and with "" every subscriber
// does. End the subscription with [Requests.Drain].
func (rq *Requests) Serve(subject, queue string, handle RequestHandler) (*nats.Subscription, error) {
	d := newDispatcher()
	return rq.subscribe(subject, queue, d, func(msg *nats.Msg) {
		name, key := naming.Unescape(msg.Subject[strings.LastIndex(msg.Subject, ".")+1:]), ""
		if strings.HasSuffix(subject, "*") {
			key = name
		}
		d.dispatch(key, msg.Size(), func() {
			rq.handleRequest(msg, func() ([]byte, error) { return handle(name, msg.Data) })
		})
	})
}

// serveOnAll has every worker handle every request, under an id that they all compute alike,
// so that the store can drop the copies. In a queue group, a frozen worker would swallow its
// share. read must not block: it returns the request's handler, and the key that orders it.
func (rq *Requests) serveOnAll(subject string, read func(msg *nats.Msg, id string) (key string, handle func())) ([]*nats.Subscription, error) {
	d := newDispatcher()
	dispatch := func(msg *nats.Msg, id string) {
		key, handle := read(msg, id)
		d.dispatch(key, msg.Size(), handle)
	}
	requests, err := rq.subscribe(subject, "", d, func(msg *nats.Msg) {
		if msg.Reply != "" {
			dispatch(msg, naming.Digest(msg.Subject, msg.Reply, string(msg.Data)))
		}
	})
	if err != nil {
		return nil, err
	}
	// Without a reply subject, nothing tells a copy from a second request: one worker takes it.
	publishes, err := rq.subscribe(subject, "keel", d, func(msg *nats.Msg) {
		if msg.Reply == "" {
			dispatch(msg, naming.Digest(nats.NewInbox()))
		}
	})
	return []*nats.Subscription{requests, publishes}, err
}

// subscribe remembers the dispatcher that a subscription feeds, for [Requests.Drain].
func (rq *Requests) subscribe(subject, queue string, d *dispatcher, receive nats.MsgHandler) (*nats.Subscription, error) {
	sub, err := rq.nc.QueueSubscribe(subject, queue, receive)
	if err != nil {
		return nil, err
	}
	rq.dispatchers.Store(sub, d)
	return sub, nil
}

// Drain ends subscriptions, and waits until the requests that they were already sent are
// handled, or ctx ends.
func (rq *Requests) Drain(ctx context.Context, subs ...*nats.Subscription) {
	drainSubscriptions(ctx, subs)
	for _, sub := range subs {
		d, ok := rq.dispatchers.LoadAndDelete(sub)
		if ok {
			d.(*dispatcher).wait(ctx)
		}
	}
}

// drainSubscriptions ends subscriptions once their callbacks have had what they were already sent.
func drainSubscriptions(ctx context.Context, subs []*nats.Subscription) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var closing []<-chan nats.SubStatus
	for _, sub := range subs {
		if sub.IsValid() {
			closing = append(closing, sub.StatusChanged(nats.SubscriptionClosed))
			_ = sub.Drain() // It fails only if it is closed already.
		}
	}
	for _, closed := range closing {
		select {
		case <-closed:
		case <-ctx.Done():
		}
	}
}

// errLeftUnanswered is how a handler leaves a request to the other workers that hear it.
var errLeftUnanswered = errors.New("another worker answers")

// handleRequest answers with what handle returns. A request that cannot be answered
// is not carried out, since its sender would only send it again.
func (rq *Requests) handleRequest(request *nats.Msg, handle func() ([]byte, error)) {
	ctx := context.Background() // Each round trip has its own timeout.
	if err := rq.checkReply(ctx, request.Reply); err != nil {
		rq.log.Warn("dropped a request", "subject", text.Line(request.Subject, 200), "error", err)
		return
	}
	body, err := handle()
	if errors.Is(err, errLeftUnanswered) {
		return
	}
	err = rq.respond(ctx, answerTo(request, body, err))
	if errors.Is(err, nats.ErrMaxPayload) {
		err = rq.respond(ctx, answerTo(request, nil, fmt.Errorf("the answer has %d bytes: %w", len(body), err)))
	}
	if err != nil {
		rq.log.Warn("cannot answer a request", "subject", text.Line(request.Subject, 200), "error", err)
	}
}

func answerTo(request *nats.Msg, body []byte, err error) *nats.Msg {
	answer := &nats.Msg{Subject: request.Reply, Header: nats.Header{}, Data: body}
	if err == nil {
		return answer
	}
	answer.Header.Set(micro.ErrorHeader, text.Line(err.Error(), 2000))
	answer.Header.Set(micro.ErrorCodeHeader, "500")
	for code, known := range errorCodes {
		if errors.Is(err, known) {
			answer.Header.Set(micro.ErrorCodeHeader, code)
		}
	}
	return answer
}

// Reserve keeps answers off the subjects for which isReserved is true, which are those of
// tools and triggers. The subjects of Keel and NATS are always reserved.
func (rq *Requests) Reserve(isReserved func(ctx context.Context, subject string) (bool, error)) {
	rq.isReserved.Store(&isReserved)
}

// checkReply returns [errReservedReply] for a subject that no answer may go to. Any other
// error means that it could not find out.
func (rq *Requests) checkReply(ctx context.Context, subject string) error {
	refuse := func(why string) error {
		return fmt.Errorf("the reply subject %q %s, so %w", text.Line(subject, 200), why, errReservedReply)
	}
	reserved := rq.isReserved.Load()
	switch {
	case subject == "":
		return nil
	case checkTokens(subject) != nil, strings.ContainsAny(subject, "*>"):
		return refuse("is malformed or has a wildcard")
	case strings.HasPrefix(subject, "$"), naming.Within(subject, "keel.>"):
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

// respond publishes the answer to a request, unless its subject is empty or reserved. It
// checks again, since a subject may have been reserved while the request was handled.
func (rq *Requests) respond(ctx context.Context, answer *nats.Msg) error {
	if answer.Subject == "" {
		return nil
	}
	err := rq.checkReply(ctx, answer.Subject)
	if errors.Is(err, errReservedReply) {
		rq.log.Warn("an answer is not sent", "error", err)
		return nil
	}
	if err != nil {
		return err
	}
	return rq.nc.PublishMsg(answer)
}

// ReadFields reads a request's body, which is one JSON object or empty. It accepts only the
// keys of T, so that an approval whose call_id is misspelled cannot reach another call.
// Its error is [ErrBadControl], and shows example.
func ReadFields[T any](body []byte, example string) (fields T, err error) {
	refuse := func(cause string) (T, error) {
		return *new(T), fmt.Errorf("%w: %s; the body is like %s", ErrBadControl, text.Line(cause, 200), example)
	}
	decoded, err := text.Decode(body)
	if err != nil {
		return refuse("the body " + err.Error())
	}
	if strings.TrimSpace(decoded) == "" {
		return fields, nil
	}
	// A Decoder alone would stop after the first value.
	if err := json.Unmarshal([]byte(decoded), new(json.RawMessage)); err != nil {
		return refuse("the body is not JSON: " + err.Error())
	}
	dec := json.NewDecoder(strings.NewReader(decoded))
	dec.DisallowUnknownFields()
	err = dec.Decode(&fields)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return refuse(strings.TrimSpace(wrong.Field + " cannot be a JSON " + wrong.Value))
	}
	if err != nil {
		return refuse(strings.TrimPrefix(err.Error(), "json: "))
	}
	return fields, nil
}
