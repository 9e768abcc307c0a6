package skills

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/text"
)

// TriggerTypes returns what a trigger's type may be.
func TriggerTypes() []string {
	return []string{string(TriggerEvent), string(TriggerIntent), string(TriggerSchedule), string(TriggerManual)}
}

func triggerKeys() []string {
	return []string{"type", "patterns", "event", "start", "filter", "cron", "timezone", "agent", "session", "state", "reply", "per_minute", "per_cause"}
}

// triggerOf is strict with a trigger that was written for Keel, since a misspelled
// filter would let every event through. Any other is no trigger.
func triggerOf(f field) (t Trigger, err error) {
	if f.value.Kind == yaml.SequenceNode && slices.ContainsFunc(f.value.Content, meantForKeel) {
		return t, errorAt(f.line, "trigger: a skill has one trigger, not a list")
	}
	if !meantForKeel(f.value) {
		return t, nil
	}
	m := mappingOf(f.value)
	if err := m.checkUnique(triggerKeys()); err != nil {
		return t, err
	}
	for _, f := range m {
		if err := setKey(&t, f.key, f.value); err != nil {
			return t, errorAt(f.line, "trigger.%s: %w", f.key, err)
		}
	}
	return t, nil
}

// meantForKeel reports whether a trigger has one of Keel's types or, failing that,
// shows by its other keys that the type is a slip.
func meantForKeel(node *yaml.Node) bool {
	m := mappingOf(node)
	kind := m.text("type")
	switch {
	case slices.Contains(TriggerTypes(), kind), m.has("cron"), strings.Contains(m.text("event"), "."):
		return true
	case !m.has("event") && !m.has("patterns"):
		return false
	case kind != "":
		return text.Nearest(kind, TriggerTypes()) != ""
	}
	return !slices.ContainsFunc(m, func(f field) bool { return !slices.Contains(triggerKeys(), f.key) })
}

func setKey(t *Trigger, key string, value *yaml.Node) (err error) {
	texts := map[string]*string{
		"type": (*string)(&t.Type), "event": &t.Event, "start": &t.Start, "filter": &t.Filter, "cron": &t.Cron,
		"timezone": &t.Timezone, "agent": &t.Agent, "session": &t.Session, "reply": &t.Reply,
	}
	numbers := map[string]*int{"per_minute": &t.PerMinute, "per_cause": &t.PerCause}
	switch {
	case texts[key] != nil:
		if value.Kind != yaml.ScalarNode {
			return errors.New("must be text; put it in quotes if it begins with { or [")
		}
		// YAML takes the start of "!data.paid && data.due" for a tag, and drops it.
		if value.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(value.Tag, "!!") {
			return errors.New("a value that begins with ! must be in quotes")
		}
		*texts[key] = textOf(value)
	case key == "patterns":
		var ok bool
		if one := textOf(value); one != "" {
			t.Patterns = []string{one}
		} else if t.Patterns, ok = textsOf(value); !ok {
			return errors.New("must be a list of phrases, none of them blank")
		}
	case key == "state":
		if t.State, err = jsonOf(value); err != nil {
			return errors.New(`must be a mapping with no key twice, and its templates in quotes, as in {id: "{{ data.id }}"}`)
		}
	case numbers[key] != nil:
		if value.ShortTag() != "!!int" || value.Decode(numbers[key]) != nil {
			return errors.New("must be a whole number")
		}
	default:
		return fmt.Errorf("unknown key; %s", text.Hint(key, triggerKeys()))
	}
	return nil
}
