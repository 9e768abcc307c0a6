package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/internal/notify"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// Endpoints returns the entries under notify by name, or reports each that is wrong, with its position in the file.
func (c Config) Endpoints() (map[string]*notify.Endpoint, error) {
	var errs []error
	endpoints := map[string]*notify.Endpoint{}
	for name, entry := range sorted(c.File.Notify) {
		endpoint, key, err := entry.Compile(name)
		endpoints[name] = endpoint
		errs = append(errs, c.File.At(strings.TrimSuffix("notify."+name+"."+key, "."), err))
	}
	return endpoints, errors.Join(errs...)
}

// CheckNotify fails if a trigger names an endpoint that the config lacks.
func (c Config) CheckNotify(trigger skills.Trigger) error {
	if _, ok := c.File.Notify[trigger.Notify]; ok || trigger.Notify == "" {
		return nil
	}
	return fmt.Errorf("the config has no endpoint %q under notify; %s", trigger.Notify, text.Hint(trigger.Notify, slices.Sorted(maps.Keys(c.File.Notify))))
}

// NotifyWarnings returns a line for each trigger that names a missing endpoint, and each endpoint
// that nothing sends to. These are not errors, since a skill and its endpoint are saved one after the other.
func (c Config) NotifyWarnings(index *skills.Index) (warnings []string) {
	named := map[string]bool{}
	for _, skill := range index.Find(skills.Query{}) {
		named[skill.Trigger.Notify] = true
		if err := c.CheckNotify(skill.Trigger); err != nil {
			warnings = append(warnings, fmt.Sprintf("the trigger of %s waits: %v", skill.ID, err))
		}
	}
	for name, entry := range sorted(c.File.Notify) {
		if len(entry.On) == 0 && !named[name] {
			err := fmt.Errorf("nothing is sent to it; add on: [run.ended], or give a trigger notify: %s", name)
			warnings = append(warnings, c.File.At("notify."+name, err).Error())
		}
	}
	return warnings
}
