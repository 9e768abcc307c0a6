package expr

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var vars = Vars{"args": []byte(`{"amount": 50.5, "n": 3, "id": 9007199254740993, "huge": 123456789012345678901234, "name": "a/b"}`), "state": nil}

func TestConditions(t *testing.T) {
	for source, want := range map[string]bool{
		"args.amount > 50": true, "args.n > 2.5": true, "args.n == 3.0": true, "has(state.vip)": false, `args.name.startsWith("a")`: true,
	} {
		e, err := Compile(source, "args", "state")
		require.NoError(t, err)
		got, err := e.Bool(vars)
		require.NoError(t, err)
		assert.Equal(t, want, got, source)
	}
	for source, want := range map[string]string{"args.missing > 1": "no such key", "args.n": "not true or false", "args.name > 1": "no such overload"} {
		e, err := Compile(source, "args")
		require.NoError(t, err)
		_, err = e.Bool(vars)
		assert.ErrorContains(t, err, want)
	}
	_, err := Compile("amount > 50", "args")
	assert.ErrorContains(t, err, "over args: undeclared reference to 'amount'")
}

func TestTemplatesKeepDigitsAndEscapeValues(t *testing.T) {
	template, err := ParseTemplate(`{{args.id}} {{ args.huge }} {{ args.name }} {{ [args.n, null] }}.`, "args")
	require.NoError(t, err)
	got, err := template.Render(vars, func(_, value string) (string, error) { return "<" + value + ">", nil })
	require.NoError(t, err)
	assert.Equal(t, "<9007199254740993> <123456789012345678901234> <a/b> <[3,null]>.", got)

	_, err = ParseTemplate("{{ args.id", "args")
	assert.ErrorContains(t, err, "no }}")
}

func TestTheCostLimitIsNamed(t *testing.T) {
	list := Vars{"list": []byte("[" + strings.Repeat("1,", 9_999) + "1]")}
	once, err := Compile("list.all(a, a == 1)", "list")
	require.NoError(t, err)
	all, err := once.Bool(list)
	require.NoError(t, err)
	assert.True(t, all)

	squared, err := Compile("list.all(a, list.all(b, a == b))", "list")
	require.NoError(t, err)
	_, err = squared.Bool(list)
	assert.ErrorContains(t, err, "limit of 1000000")
}
