package bus

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// ErrModelCall means that a direct model call failed.
var ErrModelCall = errors.New("the model call failed")

// errorCodes carries errors across NATS, in micro's error header.
var errorCodes = map[string]error{"400": ErrBadControl, "404": ErrUnknownRun, "409": ErrNotWaiting, "410": ErrEnded, "502": ErrModelCall}

// remoteError is an error in a runtime's reply.
type remoteError struct{ code, message string }

func (e remoteError) Error() string { return e.message }
func (e remoteError) Unwrap() error { return errorCodes[e.code] }

// Request asks a runtime, and returns the body of its reply or the error in its headers.
func (b *Bus) Request(ctx context.Context, subject string, body []byte) ([]byte, error) {
	reply, err := b.nc.RequestWithContext(ctx, subject, body)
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

// RequestHandler returns the answer to a request whose subject ends in name.
type RequestHandler func(name string, body []byte) ([]byte, error)

// Serve answers requests concurrently. Where the subject ends in a wildcard, those
// for one name are handled in order. End the subscription with [Bus.Drain].
func (b *Bus) Serve(subject string, handle RequestHandler) (*nats.Subscription, error) {
	return b.ServeShared(subject, "", handle)
}

// ServeShared is [Bus.Serve] in a queue group, of which one member gets each request.
func (b *Bus) ServeShared(subject, queue string, handle RequestHandler) (*nats.Subscription, error) {
	d := newDispatcher()
	return b.subscribe(subject, queue, d, func(msg *nats.Msg) {
		name, key := Unescape(msg.Subject[strings.LastIndex(msg.Subject, ".")+1:]), ""
		if strings.HasSuffix(subject, "*") {
			key = name
		}
		d.dispatch(key, msg.Size(), func() {
			b.handleRequest(msg, func() ([]byte, error) { return handle(name, msg.Data) })
		})
	})
}

// hear has every worker handle every request, under an id that they all agree on,
// so that the store can drop the copies. In a queue group, a frozen worker would
// swallow its share. read must not block: it returns the request's handler, and
// the key by which that keeps its order.
func (b *Bus) hear(subject string, read func(msg *nats.Msg, id string) (key string, handle func())) ([]*nats.Subscription, error) {
	d := newDispatcher()
	dispatch := func(msg *nats.Msg, id string) {
		key, handle := read(msg, id)
		d.dispatch(key, msg.Size(), handle)
	}
	requests, err := b.subscribe(subject, "", d, func(msg *nats.Msg) {
		if msg.Reply != "" {
			dispatch(msg, naming.Digest(msg.Subject, msg.Reply, string(msg.Data)))
		}
	})
	if err != nil {
		return nil, err
	}
	// Without a reply subject, nothing tells a copy from a second request: one worker takes it.
	publishes, err := b.subscribe(subject, "keel", d, func(msg *nats.Msg) {
		if msg.Reply == "" {
			dispatch(msg, naming.Digest(nats.NewInbox()))
		}
	})
	return []*nats.Subscription{requests, publishes}, err
}

// subscribe remembers the dispatcher that a subscription feeds, for [Bus.Drain].
func (b *Bus) subscribe(subject, queue string, d *dispatcher, receive nats.MsgHandler) (*nats.Subscription, error) {
	sub, err := b.nc.QueueSubscribe(subject, queue, receive)
	if err != nil {
		return nil, err
	}
	b.serving.Store(sub, d)
	return sub, nil
}

// Drain ends subscriptions, and waits until what they were already sent is handled, or ctx ends.
func (b *Bus) Drain(ctx context.Context, subs ...*nats.Subscription) {
	drainSubscriptions(ctx, subs)
	for _, sub := range subs {
		if d, ok := b.serving.LoadAndDelete(sub); ok {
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

// handleRequest answers with what handle returns. A request that cannot be answered
// is not carried out, since its sender would only send it again.
func (b *Bus) handleRequest(request *nats.Msg, handle func() ([]byte, error)) {
	ctx := context.Background() // Each round trip has its own timeout.
	if err := b.checkReply(ctx, request.Reply); err != nil {
		b.warn("dropped a request", "subject", text.Line(request.Subject, 200), "error", err)
		return
	}
	body, err := handle()
	err = b.respond(ctx, answerTo(request, body, err))
	if errors.Is(err, nats.ErrMaxPayload) {
		err = b.respond(ctx, answerTo(request, nil, fmt.Errorf("the answer has %d bytes: %w", len(body), err)))
	}
	if err != nil {
		b.warn("cannot answer a request", "subject", text.Line(request.Subject, 200), "error", err)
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
