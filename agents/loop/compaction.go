package loop

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
)

// A compaction keeps a long conversation within the model's window. It hides the messages before
// a cut from the model, and shows a recap in their place. The log and the session keep them all.
const (
	// oversizeFactor is how many windows a request may fill and still be sent, since its size is only an estimate.
	oversizeFactor = 1.5
	// headroom is the share of the conversation's room that a compaction leaves free. With
	// none, each step would compact again, and miss the provider's cache.
	headroom = 0.25
	// recappedSkills is how many loaded skills a recap names.
	recappedSkills = 10
)

// compaction returns what makes the request fit: an [Append] that trims it, or a [CallModel] for
// a summary. It returns nil if the request fits, or nothing can be hidden. overflowed is
// [step.overflowed].
func (b requestBuilder) compaction(overflowed bool) Decision {
	now, fixed := b.current(), b.fixedTokens()
	estimate := fixed + tokensInRecap(b.session.Recap) + now.tokens
	size := max(estimate, b.session.Tokens)
	// The provider's own count shows by what factor the estimates are too low.
	undercount := min(float64(size)/float64(estimate), 2)
	// No compaction removes the system prompt, the tools or the latest prompt.
	minimum := fixed + tokensOf(b.promptBefore(len(b.messages)-1)...)
	limit := b.threshold(int(undercount * float64(minimum)))
	learned := b.sizeLimit(b.model, b.repairs, minimum)
	fits := !overflowed && size <= limit && (learned == 0 || estimate <= learned) && !b.hasTooManyMessages(now)
	var cuts []cut
	switch {
	case b.compactOnly:
		cuts = b.requestedCuts()
	case !fits:
		cuts = b.cuts()
	}
	if len(cuts) == 0 {
		return nil
	}

	// From here on, sizes are in estimated tokens. readable bounds the request for a summary.
	readable := int(float64(min(b.summarizer.ContextWindow*2/3, maxRequestTokens(b.summarizer)*5/6)) / undercount)
	readable = lowerLimit(readable, b.sizeLimit(b.summarizer, b.summarizerRepairs, 0))
	limit = lowerLimit(int(float64(limit)/undercount), learned)
	if overflowed { // The window is smaller than it was said to be, or the estimate was low.
		limit = min(limit, estimate/2)
		readable = min(readable/2, limit)
	}

	// Leave room for the recap, with its new summary, and choose a cut that fits the rest.
	free, recap := max(limit-minimum, 0), b.compacted(cuts[len(cuts)-1]).Recap
	summary := min(max(free/4, shortestSummary), b.model.ContextWindow/6, b.summarizer.ContextWindow/6, longestSummary)
	if b.memory.Strategy != events.Trim {
		recap.Summary, fixed = "", fixed+summary
	}
	fixed += tokensInRecap(recap)
	if b.memory.Strategy == events.Trim && b.repairs.tokens > 0 {
		free = 0 // The request is the only test of the new limit, so it comes close to it.
	}
	chosen := b.chooseCut(cuts, func(c cut) bool {
		return fixed+c.tokens <= limit-int(headroom*float64(free)) && !b.hasTooManyMessages(c)
	})
	if b.memory.Strategy == events.Trim {
		return Append{b.compacted(cuts[chosen])}
	}
	return b.summaryCall(cuts[:chosen+1], readable, summary)
}

// maxRequestTokens is the most that a request may take, and still leave the answer its share of the window.
func maxRequestTokens(model events.ModelSpec) int {
	return max(model.ContextWindow-model.MaxOutputTokens, model.ContextWindow/2)
}

// threshold is the size at which to compact, given the minimum that no compaction goes below.
// A high minimum raises it above memory.threshold, or each step would need a summary.
func (b requestBuilder) threshold(minimum int) int {
	room := maxRequestTokens(b.model)
	return min(max(int(b.memory.Threshold*float64(b.model.ContextWindow)), minimum+min(minimum, room-minimum)/2), room)
}

func (b requestBuilder) hasTooManyMessages(c cut) bool {
	return b.memory.MaxMessages > 0 && c.messages > b.memory.MaxMessages
}

func (b requestBuilder) canShrink() bool { return len(b.cuts()) > 0 }

func tokensInRecap(recap events.Recap) int {
	return tokensBefore(providers.Request{System: recapParts(recap)})
}

// cut is an index at which the model's view may begin, and the size of that view.
type cut struct {
	from, messages, tokens int
}

// current is the cut at which the view begins now.
func (b requestBuilder) current() cut {
	prompt, rest := b.promptBefore(b.from), b.messages[b.from:]
	return cut{from: b.from, messages: len(prompt) + len(rest), tokens: tokensOf(prompt...) + tokensOf(rest...)}
}

// lastCut is the shortest view: the prompt, and what the model has yet to answer.
func (b requestBuilder) lastCut() cut {
	if cuts := b.cuts(); len(cuts) > 0 {
		return cuts[len(cuts)-1]
	}
	return b.current()
}

// leastSize is that of the request with all hidden that can be.
func (b requestBuilder) leastSize() int { return b.fixedTokens() + b.lastCut().tokens }

// cuts returns those that would shorten the view, earliest first. None separates a call from
// its result, and the last keeps what the model has yet to answer.
func (c conversation) cuts() []cut {
	var cuts []cut
	shown := len(c.promptBefore(c.from)) + len(c.messages) - c.from
	for i, tokens := len(c.messages)-1, 0; i > c.from; i-- {
		m := c.messages[i]
		tokens += tokensOf(m)
		if !m.IsPrompt() && m.Role != events.RoleAssistant {
			continue
		}
		prompt := c.promptBefore(i)
		if messages := len(prompt) + len(c.messages) - i; messages < shown {
			cuts = append(cuts, cut{from: i, messages: messages, tokens: tokens + tokensOf(prompt...)})
		}
	}
	slices.Reverse(cuts)
	return cuts
}

// requestedCuts returns the cuts that are left to a run which only compacts. The last hides the whole
// conversation, or with trim, which leaves no summary in its place, all but the latest turn.
func (b requestBuilder) requestedCuts() []cut {
	end := b.prompt
	if b.memory.Strategy == events.Trim {
		end--
		for end > 0 && !b.messages[end].IsPrompt() {
			end--
		}
	}
	return slices.DeleteFunc(b.cuts(), func(c cut) bool { return c.from > end })
}

// chooseCut returns the index of the strategy's cut, or of the first after it that fits.
func (b requestBuilder) chooseCut(cuts []cut, fits func(cut) bool) int {
	first, last := 0, len(cuts)-1
	if b.compactOnly {
		return last
	}
	switch b.memory.Strategy {
	case events.Handoff:
		return last
	case events.Summarize:
		keep := min(b.memory.KeepMessages, cmp.Or(b.memory.MaxMessages/2, b.memory.KeepMessages))
		for first < last && len(b.messages)-cuts[first+1].from >= keep {
			first++
		}
	case events.Trim:
		// Whole turns go before any step of the run under way does.
		if i := slices.IndexFunc(cuts, func(c cut) bool { return b.messages[c.from].IsPrompt() && fits(c) }); i >= 0 {
			return i
		}
		for i, c := range cuts {
			if b.messages[c.from].IsPrompt() {
				first = i
			}
		}
	}
	for first < last && !fits(cuts[first]) {
		first++
	}
	return first
}

// compacted is the event for a cut, with the summary as it was.
func (b requestBuilder) compacted(c cut) events.ContextCompacted {
	recap := events.Recap{Summary: b.session.Recap.Summary, Files: b.session.Files, Plan: b.session.Plan, Skills: b.skillsBefore(c)}
	return events.ContextCompacted{Strategy: b.memory.Strategy, Recap: recap, Kept: len(b.messages) - c.from}
}

// skillsBefore returns the latest skills that the model has loaded before a cut.
func (b requestBuilder) skillsBefore(c cut) []string {
	ids, asked := slices.Clone(b.session.Recap.Skills), map[string]string{}
	for _, m := range b.messages[b.from:c.from] {
		for _, call := range m.ToolCalls {
			if call.Name != skills.LoadToolName {
				continue
			}
			var args struct{ ID string }
			if err := json.Unmarshal(call.Arguments, &args); err == nil {
				asked[call.CallID] = text.Excerpt(args.ID, 80)
			}
		}
		if id := asked[m.CallID]; m.Name == skills.LoadToolName && !m.Failed && id != "" {
			ids = append(slices.DeleteFunc(ids, func(earlier string) bool { return earlier == id }), id)
		}
	}
	return ids[max(len(ids)-recappedSkills, 0):]
}

// checkSize returns an error, which names the largest part, for a request that is far too large whatever is compacted.
func (b requestBuilder) checkSize() *events.Error {
	bound := int(oversizeFactor * float64(b.model.ContextWindow))
	if b.fixedTokens()+b.current().tokens <= bound || b.leastSize() <= bound {
		return nil
	}
	what, size, fix := b.largestPart()
	return &events.Error{Source: events.SourceMemory, Message: fmt.Sprintf(
		"%s is too large, at about %d tokens: with nothing left to compact the request has about %d, and the window of %s is %d; %s, or use a model with a larger context_window",
		what, size, b.leastSize(), b.model.Name(), b.model.ContextWindow, fix)}
}

// largestPart names the largest part of the request that no compaction removes, and how to make it smaller.
func (b requestBuilder) largestPart() (what string, size int, fix string) {
	fixed := b.fixedTokens()
	largest := slices.MaxFunc(b.inView(b.lastCut().from), func(a, b events.Message) int { return tokensOf(a) - tokensOf(b) })
	what, size, fix = "the model's own last message", tokensOf(largest), "lower its max_output_tokens"
	switch {
	case fixed > size:
		what, size, fix = "the system prompt with the tools' definitions", fixed, "give the agent fewer tools or a shorter prompt"
	case largest.Role == events.RoleTool && largest.Name == skills.LoadToolName:
		what, fix = fmt.Sprintf("the result of %s (call %s)", largest.Name, largest.CallID), "lower skills.max_load_bytes"
	case largest.Role == events.RoleTool:
		what, fix = fmt.Sprintf("the result of %s (call %s)", text.Excerpt(largest.Name, 80), largest.CallID), "lower max_tool_output"
	case largest.Internal:
		what, fix = "the message with the tools' images", "have it view fewer at once"
	case largest.IsPrompt(), largest.Steering:
		what, fix = fmt.Sprintf("the user's prompt %q", text.Excerpt(largest.Text, 40)), "send less"
	}
	return what, size, fix
}
