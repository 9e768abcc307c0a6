// The dbos worker is DBOS Transact, on PostgreSQL or on SQLite.
package main

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	_ "github.com/dbos-inc/dbos-transact-golang/dbos/driver/sqlite"

	"github.com/keel-agents/keel/bench/internal/work"
)

func main() { work.Main(start) }

func start(ctx context.Context, setup work.Setup) (_ work.System, err error) {
	config := dbos.Config{
		AppName: "bench", ApplicationVersion: "1",
		Logger: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	stopDatabase := func() error { return nil }
	if setup.Variant == "sqlite" {
		config.SQLiteSystemDB, err = openSQLite(setup)
	} else {
		config.DatabaseURL, stopDatabase, err = startPostgres(ctx, setup)
	}
	if err != nil {
		return work.System{}, err
	}
	app, err := dbos.NewContext(ctx, config)
	if err != nil {
		return work.System{}, err
	}
	agent := func(ctx dbos.Context, input string) (string, error) {
		return setup.Shape.Loop(input, step[work.Reply](ctx, "model"), step[string](ctx, "echo"))
	}
	dbos.RegisterWorkflow(app, agent)
	run := func(_ context.Context, id string) (string, error) {
		handle, err := dbos.RunWorkflow(app, agent, setup.Shape.Input, dbos.WithWorkflowID(id))
		if err != nil {
			return "", err
		}
		return handle.GetResult()
	}
	return work.Loading(run, func() error { return errors.Join(dbos.Shutdown(app, time.Minute), stopDatabase()) }), dbos.Launch(app)
}

func step[T any](ctx dbos.Context, name string) func(func() (T, error)) (T, error) {
	return func(do func() (T, error)) (T, error) {
		return dbos.RunAsStep(ctx, func(context.Context) (T, error) { return do() }, dbos.WithStepName(name))
	}
}

// openSQLite makes its own handle, because DBOS sets synchronous=NORMAL on one that it opens.
func openSQLite(setup work.Setup) (*sql.DB, error) {
	synchronous := "OFF"
	if setup.Flush {
		synchronous = "FULL"
	}
	db, err := sql.Open("sqlite", "file:"+filepath.Join(setup.Dir, "dbos.db")+"?_txlock=immediate&_pragma=busy_timeout(60000)"+
		"&_pragma=journal_mode(WAL)&_pragma=foreign_keys(ON)&_pragma=synchronous("+synchronous+")")
	if err == nil {
		db.SetMaxOpenConns(setup.Pool)
		db.SetMaxIdleConns(setup.Pool)
	}
	return db, err
}
