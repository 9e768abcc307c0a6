package bus

import (
	"context"
	"errors"
	"iter"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"
)

// To find the next message that matches a wildcard, the server reads all that lie
// between, which for a run that waited may be most of the store. But each event's
// guard names the message before it, so a log is read back along those.

// chainBytes is how much of a log is held on the way back. The rest is read again in its turn.
const chainBytes = 1 << 20

// logged yields a run's messages after a sequence, up to the last that was stored when it began.
func (r Runs) logged(ctx context.Context, run string, after uint64) iter.Seq2[Msg, error] {
	return func(yield func(Msg, error) bool) {
		filter := runFilter(run)
		last, err := r.bus.Last(ctx, runStream, filter)
		if err == nil && after == 0 { // The server's index has the first, and many callers want no more.
			var first Msg
			if first, err = r.bus.next(ctx, runStream, filter, 1); err == nil && !yield(first, nil) {
				return
			}
			after = first.Seq
		}
		var chain []Msg
		if err == nil {
			chain, err = r.chain(ctx, filter, after, last)
		}
		for _, msg := range slices.Backward(chain) {
			if msg.Subject == "" {
				msg, err = r.bus.get(ctx, runStream, getRequest{Seq: msg.Seq})
			}
			if err != nil {
				break
			}
			if !yield(msg, nil) {
				return
			}
		}
		if err != nil && !errors.Is(err, ErrNotFound) {
			yield(Msg{}, err)
		}
	}
}

// chain returns the messages from last back to after a sequence. Past [chainBytes] they have only their Seq.
func (r Runs) chain(ctx context.Context, filter string, after uint64, last Msg) (chain []Msg, err error) {
	for msg, held := last, 0; msg.Seq > after; {
		seq, before := msg.Seq, predecessor(msg, filter)
		if held += len(msg.Data); held > chainBytes {
			msg = Msg{Seq: seq}
		}
		if chain = append(chain, msg); before <= after {
			break
		}
		if msg, err = r.bus.get(ctx, runStream, getRequest{Seq: before}); err != nil && !errors.Is(err, ErrNotFound) {
			return nil, err
		}
		if runOf(msg.Subject) != runOf(filter) { // A stray or a loss has broken the chain.
			rest, err := r.bus.between(ctx, runStream, filter, after, seq-1)
			slices.Reverse(rest)
			return append(chain, rest...), err
		}
	}
	return chain, nil
}

// predecessor returns a sequence since which nothing before msg matches filter. An
// event with no guard was stored in a batch, right after the one before it.
func predecessor(msg Msg, filter string) uint64 {
	seq, err := strconv.ParseUint(msg.Header.Get(jetstream.ExpectedLastSubjSeqHeader), 10, 64)
	if err != nil || seq >= msg.Seq || msg.Header.Get(jetstream.ExpectedLastSubjSeqSubjHeader) != filter {
		return msg.Seq - 1
	}
	return seq
}
