package agents

import (
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// framesWithNoAnswer is how many empty deltas a stream may have that only opens and fails.
const framesWithNoAnswer = 3

// streamed measures what a model call has sent so far.
type streamed struct {
	bytes int
	// empty counts the deltas with no text, which a tool call is written in.
	empty int
}

func (s *streamed) add(d providers.Delta) {
	s.bytes += len(d.Text) + len(d.Reasoning)
	if d == (providers.Delta{}) {
		s.empty++
	}
}

func (s streamed) tokens() int { return atLeastOneToken(s.bytes) + max(s.empty-framesWithNoAnswer, 0) }

func atLeastOneToken(bytes int) int { return max(tokensIn(bytes), min(bytes, 1)) }

// completeUsage returns a call's usage, with an estimate for each count that the provider
// left out, so that a budget holds whatever it reports. A call that failed before any
// of its answer came is taken to have cost nothing.
func completeUsage(model events.ModelSpec, req providers.Request, response events.LLMResponse, stream streamed, failed bool) events.Usage {
	u := response.Usage
	u.Input, u.Output = max(u.Input, 0), max(u.Output, 0)
	output := atLeastOneToken(response.Message().Size())
	if failed {
		output = max(output, stream.tokens())
	}
	if failed && output == 0 && u.Input == 0 && u.Output == 0 {
		return events.Usage{}
	}
	if u.Input == 0 {
		u.Input = max(tokensBefore(req)+tokensOf(req.Messages...), u.Cached+u.CacheWrite)
		u.Estimated, u.EstimatedInput = true, u.Input
	}
	// A stream that was cut has at most the count that it began with.
	if u.Output < output && (u.Output == 0 || failed && u.Output < output/2) {
		u.Output, u.Estimated = output, true
	}
	if model.Price != nil {
		u.Dollars = model.Price.Of(u)
	}
	return u
}
