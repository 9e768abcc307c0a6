package yamljson_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/yamljson"
)

func check(t *testing.T, source string) error {
	var doc yaml.Node
	require.NoError(t, yaml.Unmarshal([]byte(source), &doc))
	_, err := yamljson.Check(doc.Content[0])
	return err
}

func nested(depth int, inside string) string {
	return strings.Repeat("[", depth) + inside + strings.Repeat("]", depth)
}

func TestEachLimitIsNamed(t *testing.T) {
	doubling := "a0: &a0 [x, x]\n"
	for i := 1; i < 50; i++ {
		doubling += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i, i-1)
	}
	assert.ErrorContains(t, check(t, doubling), "over 100000 values")
	assert.ErrorContains(t, check(t, "a: &a "+strings.Repeat("x", 50_000)+"\nb: ["+strings.Repeat("*a,", 20_000)+"]"), "over 16 MiB")
	assert.ErrorContains(t, check(t, "a: &a {<<: *a}"), "the alias *a is inside")
	assert.ErrorContains(t, check(t, nested(65, "")), "more than 64 deep")
	assert.ErrorContains(t, check(t, "a: &a "+nested(40, "")+"\nb: "+nested(40, "*a")), "more than 64 deep")

	assert.NoError(t, check(t, nested(64, "x")))
	assert.NoError(t, check(t, "a: &a {system: "+strings.Repeat("x", 10_000)+"}\nb: ["+strings.Repeat("{<<: *a},", 1000)+"]"))
}
