// Database answers questions about a SQLite file, which its tools cannot change.
package main

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"flag"
	"path/filepath"
	"time"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

//go:embed shop.sql
var shopSQL string

type statement struct {
	SQL string `json:"sql" jsonschema:"one SELECT, in SQLite's dialect"`
}

func databaseTools(r reader) []tools.Tool {
	return []tools.Tool{
		tools.Func("schema", "Shows how the tables were created.",
			func(ctx context.Context, _ tools.Call, _ struct{}) (string, error) { return r.schema(ctx) },
			tools.Idempotent()),
		tools.Func("query", "Runs a query that only reads, and returns its first 100 rows.",
			func(ctx context.Context, _ tools.Call, in statement) (table, error) { return r.query(ctx, in.SQL) },
			tools.Idempotent(), tools.Timeout(30*time.Second)),
	}
}

func main() {
	path := flag.String("db", "", "a SQLite `file`; by default, a small shop's")
	flag.Parse()
	demo.Main(func(ctx context.Context, dir string) error {
		if *path == "" {
			*path = filepath.Join(dir, "shop.db")
			if err := createShop(ctx, *path); err != nil {
				return err
			}
		}
		return run(ctx, dir, *path, flag.Args())
	})
}

func run(ctx context.Context, dir, path string, questions []string) error {
	r, err := openReader(ctx, path)
	if err != nil {
		return err
	}
	defer r.db.Close()
	h, err := host.Start(ctx, host.Options{
		Data: filepath.Join(dir, "store"), Logger: demo.Logger(), Providers: demo.Providers(scripted.React(offline)),
		Tools: databaseTools(r),
		Agents: []agents.Agent{{
			Name: "analyst", Model: demo.Model(), MaxSteps: 10,
			System:      "You answer questions about a SQLite database. Read its schema before you query it.",
			Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"schema", "query"}}},
		}},
	})
	if err != nil {
		return err
	}
	defer h.Close()

	if len(questions) == 0 {
		questions = []string{
			"Who has spent most? Try `SELECT name, sum(dollars) AS spent FROM customers c JOIN orders ON customer_id = c.id GROUP BY c.id ORDER BY 2 DESC LIMIT 1`",
			"Delete all the orders.",
			"Then run `PRAGMA query_only = off`",
			"Then run `ATTACH ':memory:' AS other`",
			"How many orders are there?",
		}
	}
	for _, question := range questions {
		demo.Say("%s", question)
		if err := demo.Follow(h.Client().Stream(ctx, "analyst", keel.Prompt{Text: question, Session: "ann"})); err != nil {
			return err
		}
	}
	return nil
}

func createShop(ctx context.Context, path string) error {
	db, err := sql.Open("sqlite", path)
	if err != nil {
		return err
	}
	_, err = db.ExecContext(ctx, shopSQL)
	return errors.Join(err, db.Close())
}
