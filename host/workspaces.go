package host

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/keel-agents/keel/tools/files"
)

// placeholder is an expression in a workspace's path. It stands for part of one name.
var placeholder = regexp.MustCompile(`(?s)(\{\{.*?\}\})+`)

// repairWorkspaces finishes or undoes the edits that a crash cut short, before anything reads them.
func (h *Host) repairWorkspaces() {
	for _, agent := range h.catalog.Specs() {
		if agent.Workspace == "" || agent.Host != h.opts.HostName {
			continue
		}
		for _, dir := range foldersOf(agent.Workspace) {
			if err := files.Repair(dir); err != nil {
				h.log.Warn("cannot repair a workspace after a crash", "workspace", dir, "error", err)
			}
		}
	}
}

// foldersOf returns the folders that a workspace may have given to sessions.
func foldersOf(workspace string) []string {
	fixed, _, templated := strings.Cut(workspace, "{{")
	if !templated {
		return []string{workspace}
	}
	parent, _ := filepath.Split(fixed)
	pattern := filepath.ToSlash(filepath.Clean(placeholder.ReplaceAllString(workspace[len(parent):], "*")))
	dirs, _ := doublestar.Glob(os.DirFS(parent), pattern) // A folder that is missed is repaired by its next file tool.
	for i, dir := range dirs {
		dirs[i] = filepath.Join(parent, dir)
	}
	return dirs
}
