package console_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// scene is a case that shares a runtime and a tab with others, since each takes seconds to start.
type scene struct {
	name string
	play func(t *testing.T, r *rig, b *tab)
}

// play runs scenes one after another. Each must use sessions of its own.
func play(t *testing.T, r *rig, b *tab, scenes ...scene) {
	for _, s := range scenes {
		t.Run(s.name, func(t *testing.T) {
			r.t, b.t = t, t
			s.play(t, r, b)
		})
		r.t, b.t = t, t
	}
}

// visit goes to a place as a link does, with no new load of the console.
func (b *tab) visit(place string) {
	b.t.Helper()
	eval[any](b, script("location.hash = %s", "#/"+place))
}

func (b *tab) value(selector string) string {
	b.t.Helper()
	b.see(selector, "")
	return eval[string](b, element(selector, "")+".value")
}

// editConfig replaces some text in keel.yaml.
func (r *rig) editConfig(old, with string) {
	config, err := os.ReadFile(r.opts.Config)
	require.NoError(r.t, err)
	require.Contains(r.t, string(config), old)
	r.save("keel.yaml", strings.Replace(string(config), old, with, 1))
}

// save writes a file beside keel.yaml, so that the runtime never reads half of it.
func (r *rig) save(name, content string) {
	path := filepath.Join(filepath.Dir(r.opts.Config), name)
	require.NoError(r.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(r.t, os.WriteFile(path+".new", []byte(content), 0o600))
	require.NoError(r.t, os.Rename(path+".new", path))
}
