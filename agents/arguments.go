package agents

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
)

// finalArguments checks what the model or middleware wrote, and adds the bound arguments.
func (p *pinned) finalArguments(tool events.ToolSpec, arguments json.RawMessage, vars expr.Vars) (json.RawMessage, error) {
	if len(tool.Bind) > 0 {
		arguments = withoutKeys(arguments, tool.Bind)
	}
	compiled := p.compiled[tool.Name]
	if err := errors.Join(checkKeys(json.NewDecoder(bytes.NewReader(arguments)), 0), compiled.schema.Validate(arguments)); err != nil {
		return nil, fmt.Errorf("invalid arguments: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(compiled.bind)) {
		value, err := compiled.bind[name].JSON(vars)
		if err != nil {
			return nil, fmt.Errorf("the session lacks what its argument %s is bound to: %w", name, err)
		}
		separator := []byte(",")
		if string(arguments) == "{}" {
			separator = nil
		}
		arguments = slices.Concat(arguments[:len(arguments)-1], separator, expr.String(name), []byte(":"), value, []byte("}"))
	}
	return arguments, nil
}

// checkKeys refuses a key that comes twice, or twice but for letter case among
// the arguments themselves. A condition would read one value, and the tool might
// read the other.
func checkKeys(dec *json.Decoder, depth int) error {
	dec.UseNumber()
	open, err := dec.Token()
	if err != nil || open != json.Delim('{') && open != json.Delim('[') {
		return err
	}
	for seen := map[string]bool{}; dec.More(); {
		if open == json.Delim('{') {
			token, _ := dec.Token()
			key, _ := token.(string)
			if depth == 0 {
				key = strings.ToLower(strings.ToUpper(key))
			}
			if seen[key] {
				return fmt.Errorf("the key %q is given twice", key)
			}
			seen[key] = true
		}
		if err := checkKeys(dec, depth+1); err != nil {
			return err
		}
	}
	_, err = dec.Token()
	return err
}
