package engine

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/kv"
	"github.com/keel-agents/keel/providers"
)

// past is a session as it stood before a run.
type past struct {
	messages []events.Message
	sections map[string]string
	state    json.RawMessage
	plan     []events.PlanItem
}

func (p *past) add(turn kv.Turn) {
	p.messages, p.sections, p.state, p.plan = append(p.messages, turn.Messages...), turn.Sections, turn.State, turn.Plan
}

// request assembles what a model is sent. It only grows at its end from step to
// step, so that providers' caches hit.
func (s *state) request(agent *pinned, model events.ModelSpec, before *past) providers.Request {
	req := providers.Request{
		System:       slices.Clone(agent.System),
		Messages:     slices.Concat(before.messages, s.messages),
		Tools:        s.tools(agent),
		OutputSchema: s.outputSchema(agent),
		CacheKey:     events.Digest(s.first.Agent, s.first.Session),
	}
	sections := s.sections(before)
	for _, name := range slices.Sorted(maps.Keys(sections)) {
		req.System = append(req.System, sections[name])
	}
	req.System = append(req.System, s.skills.system()...)
	if req.OutputSchema != nil {
		req.System = append(req.System,
			"Give your final answer as one JSON value and nothing else. It must be valid against this JSON Schema:\n"+string(req.OutputSchema))
	}
	for i, m := range req.Messages {
		// A user's image goes to any model that might take it. A tool's is not worth a refusal.
		if isBlind(model) || m.Internal && !sees(model) {
			req.Messages[i] = withoutImages(m)
		}
	}
	return req
}

func (s *state) sections(before *past) map[string]string {
	sections := map[string]string{}
	maps.Copy(sections, before.sections)
	for name, section := range s.started.Sections {
		if section == nil || *section == "" {
			delete(sections, name)
		} else {
			sections[name] = *section
		}
	}
	return sections
}

func (s *state) sessionState(before *past) json.RawMessage {
	merged := mergePatch(before.state, s.started.State)
	for _, patch := range s.patches {
		merged = mergePatch(merged, patch)
	}
	return merged
}

func (s *state) plan(before *past) []events.PlanItem {
	if s.newPlan != nil {
		return s.newPlan
	}
	return before.plan
}

// turn is what an ended run adds to its session.
func (s *state) turn(before *past) kv.Turn {
	turn := kv.Turn{
		Run: s.first.Run, Status: s.ended.Status, Messages: s.messages, Usage: s.usage,
		Started: s.first.Time, Ended: s.last.Time, Sections: s.sections(before), State: s.sessionState(before), Plan: s.plan(before),
	}
	// A prompt that no model would take must not spoil every later request.
	if s.step.number == 1 && s.step.err != nil {
		turn.Messages = nil
	}
	return turn
}

func isBlind(model events.ModelSpec) bool { return model.Vision != nil && !*model.Vision }

func sees(model events.ModelSpec) bool { return model.Vision != nil && *model.Vision }

func isImage(a events.Attachment) bool { return strings.HasPrefix(a.MediaType, "image/") }

// withoutImages lets a session that has images go on with a model that takes none.
func withoutImages(m events.Message) events.Message {
	if slices.ContainsFunc(m.Attachments, isImage) {
		m.Attachments = slices.DeleteFunc(slices.Clone(m.Attachments), isImage)
		m.Text += "\n[An image was attached here, which you cannot see.]"
	}
	return m
}
