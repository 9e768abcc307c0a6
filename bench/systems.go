package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

const restateVersion, postgresVersion = "1.8.1", "17"

// before names the system that -before adds: the Keel worker of another commit.
const before = "keel-before"

// system is something to measure.
type system struct {
	name, title string
	// worker is its folder under workers, and variant is passed on to it.
	worker, variant string
	// peer says that Keel's targets are set against it.
	peer bool
	// offline says that it must reach no network.
	offline bool
	// install gets what it needs beyond Go, and sets command or server.
	install func(*bench, context.Context, *system) error

	command []string
	server  string
	pool    int
}

func (o options) allSystems() []*system {
	return []*system{
		{name: "keel", title: "Keel", worker: "keel"},
		{name: "keel-request", title: "Keel, by a request to `keel.ask`", worker: "keel", variant: "request"},
		{name: before, title: "Keel before", worker: "keel", install: (*bench).useBefore},
		{name: "dbos-postgres", title: "DBOS on PostgreSQL", worker: "dbos", peer: true, pool: o.postgresPool, install: (*bench).installPostgres},
		{name: "dbos-sqlite", title: "DBOS on SQLite", worker: "dbos", variant: "sqlite", peer: true, pool: o.sqlitePool},
		{name: "restate", title: "Restate", worker: "restate", peer: true, offline: true, install: (*bench).installRestate},
		{name: "langgraph", title: "LangGraph.js on SQLite", worker: "langgraph", peer: true, install: (*bench).installLangGraph},
		{name: "floor", title: "Bare JetStream", worker: "floor"},
	}
}

// prepare builds each worker as its own program, so that none pays for another's memory.
func (b *bench) prepare(ctx context.Context, s *system) error {
	if s.install != nil {
		if err := s.install(b, ctx, s); err != nil || s.command != nil {
			return err
		}
	}
	s.command = []string{filepath.Join(b.scratch, s.worker)}
	return run(exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-o", s.command[0], "./workers/"+s.worker))
}

func (b *bench) useBefore(_ context.Context, s *system) error {
	program, err := exec.LookPath(b.before)
	if err != nil {
		return fmt.Errorf("-before must name a build of ./workers/keel: %w", err)
	}
	s.command = []string{program}
	return nil
}

// installPostgres prefers the machine's own.
func (b *bench) installPostgres(ctx context.Context, s *system) error {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if initdb, err := exec.LookPath("initdb"); err == nil {
		found = append(found, initdb)
	}
	if len(found) > 0 {
		s.server = filepath.Join(filepath.Dir(found[len(found)-1]), "postgres")
		return nil
	}
	dir, err := b.once("postgresql-"+postgresVersion, func(dir string) error {
		return run(exec.CommandContext(ctx, "micromamba", "create", "-q", "-y", "-p", filepath.Join(dir, "env"), "-c", "conda-forge", "postgresql="+postgresVersion))
	})
	if err != nil {
		return fmt.Errorf("install PostgreSQL, or micromamba to fetch it: %w", err)
	}
	s.server = filepath.Join(dir, "env", "bin", "postgres")
	return nil
}

func (b *bench) installRestate(ctx context.Context, s *system) error {
	trial := exec.CommandContext(ctx, "true")
	trial.SysProcAttr = newNetwork()
	if err := trial.Run(); err != nil {
		return fmt.Errorf("it checks for updates when it starts, and no network namespace can be made to stop that: %w", err)
	}
	dir, err := b.once("restate-"+restateVersion, func(dir string) error {
		return run(npm(ctx, dir, "--ignore-scripts", "@restatedev/restate-server@"+restateVersion))
	})
	arch := strings.Replace(runtime.GOARCH, "amd64", "x64", 1)
	s.server = filepath.Join(dir, "node_modules/@restatedev/restate-server-linux-"+arch, "bin/restate-server")
	return err
}

func (b *bench) installLangGraph(ctx context.Context, s *system) error {
	node, err := exec.CommandContext(ctx, "node", "-p", "process.execPath + ' ' + process.versions.modules").Output()
	if err != nil {
		return fmt.Errorf("install Node.js: %w", err)
	}
	manifest, manifestErr := os.ReadFile("workers/langgraph/package.json")
	script, scriptErr := os.ReadFile("workers/langgraph/worker.js")
	if err := errors.Join(manifestErr, scriptErr); err != nil {
		return err
	}
	program := string(node[:strings.LastIndex(string(node), " ")])
	dir, err := b.once(fmt.Sprintf("langgraph-%.6x", sha256.Sum256(append(node, manifest...))), func(dir string) error {
		// better-sqlite3 is compiled against this Node's headers, so that only the registry is needed.
		install := npm(ctx, dir)
		install.Env = append(os.Environ(), "npm_config_build_from_source=true", "npm_config_nodedir="+filepath.Dir(filepath.Dir(program)))
		return errors.Join(os.WriteFile(filepath.Join(dir, "package.json"), manifest, 0o644), run(install))
	})
	if err != nil {
		return err
	}
	s.command = []string{program, filepath.Join(dir, "worker.js")}
	return os.WriteFile(s.command[1], script, 0o644)
}

// once fills a folder of the cache, unless that has been done to the end before.
func (b *bench) once(name string, fill func(dir string) error) (string, error) {
	dir := filepath.Join(b.cache, name)
	done := filepath.Join(dir, "installed")
	if _, err := os.Stat(done); err == nil {
		return dir, nil
	}
	b.progress("installing %s, which may take minutes", dir)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	if err := fill(dir); err != nil {
		return "", err
	}
	return dir, os.WriteFile(done, nil, 0o644)
}

func npm(ctx context.Context, dir string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "npm", append([]string{"install", "--no-audit", "--no-fund", "--prefix", dir}, args...)...)
}

func run(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return nil
}
