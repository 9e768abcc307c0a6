package expr

import (
	"bytes"
	"encoding/json"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"github.com/keel-agents/keel/internal/text"
)

// The limits on one coercion, past which it changes nothing. They count work and not time, so
// that a replay gives the same result.
const (
	maxCoercionBytes = 32 << 20 // Bytes validated, in all.
	maxBranches      = 256      // Ways through the anyOf, oneOf and if of one value's schema.
)

var (
	codeFence = regexp.MustCompile("(?s)^```[A-Za-z]*\\s*(.*?)\\s*```$")
	// maybeFloat matches any JSON that has a number with a fraction or an exponent.
	maybeFloat = regexp.MustCompile(`\d[.eE][-+\d]`)
	zeroPlaces = regexp.MustCompile(`^(-?\d+)\.0+$`)
)

// UnwrapObject returns the JSON object that a model wrote inside a code fence or a JSON string,
// and whether there is one. An empty string or list stands for an empty object.
func UnwrapObject(written string) (json.RawMessage, bool) {
	value, ok := unwrap(written)
	switch {
	case ok && (string(value) == `""` || string(value) == "[]" || string(value) == "null"):
		return json.RawMessage("{}"), true
	case ok && value[0] == '{':
		return value, true
	default:
		return nil, false
	}
}

// unwrap returns the JSON in a text, from inside any code fences and further JSON strings.
func unwrap(written string) (json.RawMessage, bool) {
	written = strings.TrimSpace(written)
	if fenced := codeFence.FindStringSubmatch(written); fenced != nil {
		written = fenced[1]
	}
	var value bytes.Buffer
	err := json.Compact(&value, []byte(strings.ToValidUTF8(written, "\uFFFD")))
	if err != nil || text.TooDeep(value.Bytes()) {
		return nil, false
	}
	if inner, isString := stringIn(value.Bytes()); isString && inner != "" {
		return unwrap(inner)
	}
	return value.Bytes(), true
}

// Coerce corrects the slips that models make in a tool's arguments, wherever the schema leaves
// exactly one reading:
//
//   - a number, boolean, list or object written as a string, and a number or boolean for a string
//   - null for a property that may be left out
//   - a lone value for a list
//   - an enum's value in another letter case
//   - 5.0 for an integer, which is valid, but which Go and other languages refuse to decode
//
// It changes nothing else that is valid. Keys keep their order, and numbers every digit. What it
// cannot correct stays as it is, so the caller must still call [Schema.Validate].
//
// Replays depend on what it returns: a new rule needs a new field in the pinned agent.
func (s *Schema) Coerce(arguments json.RawMessage) json.RawMessage {
	var compact bytes.Buffer
	if err := json.Compact(&compact, arguments); err != nil || text.TooDeep(arguments) {
		return arguments
	}
	c, root := &coercer{}, conjunction{s.compiled}
	coerced, ok := c.fit(root, compact.Bytes(), false)
	if !ok && coerced[0] == '{' {
		// Correct what can be, so that an error names only the faults that remain.
		if branches := c.branches(root); len(branches) == 1 {
			coerced = c.fitProperties(branches[0], coerced)
		}
	}
	if c.gaveUp || bytes.Equal(coerced, compact.Bytes()) {
		return arguments
	}
	return coerced
}

// coercer is one call of [Schema.Coerce]. All the JSON that it handles is valid and compact.
type coercer struct {
	validated int
	// gaveUp says that a value had two readings, or that a limit was passed.
	gaveUp bool
}

// fit returns the one reading of a value that is valid, or else the value and false. An item of a
// list must not be made a list, since [1,2] could mean [[1,2]] as well as [[1],[2]].
func (c *coercer) fit(schemas conjunction, value json.RawMessage, mayWrap bool) (json.RawMessage, bool) {
	valid := c.valid(schemas, value)
	if c.gaveUp || valid && !maybeFloat.Match(value) {
		return value, valid
	}
	var readings []json.RawMessage
	for _, branch := range c.branches(schemas) {
		var candidates []json.RawMessage
		switch {
		case !valid:
			candidates = c.candidates(branch, value, mayWrap)
		case c.valid(branch, value):
			candidates = append(candidates, c.fitParts(branch, value))
		}
		for _, candidate := range candidates {
			if !containsJSON(readings, candidate) && c.valid(branch, candidate) {
				readings = append(readings, candidate)
			}
		}
	}
	// Where a schema takes a value or a list of them, 5 and [5] are one reading.
	readings = slices.DeleteFunc(slices.Clone(readings), func(r json.RawMessage) bool {
		return r[0] == '[' && containsJSON(readings, r[1:len(r)-1])
	})
	if len(readings) == 1 {
		return readings[0], true
	}
	if len(readings) > 1 && !valid {
		c.gaveUp = true
	}
	return value, valid
}

func containsJSON(values []json.RawMessage, value json.RawMessage) bool {
	return slices.ContainsFunc(values, func(v json.RawMessage) bool { return bytes.Equal(v, value) })
}

func (c *coercer) valid(schemas conjunction, value json.RawMessage) bool {
	const leastCost = 64
	c.validated += leastCost + len(value)
	if c.validated > maxCoercionBytes {
		c.gaveUp = true
	}
	if c.gaveUp {
		return false
	}
	decoded, err := jsonschema.UnmarshalJSON(bytes.NewReader(value))
	return err == nil && !slices.ContainsFunc(schemas, func(s *jsonschema.Schema) bool { return s.Validate(decoded) != nil })
}

// candidates returns what an invalid value could have been meant as. They need not be valid.
func (c *coercer) candidates(branch conjunction, value json.RawMessage, mayWrap bool) []json.RawMessage {
	all := []json.RawMessage{c.fitParts(branch, value)}
	written, isString := stringIn(value)
	switch {
	case isString:
		for _, choice := range branch.choices() {
			if strings.EqualFold(choice, written) {
				all = append(all, String(choice))
			}
		}
		if word := strings.ToLower(strings.TrimSpace(written)); word == "true" || word == "false" {
			written = word
		}
		if inner, ok := unwrap(written); ok && inner[0] != '"' {
			all = append(all, c.fitParts(branch, inner))
		}
	case value[0] != '{' && value[0] != '[' && string(value) != "null":
		all = append(all, String(string(value)))
	}
	if mayWrap && branch.names("array") && isLoneValue(value) {
		all = append(all, c.fitItems(branch, slices.Concat([]byte("["), value, []byte("]"))))
	}
	return all
}

// isLoneValue reports whether a value can only mean a list of one. "a, b" may mean two items, and
// "" or {} none.
func isLoneValue(value json.RawMessage) bool {
	written, isString := stringIn(value)
	if !isString {
		return value[0] != '[' && string(value) != "null" && string(value) != "{}"
	}
	if inner, ok := unwrap(written); ok {
		return inner[0] != '"' && isLoneValue(inner)
	}
	written = strings.TrimSpace(written)
	return written != "" && written[0] != '[' && !strings.ContainsAny(written, ",\n")
}

// fitParts corrects what is inside an object or a list, or the spelling of an integer.
func (c *coercer) fitParts(branch conjunction, value json.RawMessage) json.RawMessage {
	switch {
	case value[0] == '{':
		return c.fitProperties(branch, value)
	case value[0] == '[':
		return c.fitItems(branch, value)
	case branch.names("integer") && !branch.allAllow("number"):
		return asInteger(value)
	default:
		return value
	}
}

func (c *coercer) fitProperties(branch conjunction, object json.RawMessage) json.RawMessage {
	var members [][]byte
	seen := map[string]bool{}
	dec := json.NewDecoder(bytes.NewReader(object))
	_, _ = dec.Token() // The JSON is valid, here and below.
	for dec.More() {
		from := dec.InputOffset()
		token, _ := dec.Token()
		key, _ := token.(string)
		writtenKey := bytes.TrimPrefix(object[from:dec.InputOffset()], []byte(","))
		var value json.RawMessage
		_ = dec.Decode(&value)
		if seen[key] { // Either value may be the one that was meant.
			return object
		}
		seen[key] = true
		value, ok := c.fit(branch.property(key), value, true)
		if ok || string(value) != "null" || branch.requires(key) {
			members = append(members, slices.Concat(writtenKey, []byte(":"), value))
		}
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}

func (c *coercer) fitItems(branch conjunction, list json.RawMessage) json.RawMessage {
	var items []json.RawMessage
	_ = json.Unmarshal(list, &items) // It is a valid list.
	fitted := make([][]byte, len(items))
	for i, item := range items {
		fitted[i], _ = c.fit(branch.item(i), item, false)
	}
	return slices.Concat([]byte("["), bytes.Join(fitted, []byte(",")), []byte("]"))
}

// asInteger spells 5.0 or 1e3 with digits alone. It leaves a number such as 1.2345678901234568e18,
// whose last digits a float has already lost.
func asInteger(value json.RawMessage) json.RawMessage {
	const maxExact = 1 << 53
	if digits := zeroPlaces.FindSubmatch(value); digits != nil {
		return digits[1]
	}
	mantissa, _, hasExponent := strings.Cut(strings.ToLower(string(value)), "e")
	n, err := strconv.ParseFloat(string(value), 64)
	if err != nil || !hasExponent || n != math.Trunc(n) || math.Abs(n) >= maxExact {
		return value
	}
	whole := strconv.FormatInt(int64(n), 10)
	significant := func(number string) string { return strings.Trim(strings.Replace(number, ".", "", 1), "-0") }
	if significant(whole) != significant(mantissa) {
		return value
	}
	return json.RawMessage(whole)
}

func stringIn(value json.RawMessage) (s string, isString bool) {
	if value[0] != '"' {
		return "", false
	}
	err := json.Unmarshal(value, &s)
	return s, err == nil
}
