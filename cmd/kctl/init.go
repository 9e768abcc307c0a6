package main

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
)

//go:embed all:starter
var starter embed.FS

const nextSteps = `
Next, in %s:
  runtime --prompt "What files are here?"    one run; it needs no key
  runtime --chat                             a conversation
  runtime                                    serve, and take the skill's events
`

// starterFile is a line of init's output. A file that is not written was there before.
type starterFile struct {
	Path    string `json:"path"`
	Written bool   `json:"written"`
}

func (a *app) initProject() *cobra.Command {
	return &cobra.Command{
		Use:   "init [DIR]",
		Short: "Write a starter project, which runs with no key",
		Long: `Writes a commented keel.yaml and its schema, AGENTS.md, a skill with a trigger, and .gitignore.
It overwrites nothing: a file that is there is kept, and a folder that has a keel.yaml is refused.`,
		Example: "  kctl init\n  kctl init my-project",
		Args:    cobra.MaximumNArgs(1),
		RunE:    func(_ *cobra.Command, args []string) error { return a.writeStarter(append(args, ".")[0]) },
	}
}

func (a *app) writeStarter(dir string) error {
	if _, err := os.Lstat(filepath.Join(dir, config.DefaultPath)); err == nil {
		return fmt.Errorf("%s exists, so nothing was written; name another folder", filepath.Join(dir, config.DefaultPath))
	}
	// The config comes last, so that an init that fails can be run again.
	for _, name := range []string{".gitignore", "AGENTS.md", "skills/triage/SKILL.md", schemaFile, config.DefaultPath} {
		content, err := starterContent(name)
		if err != nil {
			return err
		}
		file := starterFile{Path: filepath.Join(dir, name)}
		if file.Written, err = writeNew(file.Path, content); err != nil {
			return err
		}
		switch {
		case a.json:
			cli.PrintJSON(os.Stdout, file)
		case file.Written:
			fmt.Println("wrote", text.Printable(file.Path))
		default:
			fmt.Println("kept ", text.Printable(file.Path))
		}
	}
	if missing := unignored(dir); len(missing) > 0 {
		fmt.Fprintf(os.Stderr, "\nAdd %s to .gitignore, to keep keys and stored runs out of git.\n", strings.Join(missing, " and "))
	}
	if dir == "." {
		dir = "this folder"
	}
	fmt.Fprintf(os.Stderr, nextSteps, text.Printable(dir))
	return nil
}

func starterContent(name string) ([]byte, error) {
	if name == schemaFile {
		return []byte(config.Schema), nil
	}
	return starter.ReadFile("starter/" + name)
}

// writeNew leaves alone whatever is at the path, a broken link included.
func writeNew(path string, content []byte) (written bool, err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return false, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Close()); err != nil {
		return false, errors.Join(err, os.Remove(path))
	}
	return true, nil
}

// unignored returns the private names that a folder's .gitignore has no line for.
func unignored(dir string) []string {
	source, _ := config.Source(filepath.Join(dir, ".gitignore")) // One that cannot be read ignores nothing.
	return slices.DeleteFunc([]string{".env", ".keel"}, func(name string) bool {
		return slices.ContainsFunc(strings.Split(source, "\n"), func(line string) bool { return strings.Trim(line, "/* \r") == name })
	})
}
