package wire

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
)

// Origin identifies one model of one service.
type Origin string

// Origin returns the identity of a model of the service.
func (s *Service) Origin(model string) Origin {
	return Origin(s.protocol + ":" + naming.Digest(s.base.Scheme, s.base.Host, s.base.Path, model))
}

// sealed is the data of an [events.Opaque].
type sealed[T any] struct {
	// Of ties the state to its answer, so that it cannot undo an edit.
	Of    string `json:"of"`
	State T      `json:"state"`
}

func fingerprint(m events.Message) string {
	return naming.Digest(m.Text, strconv.Itoa(len(m.ToolCalls)))
}

// Seal returns the state that must go back with a response.
func Seal[T any](origin Origin, res events.LLMResponse, state T) *events.Opaque {
	return &events.Opaque{Origin: string(origin), Data: JSON(sealed[T]{fingerprint(res.Message()), state})}
}

// Unseal returns a message's state, unless it has none, another origin made it,
// or the message's text or number of calls has changed since.
func Unseal[T any](origin Origin, m events.Message) (state T, ok bool) {
	var data sealed[T]
	if m.Opaque == nil || m.Opaque.Origin != string(origin) ||
		json.Unmarshal(m.Opaque.Data, &data) != nil || data.Of != fingerprint(m) {
		return state, false
	}
	return data.State, true
}

var staleState = regexp.MustCompile(`(?i)encrypted.content|thought.signature|signature.*thinking|thinking.*signature|item .*reasoning.* without its required`)

// Forgetting calls generate, and calls it again without the model's opaque state
// if the service disowns that, as it does after a change of account. The session
// could never go on otherwise.
func (s *Service) Forgetting(ctx context.Context, req providers.Request, generate providers.Func) (events.LLMResponse, error) {
	res, err := generate(ctx, req)
	failure, ok := errors.AsType[*providers.Error](err)
	wentBack := func(m events.Message) bool {
		_, own := Unseal[json.RawMessage](s.Origin(req.Model), m)
		return own
	}
	if !ok || failure.Status != http.StatusBadRequest || !staleState.MatchString(failure.Message) ||
		!slices.ContainsFunc(req.Messages, wentBack) {
		return res, err
	}
	req.Messages = slices.Clone(req.Messages)
	for i := range req.Messages {
		req.Messages[i].Opaque = nil
	}
	return generate(ctx, req)
}
