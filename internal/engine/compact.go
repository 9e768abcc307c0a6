package engine

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

const (
	defaultThreshold    = 0.8
	defaultKeepMessages = 5
	// hopelessAt is how many windows a request may fill and still be sent. Its size is only a guess.
	hopelessAt = 1.5
	// trimTo leaves room after a trim, or each step would trim again and miss the provider's cache.
	trimTo = 0.75
)

func withDefaults(m events.Memory) events.Memory {
	m.Strategy, m.Threshold = cmp.Or(m.Strategy, events.Summarize), cmp.Or(m.Threshold, defaultThreshold)
	m.KeepMessages = cmp.Or(m.KeepMessages, defaultKeepMessages)
	return m
}

// overhead is the size of all but the messages.
func (f frame) overhead() int {
	return tokensBefore(f.fixed) + tokensBefore(providers.Request{System: recapParts(f.standing.Recap)})
}

// current is the view as it is.
func (f frame) current() cut {
	lead, rest := f.lead(f.from), f.messages[f.from:]
	return cut{from: f.from, messages: len(lead) + len(rest), tokens: tokensOf(lead...) + tokensOf(rest...)}
}

func (f frame) canShrink() bool { return len(f.cuts()) > 0 }

// limit is the size at which to compact. It leaves room for the answer.
func (f frame) limit() int {
	window := f.model.ContextWindow
	return min(int(f.memory.Threshold*float64(window)), max(window-f.model.MaxOutputTokens, window/2))
}

// compaction returns what makes the request fit, or nil if it does or nothing can.
func (f frame) compaction(overflowed bool) decision {
	now, overhead := f.current(), f.overhead()
	guessed := overhead + now.tokens
	size, window, limit := max(guessed, f.standing.Tokens), f.model.ContextWindow, f.limit()
	tooMany := func(c cut) bool { return f.memory.MaxMessages > 0 && c.messages > f.memory.MaxMessages }
	switch {
	case overflowed: // The window is smaller than it was said to be, or the guess was low.
		window = min(window, guessed)
		limit = window / 2
	case size <= limit && !tooMany(now):
		return nil
	default:
		// What the provider counted shows how low the guesses are.
		low := min(float64(size)/float64(guessed), 2)
		if f.memory.Strategy == events.Trim && size > limit {
			limit = int(trimTo * float64(limit))
		}
		window, limit = int(float64(window)/low), int(float64(limit)/low)
	}
	cuts := f.cuts()
	if len(cuts) == 0 {
		return nil
	}
	chosen := f.choose(cuts, func(c cut) bool { return overhead+c.tokens <= limit && !tooMany(c) })
	if f.memory.Strategy == events.Trim {
		return write{f.compacted(cuts[chosen])}
	}
	return f.summaryCall(cuts[:chosen+1], window)
}

// choose returns the index of the strategy's cut, or of the first after it that fits.
func (f frame) choose(cuts []cut, fits func(cut) bool) int {
	first, last := 0, len(cuts)-1
	switch f.memory.Strategy {
	case events.Handoff:
		return last
	case events.Summarize:
		for first < last && len(f.messages)-cuts[first+1].from >= f.memory.KeepMessages {
			first++
		}
	case events.Trim:
		// Whole turns go before any step of the run under way does.
		if i := slices.IndexFunc(cuts, func(c cut) bool { return f.messages[c.from].IsPrompt() && fits(c) }); i >= 0 {
			return i
		}
		for i, c := range cuts {
			if f.messages[c.from].IsPrompt() {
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
func (f frame) compacted(c cut) events.ContextCompacted {
	recap := events.Recap{Summary: f.standing.Recap.Summary, Files: f.standing.Files, Plan: f.standing.Plan}
	return events.ContextCompacted{Strategy: f.memory.Strategy, Recap: recap, Kept: len(f.messages) - c.from}
}

// hopeless returns the error for a request that is far too large, whatever is compacted.
func (f frame) hopeless() *events.Error {
	bound, fixed, least := int(hopelessAt*float64(f.model.ContextWindow)), tokensBefore(f.fixed), f.current()
	if fixed+least.tokens <= bound {
		return nil
	}
	if cuts := f.cuts(); len(cuts) > 0 {
		least = cuts[len(cuts)-1]
	}
	if fixed+least.tokens <= bound {
		return nil
	}
	largest := slices.MaxFunc(f.inView(least.from), func(a, b events.Message) int { return tokensOf(a) - tokensOf(b) })
	what, size, fix := "the model's own last message", tokensOf(largest), "lower its max_output_tokens"
	switch {
	case fixed > size:
		what, size, fix = "the system prompt with the tools' definitions", fixed, "give the agent fewer tools or a shorter prompt"
	case largest.Role == events.RoleTool:
		what, fix = fmt.Sprintf("the result of %s (call %s)", text.Line(largest.Name, 80), largest.CallID), "lower max_tool_output"
	case largest.Internal:
		what, fix = "the message with the tools' images", "have it view fewer at once"
	case largest.IsPrompt():
		what, fix = fmt.Sprintf("the user's prompt %q", text.Line(largest.Text, 40)), "send less"
	}
	return &events.Error{Source: events.SourceMemory, Message: fmt.Sprintf(
		"%s is too large, at about %d tokens: with nothing left to compact the request has about %d, and the window of %s is %d; %s, or use a model with a larger context_window",
		what, size, fixed+least.tokens, f.model.Name(), f.model.ContextWindow, fix)}
}
