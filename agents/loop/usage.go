package loop

import (
	"cmp"
	"fmt"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// spending is what a run's budget counts, its sub-agents' included.
type spending struct {
	usage events.Usage
	// worked is the time in model and tool calls. Waiting and downtime do not count.
	worked time.Duration
}

// exhausts names the limit of a budget that has been reached, or returns "".
func (s spending) exhausts(b events.Budget) string {
	switch {
	case b.Tokens > 0 && s.usage.Input+s.usage.Output >= b.Tokens:
		return "tokens"
	case b.Dollars > 0 && s.usage.Dollars >= b.Dollars:
		return "dollars"
	case b.Time > 0 && s.worked >= b.Time:
		return "time"
	default:
		return ""
	}
}

// exhaustedLimit names the limit of its budget that the run has reached, or returns "".
func exhaustedLimit(s *State, agent *PinnedAgent) string { return s.spent.exhausts(budgetOf(s, agent)) }

// exhaustedBy reports whether a failed call, which is not yet in the log, has left nothing for another.
func exhaustedBy(s *State, failed *events.Failure, agent *PinnedAgent) bool {
	if failed == nil || failed.Usage == (events.Usage{}) {
		return false
	}
	after := spending{s.spent.usage.Plus(failed.Usage), s.spent.worked}
	return after.exhausts(budgetOf(s, agent)) != ""
}

// budgetOf is the tighter of the agent's own and the share that a parent gave.
func budgetOf(s *State, agent *PinnedAgent) events.Budget {
	if s.Started.Parent == nil {
		return agent.Budget
	}
	own, share := agent.Budget, s.Started.Parent.Budget
	return events.Budget{Tokens: lowerLimit(own.Tokens, share.Tokens), Dollars: lowerLimit(own.Dollars, share.Dollars), Time: lowerLimit(own.Time, share.Time)}
}

// lowerLimit returns the lower of two limits, where 0 means none.
func lowerLimit[T int | float64 | time.Duration](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// subagentBudget is what one sub-agent may spend. Those of a step divide the tokens and dollars
// that are left, so that together they stay within them. They work in parallel, so each has all the time.
func subagentBudget(s *State, agent *PinnedAgent) events.Budget {
	sharers := 0
	for _, c := range s.step.calls {
		if tool, _ := agent.Tool(c.Name); isSubagent(tool) && c.result == nil {
			sharers++
		}
	}
	b := budgetOf(s, agent)
	if b.Tokens > 0 {
		b.Tokens = max((b.Tokens-s.spent.usage.Input-s.spent.usage.Output)/sharers, 1)
	}
	if b.Dollars > 0 {
		b.Dollars = (b.Dollars - s.spent.usage.Dollars) / float64(sharers)
	}
	if b.Time > 0 {
		b.Time -= s.spent.worked
	}
	return b
}

// CheckPrice returns an error if a budget in dollars cannot count a model's calls.
func CheckPrice(model events.ModelSpec) error {
	if model.Price == nil {
		return fmt.Errorf("a budget in dollars needs the price of %s; give it one under models", model.Name())
	}
	return nil
}

// isUncountable reports whether the run has a budget in dollars, and the model no price.
func isUncountable(s *State, agent *PinnedAgent, model events.ModelSpec) bool {
	return model.Price == nil && budgetOf(s, agent).Dollars > 0
}

// UsageMeter measures what one model call has streamed. The zero value is ready.
type UsageMeter struct {
	bytes int
	// empty counts the deltas with nothing in them, in which a provider may hide reasoning or a tool call.
	empty int
}

// framesWithNoAnswer is how many empty deltas a stream may have that only opens and fails.
const framesWithNoAnswer = 3

// Add counts a delta.
func (s *UsageMeter) Add(d providers.Delta) {
	s.bytes += len(d.Text) + len(d.Reasoning)
	if d.ToolCall != nil {
		s.bytes += len(d.ToolCall.Arguments)
	}
	if d == (providers.Delta{}) {
		s.empty++
	}
}

func (s *UsageMeter) tokens() int {
	return atLeastOneToken(s.bytes) + max(s.empty-framesWithNoAnswer, 0)
}

// Usage returns the call's usage, with an estimate for each count that the provider left out,
// so that a budget holds whatever it reports. A call that failed before any of its answer came
// is taken to have cost nothing, unless the model itself ended it.
func (s *UsageMeter) Usage(model events.ModelSpec, req providers.Request, response events.LLMResponse, err error) events.Usage {
	u, failed := response.Usage, err != nil
	u.Input, u.Output = max(u.Input, 0), max(u.Output, 0)
	output := atLeastOneToken(response.Message().Size())
	if failed {
		output = max(output, s.tokens())
	}
	if failed && !isIncomplete(err) && output == 0 && u.Input == 0 && u.Output == 0 {
		return events.Usage{}
	}
	if u.Input == 0 {
		u.Input = max(sizeOf(req), u.Cached+u.CacheWrite)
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

// What a request is taken to cost, in tokens, until a provider has counted it.
const (
	bytesPerToken    = 3.5
	tokensPerMessage = 12
	tokensPerImage   = 1000
	// A document's bytes are mostly fonts and pictures.
	documentBytesPerToken = 50
)

func tokensOf(messages ...events.Message) (tokens int) {
	for _, m := range messages {
		tokens += tokensIn(m.Size()) + tokensPerMessage*(1+len(m.ToolCalls))
		for _, a := range m.Attachments {
			switch {
			case isImage(a):
				tokens += tokensPerImage
			case a.MediaType == "application/pdf":
				tokens += len(a.Data) / documentBytesPerToken
			default:
				tokens += tokensIn(len(a.Data))
			}
		}
	}
	return tokens
}

func sizeOf(req providers.Request) int { return tokensBefore(req) + tokensOf(req.Messages...) }

// tokensBefore counts what a request has beside its messages.
func tokensBefore(req providers.Request) (tokens int) {
	for _, part := range req.System {
		tokens += tokensIn(len(part))
	}
	for _, tool := range req.Tools {
		tokens += tokensIn(len(tool.Name)+len(tool.Description)+len(tool.Parameters)) + tokensPerMessage
	}
	return tokens
}

func tokensIn(bytes int) int { return int(float64(bytes) / bytesPerToken) }

func bytesIn(tokens int) int { return int(float64(tokens) * bytesPerToken) }

func atLeastOneToken(bytes int) int { return max(tokensIn(bytes), min(bytes, 1)) }
