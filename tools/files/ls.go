package files

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
)

type pathArgs struct {
	Path string `json:"path" jsonschema:"relative to the workspace"`
}

type lsArgs struct {
	Path string `json:"path,omitempty" jsonschema:"the folder, relative to the workspace; by default the workspace itself"`
}

func (w *workspace) cwd(context.Context, struct{}) (string, error) { return w.given, nil }

func (w *workspace) exists(_ context.Context, args pathArgs) (string, error) {
	e, err := w.find(args.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return "false", nil
	case err != nil:
		return "", err
	case e.info.IsDir():
		return "true: a folder", nil
	}
	return fmt.Sprintf("true: a file of %d bytes", e.info.Size()), nil
}

func (w *workspace) ls(ctx context.Context, args lsArgs) (string, error) {
	folder, err := w.find(args.Path)
	if err != nil {
		return "", err
	}
	if !folder.info.IsDir() {
		return "", fmt.Errorf("%s is a file; read it with read_file", args.Path)
	}
	out := listing{room: w.room()}
	for e, err := range folder.children(ctx) {
		if err != nil {
			return "", err
		}
		if w.hides(e) {
			continue
		}
		if e.name = e.local; !out.add(e.String()) {
			break
		}
	}
	return out.result("(the folder is empty)", "there are more; pick some with glob"), nil
}
