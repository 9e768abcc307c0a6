package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
)

func TestAConfigTakesEachStepFromItsVersion(t *testing.T) {
	rename := func(from, to string) migration {
		return func(root *yaml.Node) {
			if key := root.Content[0]; key.Value == from {
				key.Value = to
			}
		}
	}
	steps := []migration{rename("first", "second"), rename("second", "third")}
	migrate := func(source string) (key string, err error) {
		root, err := parse(source)
		require.NoError(t, err)
		d := decoder{file: &File{path: "keel.yaml", lines: map[string]int{}}}
		err = d.migrate(root, steps)
		return root.Content[0].Value, err
	}
	for source, want := range map[string]string{
		"first: x":              "third",
		"first: x\nversion: 1":  "third",
		"first: x\nversion: 2":  "first",
		"second: x\nversion: 2": "third",
		"second: x\nversion: 3": "second",
	} {
		key, err := migrate(source)
		require.NoError(t, err)
		assert.Equal(t, want, key, source)
	}
	_, err := migrate("first: x\nversion: 4")
	assert.EqualError(t, err, "keel.yaml:2: version: this Keel reads version 3, and not 4; upgrade it")
}
