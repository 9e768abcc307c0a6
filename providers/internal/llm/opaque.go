package llm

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

// Origin identifies one model of one service. Signed or encrypted reasoning goes
// back only to the origin that made it.
type Origin string

// Origin returns the identity of a model of the service.
func (s *Service) Origin(model string) Origin {
	return Origin(s.protocol + ":" + naming.Digest(s.base.Scheme, s.base.Host, s.base.Path, model))
}

// savedState is the data of an [events.Opaque].
type savedState[T any] struct {
	// Of is the fingerprint of the answer. If a hook or a fork edits the answer, the
	// state is not sent, since it would bring the old text back.
	Of    string `json:"of"`
	State T      `json:"state"`
}

func fingerprint(m events.Message) string {
	return naming.Digest(m.Text, strconv.Itoa(len(m.ToolCalls)))
}

// SaveState wraps the state that must go back with a response, for storing with it.
func SaveState[T any](origin Origin, res events.LLMResponse, state T) *events.Opaque {
	return &events.Opaque{Origin: string(origin), Data: JSON(savedState[T]{fingerprint(res.Message()), state})}
}

// LoadState returns a message's state, unless it has none, another origin made it,
// or the message's text or number of calls has changed since.
func LoadState[T any](origin Origin, m events.Message) (state T, ok bool) {
	if m.Opaque == nil || m.Opaque.Origin != string(origin) {
		return state, false
	}
	var data savedState[T]
	err := json.Unmarshal(m.Opaque.Data, &data)
	if err != nil || data.Of != fingerprint(m) {
		return state, false
	}
	return data.State, true
}

var staleState = regexp.MustCompile(`(?i)encrypted.content|thought.signature|signature.*thinking|thinking.*signature|item .*reasoning.* without its required`)

// RetryWithoutState calls generate. If the service rejects the model's opaque
// state, as it does after a change of account, it calls generate once more without
// that state. The session could never go on otherwise.
func (s *Service) RetryWithoutState(ctx context.Context, req providers.Request, generate providers.Func) (events.LLMResponse, error) {
	res, err := generate(ctx, req)
	failure, ok := errors.AsType[*providers.Error](err)
	hasOwnState := func(m events.Message) bool {
		_, own := LoadState[json.RawMessage](s.Origin(req.Model), m)
		return own
	}
	if !ok || failure.Status != http.StatusBadRequest || !staleState.MatchString(failure.Message) ||
		!slices.ContainsFunc(req.Messages, hasOwnState) {
		return res, err
	}
	req.Messages = slices.Clone(req.Messages)
	for i := range req.Messages {
		req.Messages[i].Opaque = nil
	}
	return generate(ctx, req)
}
