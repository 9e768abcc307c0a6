package expr

import (
	"cmp"
	"slices"

	"github.com/santhosh-tekuri/jsonschema/v6"
)

// conjunction is schemas that one value must all be valid against. An empty one takes any value.
type conjunction []*jsonschema.Schema

// branches returns each way in which a value can be valid: the schemas with all that they refer to,
// and with one choice from each anyOf, oneOf and if.
func (c *coercer) branches(schemas conjunction) []conjunction {
	var all []conjunction
	var expand func(chosen, pending conjunction, forks [][]conjunction)
	expand = func(chosen, pending conjunction, forks [][]conjunction) {
		switch {
		case c.gaveUp:
		case len(pending) > 0 && (pending[0] == nil || slices.Contains(chosen, pending[0])): // A $ref may lead back.
			expand(chosen, pending[1:], forks)
		case len(pending) > 0:
			s := pending[0]
			expand(slices.Concat(chosen, pending[:1]), slices.Concat(pending[1:], impliedBy(s)), slices.Concat(forks, forksOf(s)))
		case len(forks) > 0:
			for _, choice := range forks[0] {
				expand(chosen, choice, forks[1:])
			}
		default:
			all = append(all, chosen)
			c.gaveUp = len(all) > maxBranches
		}
	}
	expand(nil, schemas, nil)
	return all
}

// impliedBy returns the schemas that apply wherever s does. Some may be nil.
func impliedBy(s *jsonschema.Schema) conjunction {
	implied := slices.Concat(s.AllOf, conjunction{s.Ref, s.RecursiveRef})
	if s.DynamicRef != nil {
		implied = append(implied, s.DynamicRef.Ref)
	}
	return implied
}

// forksOf returns the choices that each of a schema's anyOf, oneOf and if offers.
func forksOf(s *jsonschema.Schema) (forks [][]conjunction) {
	for _, options := range []conjunction{s.AnyOf, s.OneOf} {
		if len(options) > 0 {
			forks = append(forks, slices.Collect(slices.Chunk(options, 1)))
		}
	}
	if s.If != nil {
		forks = append(forks, []conjunction{{s.If, s.Then}, {s.Else}})
	}
	return forks
}

// property returns the schemas of an object's member.
func (all conjunction) property(key string) (found conjunction) {
	for _, s := range all {
		var own conjunction
		if named := s.Properties[key]; named != nil {
			own = append(own, named)
		}
		for pattern, matched := range s.PatternProperties {
			if pattern.MatchString(key) {
				own = append(own, matched)
			}
		}
		if other, ok := s.AdditionalProperties.(*jsonschema.Schema); ok && own == nil {
			own = append(own, other)
		}
		slices.SortFunc(own, func(a, b *jsonschema.Schema) int { return cmp.Compare(a.Location, b.Location) })
		found = append(found, own...)
	}
	return found
}

// item returns the schemas of a list's item, in any draft's words.
func (all conjunction) item(i int) (found conjunction) {
	for _, s := range all {
		first, rest := s.PrefixItems, s.Items2020
		switch items := s.Items.(type) {
		case *jsonschema.Schema:
			rest = items
		case []*jsonschema.Schema:
			first = items
			rest, _ = s.AdditionalItems.(*jsonschema.Schema)
		}
		if i < len(first) {
			found = append(found, first[i])
		} else if rest != nil {
			found = append(found, rest)
		}
	}
	return found
}

func (all conjunction) requires(key string) bool {
	return slices.ContainsFunc(all, func(s *jsonschema.Schema) bool { return slices.Contains(s.Required, key) })
}

// names reports whether any of the schemas lists a type.
func (all conjunction) names(kind string) bool {
	return slices.ContainsFunc(all, func(s *jsonschema.Schema) bool { return s.Types != nil && slices.Contains(s.Types.ToStrings(), kind) })
}

// allAllow reports whether none of the schemas leaves a type out of its list.
func (all conjunction) allAllow(kind string) bool {
	return !slices.ContainsFunc(all, func(s *jsonschema.Schema) bool { return s.Types != nil && !slices.Contains(s.Types.ToStrings(), kind) })
}

// choices returns the strings in the schemas' enum and const.
func (all conjunction) choices() (choices []string) {
	var values []any
	for _, s := range all {
		if s.Enum != nil {
			values = append(values, s.Enum.Values...)
		}
		if s.Const != nil {
			values = append(values, *s.Const)
		}
	}
	for _, value := range values {
		if choice, ok := value.(string); ok {
			choices = append(choices, choice)
		}
	}
	return choices
}
