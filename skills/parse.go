package skills

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
)

const (
	maxIDBytes = 256
	disableKey = "disable-model-invocation"
)

// parse reads front matter. Other clients use some of Keel's keys with other shapes, and such a key is
// ignored. The id is set even with an error.
func parse(frontMatter, folderName string) (Skill, mapping, error) {
	m, err := parseMapping(frontMatter)
	if err == nil {
		err = m.checkUnique([]string{"id", "key", "name", "description", "tools", "dependencies", "output_schema", "trigger", disableKey})
	}
	if err == nil {
		m, err = withMetadata(m)
	}
	s := Skill{
		ID:           cmp.Or(m.text("id"), m.text("key"), m.text("name"), folderName),
		Description:  descriptionOf(m.get("description"), frontMatter),
		Tags:         tagsOf(m.get("tags").value),
		Category:     m.text("category"),
		Tools:        toolsOf(m.get("tools").value),
		Dependencies: dependenciesOf(m.get("dependencies").value),
		Examples:     examplesOf(m.get("examples").value),
	}
	if err != nil {
		s.ID = cmp.Or(guessID(frontMatter), s.ID)
		return s, m, err
	}
	s.Permissions, _ = jsonOf(m.get("permissions").value) // They grant nothing, so invalid ones are ignored.
	s.DisableModelInvocation, err = flagOf(m.get(disableKey))
	if err != nil {
		return s, m, err
	}
	s.OutputSchema, err = schemaOf(m.get("output_schema"))
	if err != nil {
		return s, m, err
	}
	trigger := m.get("trigger")
	s.Trigger, err = triggerOf(trigger)
	if err != nil {
		return s, m, err
	}
	if key, err := checkSkill(s); err != nil {
		line := m.get(key).line
		if inner, ok := strings.CutPrefix(key, "trigger."); ok {
			line = cmp.Or(mappingOf(trigger.value).get(inner).line, trigger.line)
		}
		return s, m, lineError{line, err}
	}
	return s, m, nil
}

// checkSkill returns what is wrong with a skill, and the front matter key that is at fault.
func checkSkill(s Skill) (key string, err error) {
	if strings.TrimSpace(s.ID) == "" || len(s.ID) > maxIDBytes || strings.ContainsFunc(s.ID, unicode.IsControl) {
		return "name", fmt.Errorf("the id must be one line of 1 to %d bytes", maxIDBytes)
	}
	if strings.TrimSpace(s.Description) == "" {
		return "description", errors.New("the description is missing: say what the skill does and when to use it")
	}
	if s.OutputSchema != nil {
		if _, err := expr.CompileSchema(s.OutputSchema); err != nil {
			return "output_schema", fmt.Errorf("output_schema: %w", err)
		}
	}
	if key, err := s.Trigger.check(); err != nil {
		return "trigger." + key, fmt.Errorf("trigger.%s: %w", key, err)
	}
	return "", nil
}

// guessID looks for the id in front matter that is not YAML.
func guessID(frontMatter string) string {
	for _, key := range []string{"\nid:", "\nkey:", "\nname:"} {
		if _, rest, found := strings.Cut(frontMatter, key); found {
			line, _, _ := strings.Cut(rest, "\n")
			return strings.Trim(line, " \t\"'")
		}
	}
	return ""
}

// descriptionOf takes "description: [Beta]" for the text that its author meant.
func descriptionOf(f field, frontMatter string) string {
	if f.value.Style != yaml.FlowStyle || len(f.value.Content) == 0 {
		return textOf(f.value)
	}
	if lines := strings.Split(frontMatter, "\n"); f.line <= len(lines) {
		if parts := topLevelValue.FindStringSubmatch(lines[f.line-1]); parts != nil && !continues(lines[f.line:]) {
			return strings.TrimSpace(parts[2])
		}
	}
	return ""
}

func tagsOf(node *yaml.Node) []string {
	if tags, _ := textsOf(node); tags != nil {
		return tags
	}
	list := textOf(node)
	if strings.HasPrefix(list, "[") && strings.HasSuffix(list, "]") {
		list = list[1 : len(list)-1]
	}
	tags := []string{}
	for tag := range strings.SplitSeq(list, ",") {
		tag = strings.Trim(strings.TrimSpace(tag), `"'`)
		if tag != "" {
			tags = append(tags, tag)
		}
	}
	return tags
}

// flagOf refuses what is neither true nor false, since to guess false would show the model a hidden skill.
func flagOf(f field) (bool, error) {
	switch written := strings.ToLower(textOf(f.value)); {
	case slices.Contains([]string{"true", "yes", "on", "1"}, written):
		return true, nil
	case slices.Contains([]string{"false", "no", "off", "0", ""}, written) && len(f.value.Content) == 0:
		return false, nil
	default:
		return false, errorAt(f.line, "%s must be true or false", f.key)
	}
}

func toolsOf(node *yaml.Node) []string { return namesOf(node, "(), :/") }

func dependenciesOf(node *yaml.Node) []string { return namesOf(node, "<>=@^~") }

// namesOf returns a list of names, or nil if it is another client's: not a list, or
// with one of the foreign characters, as in "Bash(gh *)" or "pandas>=2".
func namesOf(node *yaml.Node, foreign string) []string {
	names, ok := textsOf(node)
	if !ok || slices.ContainsFunc(names, func(name string) bool { return strings.ContainsAny(name, foreign) }) {
		return nil
	}
	return names
}

func examplesOf(node *yaml.Node) (examples []Example) {
	show := func(f field) string {
		if f.value.Kind == yaml.ScalarNode {
			return textOf(f.value)
		}
		structured, _ := jsonOf(f.value) // What JSON cannot hold is left out.
		return string(structured)
	}
	for _, item := range node.Content {
		m := mappingOf(item)
		if e := (Example{Input: show(m.get("input")), Output: show(m.get("output"))}); e != (Example{}) {
			examples = append(examples, e)
		}
	}
	return examples
}

// schemaOf takes a mapping, or JSON in a string.
func schemaOf(f field) (json.RawMessage, error) {
	if source := textOf(f.value); strings.HasPrefix(source, "{") {
		return json.RawMessage(source), nil
	}
	if f.value.Kind != yaml.MappingNode {
		return nil, nil
	}
	source, err := jsonOf(f.value)
	if err != nil {
		return nil, errorAt(f.line, "output_schema: %w", err)
	}
	return source, nil
}

// TriggerTypes returns what a trigger's type may be.
func TriggerTypes() []string {
	return []string{string(TriggerEvent), string(TriggerIntent), string(TriggerSchedule), string(TriggerManual)}
}

func triggerKeys() []string {
	return []string{"type", "patterns", "event", "start", "filter", "batch", "cron", "timezone", "agent", "session", "state", "caller", "reply", "notify", "per_minute", "per_cause"}
}

// triggerOf parses a trigger. It is strict with one that was written for Keel, since a misspelled filter
// would let every event through. Another client's trigger is ignored.
func triggerOf(f field) (t Trigger, err error) {
	if f.value.Kind == yaml.SequenceNode && slices.ContainsFunc(f.value.Content, isKeelTrigger) {
		return t, errorAt(f.line, "trigger: a skill has one trigger, not a list")
	}
	if !isKeelTrigger(f.value) {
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

// isKeelTrigger reports whether a trigger has one of Keel's types, or shows by its other keys that its type
// is a typo.
func isKeelTrigger(node *yaml.Node) bool {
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
		"timezone": &t.Timezone, "agent": &t.Agent, "session": &t.Session, "reply": &t.Reply, "notify": &t.Notify,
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
		if one := textOf(value); one != "" {
			t.Patterns = []string{one}
			return nil
		}
		patterns, ok := textsOf(value)
		if !ok {
			return errors.New("must be a list of phrases, none of them blank")
		}
		t.Patterns = patterns
	case key == "state":
		t.State, err = jsonOf(value)
		if err != nil {
			return errors.New(`must be a mapping with no key twice, and its templates in quotes, as in {id: "{{ data.id }}"}`)
		}
	case key == "caller":
		t.Caller, err = callerOf(value)
		return err
	case key == "batch":
		t.Batch, err = batchOf(value)
		return err
	case numbers[key] != nil:
		err = value.Decode(numbers[key])
		if err != nil || value.ShortTag() != "!!int" {
			return errors.New("must be a whole number")
		}
	default:
		return fmt.Errorf("unknown key; %s", text.Hint(key, triggerKeys()))
	}
	return nil
}

// batchOf takes no unknown key and no empty value, since a batch with no key would mix all events.
func batchOf(node *yaml.Node) (*events.Batching, error) {
	if node.Kind != yaml.MappingNode {
		return nil, errors.New(`must be a mapping, such as {key: "{{ data.service }}", quiet: 30s, max_wait: 5m, max: 500}`)
	}
	var b events.Batching
	texts := map[string]*string{"key": &b.Key, "quiet": &b.Quiet, "max_wait": &b.MaxWait}
	given := map[string]bool{}
	for _, f := range mappingOf(node) {
		switch {
		case given[f.key]:
			return nil, fmt.Errorf("%s is given twice", f.key)
		case f.key == "max":
			most, err := strconv.Atoi(textOf(f.value))
			if err != nil || most < 1 {
				return nil, errors.New("max must be a whole number, 1 or more")
			}
			b.Max = most
		case texts[f.key] == nil:
			return nil, fmt.Errorf("unknown key %q; %s", text.Line(f.key, 40), text.Hint(f.key, []string{"key", "quiet", "max_wait", "max"}))
		case f.key == "key" && !strings.Contains(textOf(f.value), "{{"):
			return nil, errors.New(`key must be a template in quotes, such as "{{ data.service }}"; leave it out to have one batch for all events`)
		case textOf(f.value) == "":
			return nil, fmt.Errorf("%s must be a duration, such as 30s or 5m", f.key)
		default:
			*texts[f.key] = textOf(f.value)
		}
		given[f.key] = true
	}
	return &b, nil
}

// callerOf takes no unknown key and no empty value, since either would give a tenant's runs to someone else.
func callerOf(node *yaml.Node) (caller events.Caller, err error) {
	malformed := errors.New(`must have a tenant, a user or both, with templates in quotes, as in {tenant: "{{ data.org }}"}`)
	into := map[string]*string{"tenant": &caller.Tenant, "user": &caller.User}
	for _, f := range mappingOf(node) {
		name := into[f.key]
		if name == nil || *name != "" || textOf(f.value) == "" {
			return caller, malformed
		}
		*name = textOf(f.value)
	}
	if caller == (events.Caller{}) {
		return caller, malformed
	}
	return caller, nil
}
