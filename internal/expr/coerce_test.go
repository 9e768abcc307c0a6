package expr

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	integer  = `{"type":"integer"}`
	str      = `{"type":"string"}`
	boolean  = `{"type":"boolean"}`
	integers = `{"type":"array","items":{"type":"integer"}}`
	strs     = `{"type":"array","items":{"type":"string"}}`
	node     = `{"$ref":"#/$defs/node"}`
)

// schemaFor returns the schema of arguments whose one property, v, is required.
func schemaFor(t testing.TB, property string) *Schema {
	s, err := CompileSchema([]byte(`{"type":"object","required":["v"],"properties":{"v":` + property + `},"$defs":{` +
		`"node":{"type":"object","properties":{"n":` + integer + `,"kids":{"type":"array","items":` + node + `}}},` +
		`"loop":{"anyOf":[{"$ref":"#/$defs/loop"},{"type":"array","items":{"$ref":"#/$defs/loop"}}]}}}`))
	require.NoError(t, err)
	return s
}

func TestCoerceTakesTheOneReading(t *testing.T) {
	for _, c := range [][3]string{
		{integer, `"5"`, `5`}, {integer, `" -5 "`, `-5`}, {integer, `5.0`, `5`}, {integer, `"5.00"`, `5`}, {integer, `1.5e3`, `1500`},
		{integer, `"12345678901234567890123"`, `12345678901234567890123`}, {`{"type":"number"}`, `"0.10"`, `0.10`},
		{boolean, `"false"`, `false`}, {boolean, `"True"`, `true`},
		{str, `1234567890123456789`, `"1234567890123456789"`}, {str, `1.10`, `"1.10"`}, {str, `true`, `"true"`},
		{integers, `"[1, 2]"`, `[1,2]`}, {integers, `["1",2.0]`, `[1,2]`}, {integers, `"[\"1\"]"`, `[1]`}, {integers, `"[]"`, `[]`},
		{integers, `7`, `[7]`}, {integers, `"7"`, `[7]`}, {strs, `"a b.go"`, `["a b.go"]`}, {strs, `"7"`, `["7"]`}, {strs, `"[\"a\"]"`, `["a"]`},
		{`{"enum":["open","closed"]}`, `"Open"`, `"open"`}, {`{"enum":[1,2]}`, `"2"`, `2`}, {`{"enum":["1","2"]}`, `2`, `"2"`},
		{node, `"{\"n\": \"1\"}"`, `{"n":1}`}, {node, "\"```json\\n{}\\n```\"", `{}`}, {node, `{"z":"<1>","n":null,"a":null}`, `{"z":"<1>","a":null}`},
		{node, `{"kids":{"kids":"[{\"n\":\"3\"}]"}}`, `{"kids":[{"kids":[{"n":3}]}]}`}, {node, `{"kids":"{\"n\":1,\"m\":2}"}`, `{"kids":[{"n":1,"m":2}]}`},
		{`{"anyOf":[` + integers + `,{"type":"null"}]}`, `"[1]"`, `[1]`}, {`{"type":["integer","null"]}`, `"null"`, `null`},
		{`{"anyOf":[` + integer + `,{"type":"null"}]}`, `5.0`, `5`}, {`{"oneOf":[` + integer + `,` + integers + `]}`, `"5"`, `5`},
		{`{"allOf":[` + node + `,{"properties":{"b":` + boolean + `}}]}`, `{"n":"1","b":"true"}`, `{"n":1,"b":true}`},
		{`{"oneOf":[{"properties":{"k":{"const":"a"},"x":` + integer + `}},{"properties":{"k":{"const":"b"},"x":` + str + `}}]}`, `{"k":"A","x":"1"}`, `{"k":"a","x":1}`},
		{`{"if":{"required":["a"]},"then":{"properties":{"a":` + integer + `}}}`, `{"a":"1"}`, `{"a":1}`},
		{`{"patternProperties":{"^s":` + str + `},"additionalProperties":` + integer + `}`, `{"s":1,"n":"1"}`, `{"s":"1","n":1}`},
		{`{"prefixItems":[` + str + `],"items":` + boolean + `}`, `[1,"true"]`, `["1",true]`},
	} {
		s := schemaFor(t, c[0])
		got := s.Coerce([]byte(`{"v":` + c[1] + `}`))
		assert.Equal(t, `{"v":`+c[2]+`}`, string(got), "%s as %s", c[1], c[0])
		assert.NoError(t, s.Validate(got))
	}
}

func TestCoerceLeavesWhatIsValidOrUnclear(t *testing.T) {
	for _, c := range [][2]string{
		// Valid.
		{str, `"[1,2]"`}, {str, `"5.0"`}, {`{"type":["string","integer"]}`, `"5"`}, {`{"type":"number"}`, `5.0`}, {`{}`, `"true"`},
		{`{"anyOf":[` + integer + `,{"type":"number"}]}`, `5.0`}, {`{"properties":{"a":{"type":["string","null"]}}}`, `{ "a": null }`},
		// Digits would be lost or made up.
		{integer, `"5.5"`}, {integer, `"007"`}, {integer, `"1,000"`}, {integer, `1.2345678901234568e18`}, {integer, `1.00000000000000000001e3`},
		// No reading, or several.
		{integer, `null`}, {integer, `""`}, {integer, `true`}, {boolean, `1`}, {boolean, `"yes"`}, {str, `null`}, {str, `{"a":1}`}, {str, `["a"]`},
		{strs, `"a, b"`}, {strs, `"['a']"`}, {strs, `""`}, {strs, `"null"`}, {strs, `null`}, {strs, `["a",null]`}, {integers, `"[1,2"`},
		{`{"type":"array","items":` + integers + `}`, `[1,2]`}, {`{"type":"array"}`, `{}`}, {`{"enum":["mb","MB"]}`, `"Mb"`},
		{`{"anyOf":[` + integer + `,` + strs + `]}`, `"5"`}, {`{"type":"integer","maximum":3}`, `"5"`},
		{node, `{"n":null,"n":"1"}`}, {`{"$ref":"#/$defs/loop"}`, `"x"`},
	} {
		arguments := `{"v": ` + c[1] + `}`
		assert.Equal(t, arguments, string(schemaFor(t, c[0]).Coerce([]byte(arguments))), "as %s", c[0])
	}
}

func TestCoerceLeavesOnlyTheRealFaults(t *testing.T) {
	s, err := CompileSchema([]byte(`{"required":["id"],"properties":{"n":` + integer + `}}`))
	require.NoError(t, err)
	assert.EqualError(t, s.Validate(s.Coerce([]byte(`{"n":"5"}`))), "missing property 'id'")
}

func TestCoerceGivesUpOnASchemaWithTooManyBranches(t *testing.T) {
	fork := `{"anyOf":[` + integer + `,` + boolean + `]}`
	s := schemaFor(t, `{"allOf":[`+strings.Repeat(fork+",", 40)+fork+`]}`)
	assert.Equal(t, `{"v":"5"}`, string(s.Coerce([]byte(`{"v":"5"}`))))
}

func TestUnwrapObject(t *testing.T) {
	for written, want := range map[string]string{
		`"{\"a\": 1}"`: `{"a":1}`, `"\"{\\\"a\\\":1}\""`: `{"a":1}`, "```json\n{\"a\": \"```\"}\n```\n": "{\"a\":\"```\"}", "```{}```": `{}`,
		`""`: `{}`, `[]`: `{}`, `{"a":`: "", "```json\n{\"a\":1}": "", `[{"a":1}]`: "", `"text"`: "", `{"a":1}{"a":2}`: "", `5`: "",
	} {
		got, ok := UnwrapObject(written)
		assert.Equal(t, want, string(got), written)
		assert.Equal(t, want != "", ok, written)
	}
}

// Coercion gives JSON, and a second one changes nothing.
func FuzzCoerce(f *testing.F) {
	f.Add(`{"v":{"n":"5.0","kids":"[{\"n\":null}]"}}`)
	f.Add(`{"v":"{\"kids\":{\"n\":1e2}}"}`)
	s := schemaFor(f, node)
	f.Fuzz(func(t *testing.T, arguments string) {
		once := s.Coerce([]byte(arguments))
		require.Equal(t, json.Valid([]byte(arguments)), json.Valid(once))
		require.Equal(t, once, s.Coerce(once))
	})
}
