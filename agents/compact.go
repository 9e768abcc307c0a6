package agents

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

const (
	defaultThreshold    = 0.8
	defaultKeepMessages = 5
	// hopelessAt is how many windows a request may fill and still be sent. Its size is only a guess.
	hopelessAt = 1.5
	// slack is how much of the conversation's room a compaction leaves free. With none,
	// each step would compact again, and miss the provider's cache.
	slack = 0.25
	// recappedSkills is how many loaded skills a recap names.
	recappedSkills = 10
)

func withDefaults(m events.Memory) events.Memory {
	m.Strategy, m.Threshold = cmp.Or(m.Strategy, events.Summarize), cmp.Or(m.Threshold, defaultThreshold)
	m.KeepMessages = cmp.Or(m.KeepMessages, defaultKeepMessages)
	return m
}

// current is the view as it is.
func (f frame) current() cut {
	lead, rest := f.lead(f.from), f.messages[f.from:]
	return cut{from: f.from, messages: len(lead) + len(rest), tokens: tokensOf(lead...) + tokensOf(rest...)}
}

func (f frame) canShrink() bool { return len(f.cuts()) > 0 }

func (f frame) tooMany(c cut) bool {
	return f.memory.MaxMessages > 0 && c.messages > f.memory.MaxMessages
}

// room is the most that a request may take, and leave the answer its share of the window.
func (f frame) room() int {
	return max(f.model.ContextWindow-f.model.MaxOutputTokens, f.model.ContextWindow/2)
}

// limit is the size at which to compact, given the part that no compaction removes.
// If that part is large the limit is past the threshold, or each step would need a summary.
func (f frame) limit(floor int) int {
	room := f.room()
	return min(max(int(f.memory.Threshold*float64(f.model.ContextWindow)), floor+min(floor, room-floor)/2), room)
}

// compaction returns what makes the request fit, or nil if it does or nothing can.
func (f frame) compaction(overflowed bool) decision {
	now, fixed := f.current(), tokensBefore(f.fixed)
	guessed := fixed + tokensInRecap(f.standing.Recap) + now.tokens
	size, floor := max(guessed, f.standing.Tokens), fixed+tokensOf(f.lead(len(f.messages)-1)...)
	// What the provider counted shows how low the guesses are.
	low := min(float64(size)/float64(guessed), 2)
	limit := f.limit(int(low * float64(floor)))
	if !overflowed && size <= limit && !f.tooMany(now) {
		return nil
	}
	cuts := f.cuts()
	if len(cuts) == 0 {
		return nil
	}

	readable := int(float64(min(f.model.ContextWindow*2/3, f.room()*5/6)) / low)
	if limit = int(float64(limit) / low); overflowed { // The window is smaller than it was said to be, or the guess was low.
		limit = min(limit, guessed/2)
		readable = min(readable/2, limit)
	}
	free, recap := max(limit-floor, 0), f.compacted(cuts[len(cuts)-1]).Recap
	summary := min(max(free/4, shortestSummary), f.model.ContextWindow/6, longestSummary)
	if f.memory.Strategy != events.Trim {
		recap.Summary, fixed = "", fixed+summary
	}
	fixed += tokensInRecap(recap)
	chosen := f.choose(cuts, func(c cut) bool { return fixed+c.tokens <= limit-int(slack*float64(free)) && !f.tooMany(c) })
	if f.memory.Strategy == events.Trim {
		return write{f.compacted(cuts[chosen])}
	}
	return f.summaryCall(cuts[:chosen+1], readable, summary)
}

func tokensInRecap(recap events.Recap) int {
	return tokensBefore(providers.Request{System: recapParts(recap)})
}

// choose returns the index of the strategy's cut, or of the first after it that fits.
func (f frame) choose(cuts []cut, fits func(cut) bool) int {
	first, last := 0, len(cuts)-1
	switch f.memory.Strategy {
	case events.Handoff:
		return last
	case events.Summarize:
		keep := min(f.memory.KeepMessages, cmp.Or(f.memory.MaxMessages/2, f.memory.KeepMessages))
		for first < last && len(f.messages)-cuts[first+1].from >= keep {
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
	recap := events.Recap{Summary: f.standing.Recap.Summary, Files: f.standing.Files, Plan: f.standing.Plan, Skills: f.skillsBefore(c)}
	return events.ContextCompacted{Strategy: f.memory.Strategy, Recap: recap, Kept: len(f.messages) - c.from}
}

// skillsBefore returns the latest skills that the model has loaded before a cut.
func (f frame) skillsBefore(c cut) []string {
	ids, asked := slices.Clone(f.standing.Recap.Skills), map[string]string{}
	for _, m := range f.messages[f.from:c.from] {
		for _, call := range m.ToolCalls {
			var args struct{ ID string }
			if call.Name == skills.LoadToolName && json.Unmarshal(call.Arguments, &args) == nil {
				asked[call.CallID] = text.Excerpt(args.ID, 80)
			}
		}
		if id := asked[m.CallID]; m.Name == skills.LoadToolName && !m.Failed && id != "" {
			ids = append(slices.DeleteFunc(ids, func(earlier string) bool { return earlier == id }), id)
		}
	}
	return ids[max(len(ids)-recappedSkills, 0):]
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
	case largest.Role == events.RoleTool && largest.Name == skills.LoadToolName:
		what, fix = fmt.Sprintf("the result of %s (call %s)", largest.Name, largest.CallID), "lower skills.max_load_bytes"
	case largest.Role == events.RoleTool:
		what, fix = fmt.Sprintf("the result of %s (call %s)", text.Excerpt(largest.Name, 80), largest.CallID), "lower max_tool_output"
	case largest.Internal:
		what, fix = "the message with the tools' images", "have it view fewer at once"
	case largest.IsPrompt():
		what, fix = fmt.Sprintf("the user's prompt %q", text.Excerpt(largest.Text, 40)), "send less"
	}
	return &events.Error{Source: events.SourceMemory, Message: fmt.Sprintf(
		"%s is too large, at about %d tokens: with nothing left to compact the request has about %d, and the window of %s is %d; %s, or use a model with a larger context_window",
		what, size, fixed+least.tokens, f.model.Name(), f.model.ContextWindow, fix)}
}
