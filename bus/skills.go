package bus

// The subjects on which a runtime says what skills it has.
const (
	// ListSkillsSubject takes a skills.ListRequest, and gives a skills.ListResponse.
	ListSkillsSubject = "keel.skills.list"
	// ShowSkillSubject takes an id as plain text, and gives a skills.Skill.
	ShowSkillSubject = "keel.skills.show"
)
