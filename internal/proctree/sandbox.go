package proctree

import "path/filepath"

// Sandbox is all that a confined command may reach. Its paths are absolute, and
// those that do not exist are ignored.
type Sandbox struct {
	// Read may be read and run. Write may also be changed.
	Read, Write []string
	// Network allows TCP.
	Network bool
	// Isolate gives the command namespaces of its own, which [CanIsolate] must
	// allow. Hidden and ReadOnly need them, and without Network they also stop UDP.
	Isolate bool
	// Hidden paths look empty, and neither they nor ReadOnly ones can be changed,
	// even where they lie in Write.
	Hidden, ReadOnly []string
}

// Within reports whether path is root, or lies under it. It follows no links.
func Within(root, path string) bool {
	rel, err := filepath.Rel(root, path)
	return err == nil && filepath.IsLocal(rel)
}
