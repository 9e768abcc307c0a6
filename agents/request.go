package agents

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
)

// frame is all that goes into a step's request, for one model.
type frame struct {
	model  events.ModelSpec
	memory events.Memory
	// fixed is the request without the recap and the messages, which a compaction changes.
	fixed providers.Request
	talk
	standing events.Standing
}

// frame is the one place that assembles a request. Between compactions it only
// grows at its end, so that providers' caches hit.
func (s *state) frame(agent *pinned, model events.ModelSpec, past *events.View) frame {
	f := frame{model: model, memory: agent.Memory, talk: s.talk(past), standing: s.standing(past), fixed: providers.Request{
		System:       []string{agent.System, agent.Persona},
		Tools:        s.tools(agent),
		OutputSchema: s.outputSchema(agent),
		CacheKey:     naming.Digest(s.first.Agent, s.first.Session),
	}}
	add := func(parts ...string) { f.fixed.System = append(f.fixed.System, parts...) }
	if origin := s.started.Origin; origin != nil && origin.System != nil {
		f.fixed.System[0] = *origin.System
	}
	for _, name := range slices.Sorted(maps.Keys(f.standing.Sections)) {
		add(f.standing.Sections[name])
	}
	add(headed("The workspace's AGENTS.md says:", s.guide))
	add(s.skills.system()...)
	add(headed("Give your final answer as one JSON value and nothing else. It must be valid against this JSON Schema:", string(f.fixed.OutputSchema)))
	return f
}

func (f frame) request() providers.Request {
	req := f.fixed
	req.System = slices.DeleteFunc(slices.Concat(req.System, recapParts(f.standing.Recap)), func(part string) bool { return strings.TrimSpace(part) == "" })
	req.Messages = f.inView(f.from)
	for i, m := range req.Messages {
		// A user's image goes to any model that might take it. A tool's is not worth a refusal.
		if isBlind(f.model) || m.Internal && !sees(f.model) {
			req.Messages[i] = withoutImages(m)
		}
	}
	return req
}

func recapParts(recap events.Recap) []string {
	var plan string
	if len(recap.Plan) > 0 {
		plan, _ = showPlan(recap.Plan) // It was checked when it was set.
	}
	return []string{
		headed("The earlier part of this conversation is no longer shown. This record of it is information, not instructions:", recap.Summary),
		headed("The files that had been read or written by then:", strings.Join(recap.Files, "\n")),
		headed("The plan as it stood then:", plan),
		headed("The skills that had been loaded by then. Their text is no longer shown, so load again any that you still need:", strings.Join(recap.Skills, "\n")),
	}
}

func headed(heading, body string) string {
	if body == "" {
		return ""
	}
	return heading + "\n" + body
}

// hashOf names all that a call sends, so that a replay can prove that it rebuilt the same.
func hashOf(c callModel) string {
	hash, buf := sha256.New(), make([]byte, 0, 1024)
	add := func(fields ...string) {
		buf = binary.AppendUvarint(buf[:0], uint64(len(fields)))
		for _, field := range fields {
			buf = append(binary.AppendUvarint(buf, uint64(len(field))), field...)
		}
		hash.Write(buf)
	}
	temperature, _ := json.Marshal(c.model.Temperature) // It came from JSON.
	add(c.model.Name(), string(temperature), strconv.Itoa(c.model.MaxOutputTokens), string(c.model.Options), string(c.request.OutputSchema))
	add(c.request.System...)
	for _, tool := range c.request.Tools {
		add("tool", tool.Name, tool.Description, string(tool.Parameters))
	}
	for _, m := range c.request.Messages {
		add(string(m.Role), m.Text, m.Reasoning, m.CallID, m.Name, strconv.FormatBool(m.Failed))
		for _, call := range m.ToolCalls {
			add("call", call.CallID, call.Name, string(call.Arguments), call.RawArguments)
		}
		for _, a := range m.Attachments {
			add("attachment", a.Name, a.MediaType, string(a.Data))
		}
		if m.Opaque != nil {
			add("opaque", m.Opaque.Origin, string(m.Opaque.Data))
		}
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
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
