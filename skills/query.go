package skills

// Query selects the skills that meet all of its set fields, in any letter case.
type Query struct {
	// Text is words, any of which may be in the id, description, tags, category or patterns.
	Text     string `json:"text,omitempty"`
	Tag      string `json:"tag,omitempty"`
	Category string `json:"category,omitempty"`
	// Intent is a prompt that holds one of the skill's patterns, or is a part of one.
	Intent  string      `json:"intent,omitempty"`
	Trigger TriggerType `json:"trigger,omitempty"`
}
