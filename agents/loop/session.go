package loop

import (
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// Turn is what an ended run adds to its session.
type Turn struct {
	Usage    events.Usage
	Messages []events.Message
	// Carried is how many of the messages come before the run's prompt, from its history.
	Carried int
	// InView is how many of the session's latest messages no compaction has hidden.
	InView int
	// Standing is the session as the run left it.
	Standing events.Standing
}

// TurnID names a run's turn. It is "" for a run that adds none: one that neither took a step nor had
// a hook's answer, or whose log has gaps. The time tells it from the turn of a run with the same id in a session that was erased.
func TurnID(s *State) string {
	answered := s.step.hooked != nil && s.step.hooked.Verdict == events.HookAnswered
	if s.step.number == 0 && !answered || s.HasGaps {
		return ""
	}
	return naming.Digest(s.First.Run, strconv.FormatInt(s.First.Time.UnixNano(), 10))
}

// NewTurn returns the turn of an ended run, given its session as it was before.
func NewTurn(s *State, history *events.View) Turn {
	ended := *s
	// A prompt that no model would take, or whose answer was refused, must not spoil every later request.
	answered := withoutLastSteering(s.transcript.messages)
	tooMuch := s.step.err != nil && (s.step.err.Source == events.SourceMemory || s.step.wasRefused())
	if tooMuch && s.step.response == nil {
		ended.transcript.messages = answered
	}
	if s.step.err != nil && len(answered) == 1 {
		ended.transcript.messages, ended.transcript.counted = nil, 0
		ended.Started.History, history = nil, withoutLast(history, len(s.Started.History))
		if tooMuch {
			ended.Started.Sections = nil
		}
	}
	if s.Started.Compact { // Its prompt is no part of the conversation.
		ended.transcript.messages = nil
	}
	last := len(s.transcript.messages) - 1
	if r := s.step.response; r != nil && r.Finish == events.FinishLength && s.transcript.messages[last].Role == events.RoleAssistant {
		ended.transcript.messages = slices.Clone(s.transcript.messages)
		ended.transcript.messages[last].Cut = true
	}
	all := conversationOf(&ended, history)
	turn := Turn{
		Usage: s.spent.usage, Messages: slices.Concat(ended.Started.History, ended.transcript.messages), Carried: len(ended.Started.History),
		InView: len(all.messages) - all.from, Standing: sessionAfter(&ended, history),
	}
	if s.Started.Replaces == "" {
		turn.Standing.Turns++
	}
	return turn
}

// withoutLast returns a copy of a view that lacks its last n messages.
func withoutLast(history *events.View, n int) *events.View {
	shorter := *history
	shorter.Messages = history.Messages[:max(len(history.Messages)-n, 0)]
	return &shorter
}

// sessionAfter is the session, but for its messages, as the run has left it so far.
func sessionAfter(s *State, history *events.View) events.Standing {
	now := events.Standing{
		Sections: sections(s, history), State: s.SessionState(history), Plan: s.changes.currentPlan(history), Files: s.changes.activeFiles(history),
		Recap: history.Recap, Tokens: s.transcript.tokens(history), Learned: s.transcript.learned(history), Turns: history.Turns,
	}
	if s.transcript.compacted != nil {
		now.Recap = s.transcript.compacted.Recap
	}
	return now
}

// sections is the session's sections of the system prompt, with the prompt's changes to them.
func sections(s *State, history *events.View) map[string]string {
	sections := map[string]string{}
	maps.Copy(sections, history.Sections)
	for name, section := range s.Started.Sections {
		if section == nil || *section == "" {
			delete(sections, name)
		} else {
			sections[name] = *section
		}
	}
	return sections
}

// sessionChanges is what a run's tools have done to its session.
type sessionChanges struct {
	// patches is the merge patches to the session's state, in order.
	patches []json.RawMessage
	// plan is nil unless the todo tool has replaced it.
	plan  []events.PlanItem
	files []events.FileUse
}

func (c *sessionChanges) addResult(result events.ToolResult) {
	if result.State != nil {
		c.patches = append(c.patches, result.State)
	}
	if result.Plan != nil {
		c.plan = result.Plan
	}
}

func (c *sessionChanges) currentPlan(history *events.View) []events.PlanItem {
	if c.plan != nil {
		return c.plan
	}
	return history.Plan
}

// maxActiveFiles is how many files a session remembers.
const maxActiveFiles = 50

// activeFiles returns the files that the session has read or written most recently.
func (c *sessionChanges) activeFiles(history *events.View) []string {
	files := slices.Clone(history.Files)
	for _, use := range c.files {
		files = slices.DeleteFunc(files, func(file string) bool { return file == use.Path || use.Gone && strings.HasPrefix(file, use.Path+"/") })
		if !use.Gone {
			files = append(files[max(len(files)+1-maxActiveFiles, 0):], use.Path)
		}
	}
	return files
}

// fileUses is what a call of a built-in tool did to files.
func (c call) fileUses() (uses []events.FileUse) {
	var args struct {
		Path, Destination string
		Edits             []struct{ Path string }
	}
	note := func(file string, gone bool) {
		if file != "" {
			uses = append(uses, events.FileUse{Path: text.Excerpt(path.Clean(file), 300), Gone: gone})
		}
	}
	fileTools := []string{"read_file", "write_file", "edit", "batch_edit", "view_image", "generate_image", "download_file", "copy", "rename", "rm"}
	if c.result.Status != events.ToolOK || c.dispatched == nil || !slices.Contains(fileTools, c.Name) {
		return nil
	}
	if err := json.Unmarshal(c.dispatched.Arguments, &args); err != nil {
		return nil
	}
	note(args.Path, c.Name == "rename" || c.Name == "rm")
	note(args.Destination, false)
	for _, edit := range args.Edits {
		note(edit.Path, false)
	}
	return uses
}

// LimitState turns a result into an error if its patch would make the session's state too large.
// Apply it before each [DecideCall], so that parallel calls cannot add up to more than the limit.
func LimitState(s *State, in CallInput, history *events.View) CallInput {
	if in.Result == nil || in.Result.State == nil {
		return in
	}
	if err := checkPatch(s.SessionState(history), in.Result.State); err != nil {
		refused := *in.Result
		refused.Status, refused.Output, refused.State, refused.Attachments = events.ToolError, "the tool ran, but "+err.Error(), nil, nil
		in.Result = &refused
	}
	return in
}

// checkPromptState returns nil unless the prompt's patch would make the session's state too large.
func checkPromptState(s *State, history *events.View) Decision {
	switch {
	case s.Started.State == nil:
		return nil
	case history == nil:
		return LoadHistory{}
	}
	if err := checkPatch(history.State, s.Started.State); err != nil {
		return rejectPrompt(s, err.Error())
	}
	return nil
}

// checkPatch lets any state shrink, so that one over the limit can be repaired.
func checkPatch(state, patch json.RawMessage) error {
	if size := len(text.ApplyPatch(state, patch)); size > events.MaxState && size > len(state) {
		return fmt.Errorf("the session's state would have %d bytes and the limit is %d MiB, so it stays as it was; set keys to null to remove them",
			size, events.MaxState>>20)
	}
	return nil
}
