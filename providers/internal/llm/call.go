package llm

import (
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
)

// Call is a provider's Generate, given send, which makes one request in its protocol.
//
// It gives tools and parameters names that the service takes, and restores them in the
// answer. If the service refuses the request in a way that a workaround cures, it sends it
// again: the session could never go on otherwise. An empty answer is an error.
func (s *Service) Call(ctx context.Context, req providers.Request, send providers.Func) (events.LLMResponse, error) {
	c := call{service: s, send: send, adjusted: s.quirksOf(req.Model)}
	ctx = withOnResponse(ctx, req.OnResponse)
	res, err := c.untilAccepted(ctx, req)
	if err == nil && isEmpty(res) && res.Text == "" && followsTools(req.Messages) {
		// A model that said all before its call may rightly add nothing, and would do the
		// same on every retry. Asked, it answers.
		empty := res
		req.Messages = append(slices.Clip(req.Messages), events.Message{Role: events.RoleUser, Internal: true, Text: askForAnswer})
		res, err = c.untilAccepted(ctx, req)
		res.Usage, res.Reasoning = res.Usage.Plus(empty.Usage), empty.Reasoning+res.Reasoning
	}
	if err == nil && isEmpty(res) {
		partial := events.LLMResponse{Text: res.Text, Reasoning: res.Reasoning, Usage: res.Usage}
		return partial, Incomplete("the model stopped without an answer (ask again in other words, or give the agent a fallback)")
	}
	return res, err
}

const askForAnswer = "Your last turn was empty. Go on with the task or, if it is done, give your answer."

// isEmpty reports whether an answer claims to be finished, and has at most reasoning.
func isEmpty(res events.LLMResponse) bool {
	return res.Finish == events.FinishStop && Silent(res.Message())
}

// followsTools reports whether the latest messages are tools' results, or their images.
func followsTools(messages []events.Message) bool {
	for _, m := range slices.Backward(messages) {
		if !m.Internal {
			return m.Role == events.RoleTool
		}
	}
	return false
}

// quirk is a set of adjustments to a request.
type quirk uint

const (
	// withoutState is for a service that rejects the model's own opaque state, as after a change of account.
	withoutState quirk = 1 << iota
	// shortIDs is for Mistral's models, which take only call ids of nine letters and digits.
	shortIDs
	// plainParameters is for Claude, which takes few characters in a parameter's name, and for Gemini.
	plainParameters
	// withoutSystem is for a chat template that has no system role.
	withoutSystem
	// fewImages and withoutImages are for a server whose limits on images are not known.
	fewImages
	withoutImages

	// lasting is the quirks that belong to a model, and not to one history.
	lasting = shortIDs | plainParameters | withoutSystem
)

// workarounds has the words of a refusal that each quirk may cure, in the order to try them.
var workarounds = []struct {
	quirk
	symptom *regexp.Regexp
}{
	{withoutState, regexp.MustCompile(`(?i)encrypted.content|thought.signature|signature.*thinking|thinking.*signature|item .*reasoning.* without its required`)},
	{shortIDs, regexp.MustCompile(`(?i)call.id.*\b(9|nine)\b`)},
	{plainParameters, regexp.MustCompile(`(?i)property (keys?|names?).*(pattern|invalid|must)`)},
	{withoutSystem, regexp.MustCompile(`(?i)system (role|messages?|prompts?|instructions?) (is |are )?not (supported|allowed|enabled)|developer instruction is not enabled|only user and assistant roles`)},
	{fewImages, aboutImages},
	{withoutImages, aboutImages},
}

var (
	aboutImages  = regexp.MustCompile(`(?i)image|vision|multi.?modal|mmproj|content.* (be a|valid|expected) string`)
	mistralModel = regexp.MustCompile(`(?i)(mi[sx]|minis|magis|codes|devs|pix|vox)tral`)
	pickyModel   = regexp.MustCompile(`(?i)claude|gemini`)
)

// quirksOf returns those that a model's name or service implies, or that an earlier call found.
func (s *Service) quirksOf(model string) quirk {
	q, _ := s.quirks.Get(model)
	if s.IsMistral(model) {
		q |= shortIDs
	}
	if s.protocol == "anthropic" || s.protocol == "gemini" || pickyModel.MatchString(model) {
		q |= plainParameters
	}
	return q
}

// IsMistral reports whether a model is known to be one of Mistral's.
func (s *Service) IsMistral(model string) bool {
	return s.At("mistral.ai") || mistralModel.MatchString(model)
}

// call is the state of one [Service.Call].
type call struct {
	service  *Service
	send     providers.Func
	adjusted quirk
}

// untilAccepted sends a request, and again with each workaround that its refusals call for.
func (c *call) untilAccepted(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	calling := false
	if onDelta := req.OnDelta; onDelta != nil {
		req.OnDelta = func(d providers.Delta) {
			calling = calling || d.ToolCall != nil
			onDelta(d)
		}
	}
	for {
		res, err := c.once(ctx, req)
		if err == nil {
			c.service.quirks.Add(req.Model, c.adjusted&lasting)
			return res, nil
		}
		failure, ok := errors.AsType[*providers.Error](err)
		if ok {
			checkQuota(failure, req)
		}
		// A second answer must not be added to one that has begun to stream.
		if !ok || !failure.Repairable || res.Text+res.Reasoning != "" || calling {
			return res, err
		}
		next := c.workaround(req, failure.Message)
		if next == 0 {
			return res, err
		}
		c.adjusted |= next
	}
}

// workaround returns an untried quirk that fits a refusal and would change the request, or 0.
func (c *call) workaround(req providers.Request, refusal string) quirk {
	for _, w := range workarounds {
		if c.adjusted&w.quirk == 0 && w.symptom.MatchString(refusal) && c.changes(w.quirk, req) {
			return w.quirk
		}
	}
	return 0
}

func (c *call) changes(q quirk, req providers.Request) bool {
	switch q {
	case withoutState:
		return slices.ContainsFunc(req.Messages, func(m events.Message) bool {
			_, own := LoadState[json.RawMessage](c.service.Origin(req.Model), m)
			return own
		})
	case fewImages:
		return countImages(expendable(req.Messages)) > keptImages
	case withoutImages:
		return countImages(expendable(req.Messages)) > 0
	}
	return true
}

func (c *call) once(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	req.Messages = slices.Clone(req.Messages)
	if c.adjusted&withoutState != 0 {
		for i := range req.Messages {
			req.Messages[i].Opaque = nil
		}
	}
	if c.adjusted&shortIDs != 0 {
		shortenIDs(req.Messages)
	}
	switch {
	case c.adjusted&withoutImages != 0:
		dropImages(expendable(req.Messages), 0)
	case c.adjusted&fewImages != 0:
		dropImages(expendable(req.Messages), keptImages)
	}
	if c.adjusted&withoutSystem != 0 && len(req.System) > 0 {
		if len(req.Messages) == 0 || req.Messages[0].Role != events.RoleUser {
			req.Messages = slices.Insert(req.Messages, 0, events.Message{Role: events.RoleUser})
		}
		req.Messages[0].Text = paragraphs(strings.Join(req.System, "\n\n"), req.Messages[0].Text)
		req.System = nil
	}
	names := renameTools(req.Tools, c.adjusted&plainParameters != 0)
	res, err := c.send(ctx, names.apply(req))
	names.restore(res.ToolCalls)
	return res, err
}

var shortID = regexp.MustCompile(`^[a-zA-Z0-9]{9}$`)

// shortenIDs gives each call, and its result, a unique id of nine letters and digits.
func shortenIDs(messages []events.Message) {
	used, renamed := map[string]bool{}, map[string]string{}
	for i := range messages {
		m := &messages[i]
		m.CallID, m.ToolCalls = renamed[m.CallID], slices.Clone(m.ToolCalls)
		for j, made := range m.ToolCalls {
			id := made.CallID
			for !shortID.MatchString(id) || used[id] {
				id = naming.Digest(id, strconv.Itoa(len(used)))[:9]
			}
			used[id], renamed[made.CallID], m.ToolCalls[j].CallID = true, id, id
		}
	}
}

// keptImages is how many of the latest images [fewImages] keeps.
const keptImages = 4

// expendable returns the messages whose images may be left out: all but a new prompt,
// whose sender should rather hear that its image was refused.
func expendable(messages []events.Message) []events.Message {
	if last := len(messages) - 1; last >= 0 && messages[last].IsPrompt() {
		return messages[:last]
	}
	return messages
}

// dropImages puts a note in place of all but the latest images.
func dropImages(messages []events.Message, keep int) {
	drop := countImages(messages) - keep
	for i, m := range messages {
		messages[i].Attachments = nil
		for _, a := range m.Attachments {
			if drop <= 0 || !isPicture(mediaType(a)) {
				messages[i].Attachments = append(messages[i].Attachments, a)
				continue
			}
			drop--
			messages[i].Text = paragraphs(messages[i].Text, imageNote(a, "the service refused it"))
		}
	}
}
