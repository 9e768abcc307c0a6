package loop

import (
	"slices"

	"github.com/keel-agents/keel/events"
)

// lesson is the repairs that led to an answer from one model, after a number of the run's messages.
type lesson struct {
	model          string
	window, tokens int
	plain          bool
	messages       int
}

// lessons returns the repairs that helped a step which has just been answered.
func (st *step) lessons(messages int) []lesson {
	var lessons []lesson
	for i, f := range st.failures {
		failedLater := slices.ContainsFunc(st.failures[i+1:], func(later failure) bool {
			return later.Model == f.Model && (later.Repair != nil || f.Model != st.model)
		})
		if isRepaired(f.Failure) && !failedLater {
			tried := st.repairsOf(f.Model)
			lessons = append(lessons, lesson{model: f.Model, window: f.Repair.Window, tokens: tried.tokens, plain: tried.plain, messages: messages})
		}
	}
	return lessons
}

// maxLearned is how many models a session remembers repairs for.
const maxLearned = 8

// learned returns what the session had learned before the run, with the run's own lessons.
func (t *transcript) learned(history *events.View) []events.Learned {
	all := slices.Clone(history.Learned)
	for i, l := range all {
		if l.Intact != nil {
			all[i].Intact = new(*l.Intact + len(t.messages))
		}
	}
	for _, lesson := range t.lessons {
		l := learnedFor(all, lesson.model, lesson.window)
		if lesson.tokens > 0 {
			l.Tokens = lesson.tokens
		}
		switch {
		case lesson.plain && lesson.messages == 1: // The prompt was accepted whole.
			l.Intact = new(len(t.messages))
		case lesson.plain:
			l.Intact = new(len(t.messages) - lesson.messages)
		}
		if l.Tokens > 0 || l.Intact != nil {
			all = append(slices.DeleteFunc(all, func(old events.Learned) bool { return old.Model == l.Model }), l)
		}
	}
	return all[max(len(all)-maxLearned, 0):]
}

// learnedFor returns an entry with nothing learned if none is for that model and window.
func learnedFor(all []events.Learned, model string, window int) events.Learned {
	for _, l := range all {
		if l.Model == model && l.Window == window {
			return l
		}
	}
	return events.Learned{Model: model, Window: window}
}
