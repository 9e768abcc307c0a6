package providers

import (
	"context"
	"iter"

	"github.com/keel-agents/keel/events"
)

// Update is one step of a streamed call: a delta or, at the end, the response.
type Update struct {
	Delta
	// Response is set in the last update of a call that succeeds, and in no other.
	Response *events.LLMResponse
}

// Stream makes a streamed call each time that it is ranged over. It yields the
// deltas that are not empty, then either the response or an error. Leaving the
// loop cancels the call. The request's own OnDelta is not used.
func Stream(ctx context.Context, p Provider, req Request) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		// A provider may call OnDelta from any goroutine, but the loop's body
		// belongs in the caller's.
		deltas := make(chan Delta)
		streamed := req
		streamed.OnDelta = func(delta Delta) { deltas <- delta }
		var res events.LLMResponse
		var err error
		go func() {
			defer close(deltas)
			res, err = p.Generate(ctx, streamed)
		}()
		defer func() {
			cancel()
			for range deltas { // lets the provider return
			}
		}()

		for delta := range deltas {
			if delta != (Delta{}) && !yield(Update{Delta: delta}, nil) {
				return
			}
		}
		if err != nil {
			yield(Update{}, err)
			return
		}
		yield(Update{Response: &res}, nil)
	}
}
