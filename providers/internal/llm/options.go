package llm

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/internal/text"
)

// Option checks the value of one option, and stores it.
type Option func(value json.RawMessage) error

// Options is the options that a provider takes, by name.
type Options map[string]Option

// Parse stores the values in a JSON object, and reports every mistake in it.
func (o Options) Parse(object json.RawMessage) error {
	if len(object) == 0 {
		return nil
	}
	var values Object
	if err := json.Unmarshal(object, &values); err != nil {
		return errors.New("options must be an object")
	}
	var mistakes []error
	for _, name := range slices.Sorted(maps.Keys(values)) {
		mistakes = append(mistakes, o.parse(name, values[name]))
	}
	return errors.Join(mistakes...)
}

func (o Options) parse(name string, value json.RawMessage) error {
	option, known := o[name]
	if !known {
		return fmt.Errorf("unknown option %q: %s", name, text.Hint(name, slices.Sorted(maps.Keys(o))))
	}
	if string(value) == "null" {
		return fmt.Errorf("option %s has no value", name)
	}
	if err := option(value); err != nil {
		return fmt.Errorf("option %s: %w", name, err)
	}
	return nil
}

// Choice takes one of some words, in any letter case.
func Choice[T ~string](into *T, choices ...string) Option {
	return func(value json.RawMessage) error {
		var word string
		_ = json.Unmarshal(value, &word)
		i := slices.IndexFunc(choices, func(choice string) bool { return strings.EqualFold(choice, word) })
		if i < 0 {
			return fmt.Errorf("%s is not one of %s", value, strings.Join(choices, ", "))
		}
		*into = T(choices[i])
		return nil
	}
}

// Effort takes one of OpenAI's levels of reasoning.
func Effort(into *string) Option {
	return Choice(into, "none", "minimal", "low", "medium", "high", "xhigh", "max")
}

// Toggle is a setting that is on, off, or (if empty) left to the service.
type Toggle string

// The states of a [Toggle] that is set.
const (
	On  Toggle = "enabled"
	Off Toggle = "disabled"
)

// Switch takes true or false, the vendors' words for them, or one of more.
func Switch(into *Toggle, more ...string) Option {
	return func(value json.RawMessage) error {
		if string(value) == "true" || string(value) == "false" {
			value = JSON(string(value))
		}
		err := Choice(into, append([]string{"true", "false", string(On), string(Off)}, more...)...)(value)
		switch *into {
		case "true":
			*into = On
		case "false":
			*into = Off
		}
		return err
	}
}

// Count takes a whole number of at least least.
func Count(into **int32, least int32) Option {
	return func(value json.RawMessage) error {
		err := json.Unmarshal(value, into)
		if err != nil || **into < least {
			return fmt.Errorf("%s is not a whole number of at least %d", value, least)
		}
		return nil
	}
}

// Extra takes any object.
func Extra[T ~map[string]json.RawMessage](into *T) Option {
	return func(value json.RawMessage) error {
		if err := json.Unmarshal(value, into); err != nil {
			return errors.New("must be an object")
		}
		return nil
	}
}
