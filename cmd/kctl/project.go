package main

import (
	"cmp"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/kctl/internal/doctor"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/regress"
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
		file.Written, err = writeNew(file.Path, content)
		if err != nil {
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
	if missing := missingFromGitignore(dir); len(missing) > 0 {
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
	err = errors.Join(err, file.Close())
	if err != nil {
		return false, errors.Join(err, os.Remove(path))
	}
	return true, nil
}

// missingFromGitignore returns the private names that a folder's .gitignore has no line for.
func missingFromGitignore(dir string) []string {
	source, _ := config.ReadText(filepath.Join(dir, ".gitignore")) // One that cannot be read ignores nothing.
	return slices.DeleteFunc([]string{".env", ".keel"}, func(name string) bool {
		return slices.ContainsFunc(strings.Split(source, "\n"), func(line string) bool { return strings.Trim(line, "/* \r") == name })
	})
}

// schemaFile is the name by which the starter's keel.yaml knows its schema.
const schemaFile = "keel.schema.json"

func (a *app) schema() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the JSON Schema of keel.yaml, for editors",
		Long: `Prints the JSON Schema of keel.yaml. Save it beside the config, and make this the config's first line:

  # yaml-language-server: $schema=` + schemaFile,
		Example: "  kctl schema > " + schemaFile,
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) (err error) {
			if a.json {
				cli.PrintJSON(os.Stdout, json.RawMessage(config.Schema))
			} else {
				_, err = fmt.Print(config.Schema)
			}
			return err
		},
	}
}

func (a *app) doctor() *cobra.Command {
	var (
		opts   = doctor.Options{Connect: a.connect}
		forget bool
	)
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the config, the server and the runs, and say how to fix what is wrong",
		Long: `Checks the config in this folder, the server, its streams, flushing and space, the providers, MCP servers,
triggers, stuck runs, and what was set aside as damaged. It exits with 1 if a check fails.`,
		Example: "  kctl doctor\n  kctl doctor --call-models --server nats://n1:4222",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (verdict error) {
			if forget {
				if err := a.onStore("", func(b *bus.Bus) error { return b.Damage.Clear(cmd.Context()) }); err != nil {
					return err
				}
			}
			opts.Config = configPath(opts.Config)
			if opts.Config != "" && a.namedServer() == "" {
				opts.NotStarted = errNoServer // A project may be checked before it is run.
			}
			doctor.Examine(cmd.Context(), opts, func(f doctor.Finding) {
				a.printFinding(f)
				if f.Status == doctor.Fail {
					verdict = cli.ErrReported
				}
			})
			return cmp.Or(cmd.Context().Err(), verdict)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.Config, "config", "", "config `file` (default keel.yaml, if present)")
	flags.BoolVar(&opts.CallModels, "call-models", false, "make one short, paid call to each model that an agent uses")
	flags.DurationVar(&opts.StuckAfter, "stuck-after", 15*time.Minute, "how long a run that is not waiting may go without an event")
	flags.BoolVar(&forget, "clear", false, "first forget the reports of what was set aside")
	return cmd
}

func (a *app) printFinding(f doctor.Finding) {
	if a.json {
		cli.PrintJSON(os.Stdout, f)
		return
	}
	fmt.Printf("%-5s %-10s %s\n", f.Status, f.Check, text.Line(f.Detail, 1000))
	if f.Fix != "" {
		fmt.Printf("%16s %s\n", "fix:", text.Line(f.Fix, 1000))
	}
}

func (a *app) test() *cobra.Command {
	var (
		path   string
		update bool
	)
	cmd := &cobra.Command{
		Use:   "test FILE...",
		Short: "Check saved runs against today's config and skills",
		Long: `Checks runs that were saved with replay --json against today's config, skills and AGENTS.md. It needs no server,
key or model. It shows how each request would change, and which calls would now be denied or need approval.

It also compares whether a limit, a compaction or the output schema would step in. MCP tools are taken to be as they
were, under today's permissions. An agent that names no model keeps the run's. A tool that only another process serves
shows as removed, so check such a run with hosttest.Check in Go.`,
		Example: "  kctl replay --json r_c3tmqeuzrkmy5s6bbbhvwfxo > tests/refund.jsonl\n  kctl test tests/*.jsonl\n  kctl test --update tests/refund.jsonl",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, files []string) error {
			today, err := config.LoadCandidate(sourcesOf(path))
			if err != nil {
				return err
			}
			failed, hint := 0, ""
			for _, file := range files {
				result := regress.Check(file, today, update)
				if !result.OK && result.Error == "" {
					hint = "; --update accepts a change that is meant"
				}
				if !result.OK {
					failed++
				}
				a.report(result)
			}
			if failed > 0 {
				return fmt.Errorf("%d of %s failed%s", failed, text.Count(len(files), "file"), hint)
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&path, "config", "", "the config `file` (default $KEEL_CONFIG, or keel.yaml if it is there)")
	cmd.Flags().BoolVar(&update, "update", false, "accept the changes, by noting today's setup in each file")
	return cmd
}

func (a *app) report(result regress.Result) {
	if a.json {
		cli.PrintJSON(os.Stdout, result)
		return
	}
	palette := cli.Palette(a.console.OutColour())
	for line := range strings.SplitSeq(strings.TrimSuffix(result.String(), "\n"), "\n") {
		if strings.HasPrefix(line, "    +") {
			line = palette.Green(line)
		} else if strings.HasPrefix(line, "    -") {
			line = palette.Red(line)
		}
		fmt.Println(line)
	}
}

// sourcesOf returns what a runtime would load, given a flag that may name its config.
func sourcesOf(flag string) config.Sources {
	if path := configPath(flag); path != "" {
		return config.Sources{Path: path}
	}
	return config.Sources{Workspace: "."}
}

// configPath finds the config as the runtime does, or returns "" if there is none.
func configPath(flag string) string {
	path := cmp.Or(flag, os.Getenv("KEEL_CONFIG"))
	if _, err := os.Stat(config.DefaultPath); path == "" && err == nil {
		return config.DefaultPath
	}
	return path
}
