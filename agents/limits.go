package agents

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// checkResult says why a tool's result cannot be kept.
func checkResult(result tools.Result) error {
	size := 0
	for _, a := range result.Attachments {
		size += len(a.Data)
	}
	switch {
	case size > events.MaxContent:
		return fmt.Errorf("its attachments have %d bytes and the limit is %d MiB", size, events.MaxContent>>20)
	case result.State == nil:
		return nil
	case text.TooDeep(result.State):
		return fmt.Errorf("its change to the session's state nests more than %d deep, which is the limit", text.MaxDepth)
	case !isObject(result.State):
		return errors.New("its change to the session's state is not a JSON object")
	}
	return nil
}

// withinState makes an error of a result whose patch is too much for the session's
// state. It is judged as it is appended, so that parallel calls cannot add up to more.
func (s *state) withinState(in callInput, past *events.View) callInput {
	if in.result == nil || in.result.State == nil {
		return in
	}
	if err := checkPatch(s.sessionState(past), in.result.State); err != nil {
		refused := *in.result
		refused.Status, refused.Output, refused.State, refused.Attachments = events.ToolError, "the tool ran, but "+err.Error(), nil, nil
		in.result = &refused
	}
	return in
}

// admitState returns nil unless the prompt's patch is too much for the session's state.
func (s *state) admitState(past *events.View) decision {
	switch {
	case s.started.State == nil:
		return nil
	case past == nil:
		return loadPast{}
	}
	if err := checkPatch(past.State, s.started.State); err != nil {
		return s.reject(err.Error())
	}
	return nil
}

// checkPatch lets any state shrink, so that one over the limit can be mended.
func checkPatch(state, patch json.RawMessage) error {
	if size := len(text.ApplyPatch(state, patch)); size > events.MaxState && size > len(state) {
		return fmt.Errorf("the session's state would have %d bytes and the limit is %d MiB, so it stays as it was; set keys to null to remove them",
			size, events.MaxState>>20)
	}
	return nil
}
