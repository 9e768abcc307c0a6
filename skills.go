package keel

import (
	"context"
	"encoding/json"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/skills"
)

// Skills returns a runtime's skills that meet a query, without their bodies.
func (c *Client) Skills(ctx context.Context, query skills.Query) ([]skills.Skill, error) {
	var all []skills.Skill
	for {
		request, err := json.Marshal(skills.PageRequest{Query: query, Offset: len(all)})
		if err != nil {
			return nil, err
		}
		reply, err := c.bus.Request(ctx, bus.ListSkillsSubject, request)
		if err != nil {
			return nil, err
		}
		var page skills.Page
		if err := json.Unmarshal(reply, &page); err != nil {
			return nil, err
		}
		if all = append(all, page.Skills...); !page.More {
			return all, nil
		}
	}
}

// Skill returns one of a runtime's skills, with the first 128 KiB of its body.
func (c *Client) Skill(ctx context.Context, id string) (skill skills.Skill, err error) {
	reply, err := c.bus.Request(ctx, bus.ShowSkillSubject, []byte(id))
	if err == nil {
		err = json.Unmarshal(reply, &skill)
	}
	return skill, err
}
