package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/jackc/pgx/v5"

	"github.com/keel-agents/keel/bench/internal/work"
)

// nobody runs the server if root runs the benchmark, since PostgreSQL refuses root.
const nobody = 65534

// startPostgres makes a cluster, and serves it on a Unix socket only.
func startPostgres(ctx context.Context, setup work.Setup) (url string, stop func() error, err error) {
	owner := &syscall.SysProcAttr{}
	if os.Geteuid() == 0 {
		owner.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
		if err := os.Chown(setup.Dir, nobody, nobody); err != nil {
			return "", nil, err
		}
	}
	command := func(program string, args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(filepath.Dir(setup.Server), program), append(args, "-D", "data")...)
		cmd.Dir, cmd.SysProcAttr, cmd.Stderr = setup.Dir, owner, os.Stderr
		return cmd
	}
	if err := command("initdb", "-A", "trust", "-U", "bench", "-E", "UTF8", "--locale=C", "--no-sync").Run(); err != nil {
		return "", nil, fmt.Errorf("initdb: %w", err)
	}
	args := []string{"-k", setup.Dir, "-p", "5432", "-c", "listen_addresses=", "-c", "log_min_messages=fatal"}
	if !setup.Flush {
		args = append(args, "-c", "fsync=off", "-c", "full_page_writes=off")
	}
	server := command("postgres", args...)
	if err := server.Start(); err != nil {
		return "", nil, err
	}
	url = "postgres://bench@/postgres?port=5432&host=" + setup.Dir
	err = work.Await(ctx, "PostgreSQL", func(ctx context.Context) error {
		conn, err := pgx.Connect(ctx, url)
		if err != nil {
			return err
		}
		return conn.Close(ctx)
	})
	stop = func() error { return errors.Join(server.Process.Signal(syscall.SIGQUIT), server.Wait()) }
	return fmt.Sprintf("%s&pool_max_conns=%d", url, setup.Pool), stop, err
}
