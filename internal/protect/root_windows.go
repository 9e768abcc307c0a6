package protect

import "io/fs"

// Windows has no sandbox, so a command that could swap or link a file could as well change it.

// Rename moves a file, folder or link.
func (r Root) Rename(from, to string) error { return r.root.Rename(from, to) }

func hasHardLinks(fs.FileInfo) bool { return false }
