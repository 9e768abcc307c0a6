package engine

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// checkResult says why a tool's result cannot be kept, given the session's state.
func checkResult(result tools.Result, state json.RawMessage) error {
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
	return checkPatch(state, result.State)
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
	if size := len(mergePatch(state, patch)); size > events.MaxState && size > len(state) {
		return fmt.Errorf("the session's state would have %d bytes and the limit is %d MiB, so it stays as it was; set keys to null to remove them",
			size, events.MaxState>>20)
	}
	return nil
}
