package bus

// The subjects on which a runtime says what skills it has.
const (
	// ListSkillsSubject takes a skills.PageRequest, and gives a skills.Page.
	ListSkillsSubject = "keel.skills.list"
	// ShowSkillSubject takes an id as plain text, and gives a skills.Skill.
	ShowSkillSubject = "keel.skills.show"
)
