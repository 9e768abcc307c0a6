package files

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keel-agents/keel/tools"
)

type lsArgs struct {
	Path string `json:"path,omitempty" jsonschema:"the folder, relative to the workspace; by default the workspace itself"`
}

func (g guard) ls(_ context.Context, call tools.Call, args lsArgs) (string, error) {
	dir, info, err := g.open(call.Workspace, args.Path)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	if !info.IsDir() {
		return "", fmt.Errorf("%s is a file; read it with read_file", args.Path)
	}
	entries, err := dir.ReadDir(-1)
	if err != nil {
		return "", describe(args.Path, err)
	}
	var names []string
	for _, entry := range entries {
		switch name := entry.Name(); {
		case g.hides(filepath.Join(dir.Name(), name)):
		case entry.IsDir():
			names = append(names, name+"/")
		default:
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return "(the folder is empty)", nil
	}
	slices.Sort(names)
	return strings.Join(names, "\n"), nil
}

// hides keeps out of a listing what the model could not open anyway.
func (g guard) hides(path string) bool {
	return isEnvFile(path) || slices.ContainsFunc(g.private, func(private string) bool {
		return filepath.Base(private) == filepath.Base(path) && sameFile(private, path)
	})
}
