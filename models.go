package keel

import "context"

// Models returns the model that an agent uses, and the sorted names that its prompts may choose in place of it.
// Both are empty if no live process runs the agent.
func (c *Client) Models(ctx context.Context, agent string) (own string, choices []string, err error) {
	ads, err := c.store().Advertisements(ctx)
	for _, ad := range ads {
		for _, a := range ad.Agents {
			if a.Name == agent {
				own, choices = a.Model, append(choices, ad.Models...)
			}
		}
	}
	return own, sortedSet(choices), err
}
