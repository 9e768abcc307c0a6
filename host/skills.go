package host

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// Both keep a reply within the 1 MiB that NATS takes by default, even once it is escaped.
const (
	skillsPageBytes = 512 << 10
	skillBodyBytes  = 128 << 10
)

// serveSkills takes the requests of kctl skills.
func serveSkills(b *bus.Bus, registry *skills.Registry) ([]*nats.Subscription, error) {
	lists, err := b.Serve(bus.ListSkillsSubject, func(_ string, body []byte) ([]byte, error) { return listSkills(registry, body) })
	if err != nil {
		return nil, err
	}
	shows, err := b.Serve(bus.ShowSkillSubject, func(_ string, id []byte) ([]byte, error) { return showSkill(registry, string(id)) })
	if err != nil {
		return nil, errors.Join(err, lists.Unsubscribe())
	}
	return []*nats.Subscription{lists, shows}, nil
}

func listSkills(registry *skills.Registry, body []byte) ([]byte, error) {
	request, err := bus.ReadFields[skills.PageRequest](body, `{"tag": "billing", "offset": 0}`)
	if err != nil {
		return nil, err
	}
	if request.Offset < 0 {
		return nil, fmt.Errorf("%w: the offset counts from 0", bus.ErrBadControl)
	}
	if err := skills.CheckQuery(request.Query); err != nil {
		return nil, fmt.Errorf("%w: %w", bus.ErrBadControl, err)
	}
	if request.Offset == 0 {
		registry.Refresh()
	}
	found := registry.Snapshot().Find(request.Query)
	page, size := skills.Page{Skills: []skills.Skill{}}, 0
	for _, skill := range found[min(request.Offset, len(found)):] {
		skill.Body = ""
		encoded, err := json.Marshal(skill)
		if err != nil {
			return nil, err
		}
		if size += len(encoded); size > skillsPageBytes && len(page.Skills) > 0 {
			page.More = true
			break
		}
		page.Skills = append(page.Skills, skill)
	}
	return json.Marshal(page)
}

func showSkill(registry *skills.Registry, id string) ([]byte, error) {
	registry.Refresh()
	index := registry.Snapshot()
	skill, err := index.Read(id)
	if err != nil {
		for _, problem := range index.Problems() {
			if problem.ID == id {
				return nil, fmt.Errorf("the skill %q cannot be used: %w", id, problem)
			}
		}
		return nil, err
	}
	skill.Body = text.Cut(skill.Body, skillBodyBytes)
	return json.Marshal(skill)
}
