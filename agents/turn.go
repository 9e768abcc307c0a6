package agents

import (
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// activeFiles is how many files a session remembers.
const activeFiles = 50

// standing is the session as the run has left it so far.
func (s *state) standing(past *events.View) events.Standing {
	now := events.Standing{
		Sections: s.sections(past), State: s.sessionState(past), Plan: s.plan(past), Files: s.activeFiles(past),
		Recap: past.Recap, Tokens: s.countedTokens(past), Turns: past.Turns,
	}
	if s.memory.compacted != nil {
		now.Recap = s.memory.compacted.Recap
	}
	return now
}

func (s *state) sections(past *events.View) map[string]string {
	sections := map[string]string{}
	maps.Copy(sections, past.Sections)
	for name, section := range s.started.Sections {
		if section == nil || *section == "" {
			delete(sections, name)
		} else {
			sections[name] = *section
		}
	}
	return sections
}

func (s *state) sessionState(past *events.View) json.RawMessage {
	merged := text.ApplyPatch(past.State, s.started.State)
	for _, patch := range s.patches {
		merged = text.ApplyPatch(merged, patch)
	}
	return merged
}

func (s *state) plan(past *events.View) []events.PlanItem {
	if s.newPlan != nil {
		return s.newPlan
	}
	return past.Plan
}

func (s *state) activeFiles(past *events.View) []string {
	files := slices.Clone(past.Files)
	for _, use := range s.files {
		files = slices.DeleteFunc(files, func(file string) bool { return file == use.Path || use.Gone && strings.HasPrefix(file, use.Path+"/") })
		if !use.Gone {
			files = append(files[max(len(files)+1-activeFiles, 0):], use.Path)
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
	if c.result.Status != events.ToolOK || c.release == nil || !slices.Contains(fileTools, c.Name) || json.Unmarshal(c.release.Arguments, &args) != nil {
		return nil
	}
	note(args.Path, c.Name == "rename" || c.Name == "rm")
	note(args.Destination, false)
	for _, edit := range args.Edits {
		note(edit.Path, false)
	}
	return uses
}

// turnID names the run's turn, or is "" if it adds none. The time tells it from
// the turn of a run with the same id in a session that was erased.
func (s *state) turnID() string {
	if s.step.number == 0 || s.gapped {
		return ""
	}
	return naming.Digest(s.first.Run, strconv.FormatInt(s.first.Time.UnixNano(), 10))
}

// turn is what an ended run adds to its session.
func (s *state) turn(past *events.View) kv.Turn {
	ended := *s
	// A prompt that no model would take must not spoil every later request.
	if s.step.err != nil && len(s.messages) == 1 {
		ended.messages = nil
	}
	talk := ended.talk(past)
	turn := kv.Turn{
		ID: s.turnID(), After: s.started.After, Replaces: s.started.Replaces,
		Run: s.first.Run, Status: s.ended.Status, Input: s.started.Input, Output: s.ended.Output,
		Usage: s.usage, Started: s.first.Time, Ended: s.last.Time, Spec: s.spec,
		Messages: ended.messages, InView: len(talk.messages) - talk.from, Standing: ended.standing(past),
	}
	if s.started.Replaces == "" {
		turn.Standing.Turns++
	}
	return turn
}
