package config

import (
	"fmt"
	"reflect"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/yamljson"
)

// migration turns a config of one version into the next, in memory. It moves
// nodes rather than make them, so that errors still name the lines of the file.
type migration func(root *yaml.Node)

// migrations has the step from version 1 first. Raising version makes room for another.
func migrations() [version - 1]migration { return [...]migration{} }

// migrate brings a config up to the version that follows the last step. One
// that names no version has version 1, in every release.
func (d *decoder) migrate(root *yaml.Node, steps []migration) error {
	written, newest := 1, len(steps)+1
	quiet := decoder{file: d.file, env: d.env} // Decoding the whole reports any mistakes.
	for _, e := range quiet.entries(yamljson.Resolve(root), "") {
		if e.key.Value == "version" {
			quiet.decode(e.value, reflect.ValueOf(&written).Elem(), quiet.child("", e.key))
		}
	}
	if written > newest {
		return d.file.At("version", fmt.Errorf("this Keel reads version %d, and not %d; upgrade it", newest, written))
	}
	for _, step := range steps[max(written, 1)-1:] {
		step(root)
	}
	return nil
}
