package engine

import "encoding/json"

// mergePatch applies a JSON merge patch (RFC 7386). Numbers keep their digits.
func mergePatch(target, patch json.RawMessage) json.RawMessage {
	if len(patch) == 0 {
		return target
	}
	var changes, merged map[string]json.RawMessage
	if json.Unmarshal(patch, &changes) != nil || changes == nil {
		return patch
	}
	if json.Unmarshal(target, &merged) != nil || merged == nil {
		merged = map[string]json.RawMessage{}
	}
	for key, change := range changes {
		if string(change) == "null" {
			delete(merged, key)
		} else {
			merged[key] = mergePatch(merged[key], change)
		}
	}
	encoded, _ := json.Marshal(merged) // Every value was just parsed.
	return encoded
}
