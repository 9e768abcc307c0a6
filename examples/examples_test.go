// Package examples_test builds each example, and runs it as a user would.
package examples_test

import (
	"database/sql"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"
)

func TestWeather(t *testing.T) {
	t.Parallel()
	weather := build(t, ".", "./weather")

	t.Run("offline", func(t *testing.T) {
		out := run(t, nil, weather)
		inOrder(t, out, "umbrella, by intent", "Take one: the chance of rain is 85%", "Leave it at home", "It is 17 °C")
		assert.Equal(t, 2, strings.Count(out, "skill.matched"), "the last question names no umbrella")
	})
	t.Run("the tool fails", func(t *testing.T) {
		inOrder(t, run(t, nil, weather, "An umbrella in Oslo?"), "weather error", `I cannot tell: no forecast for "Oslo"`)
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "Advise an umbrella", "weather", `{"city": "Paris"}`, "I read %s")
		inOrder(t, run(t, env, weather, "An umbrella?"), "completed: I read", `celsius\":17`)
	})
	t.Run("a vendor with no key", func(t *testing.T) {
		out, err := try(t, []string{"MODEL=anthropic/some-model"}, weather)
		require.Error(t, err)
		assert.Contains(t, out, "ANTHROPIC_API_KEY")
	})
}

func TestDatabase(t *testing.T) {
	t.Parallel()
	database := build(t, ".", "./database")

	t.Run("offline", func(t *testing.T) {
		inOrder(t, run(t, nil, database), "The name is Bashir, and spent is 135.5.",
			"DELETE", "not authorized", "PRAGMA", "not authorized", "ATTACH", "not authorized", "The count is 5.")
	})
	t.Run("your own file stays as it is", func(t *testing.T) {
		dir := t.TempDir()
		path, other := filepath.Join(dir, "my #1 notes.db"), filepath.Join(dir, "other.db")
		db, err := sql.Open("sqlite", path)
		require.NoError(t, err)
		_, err = db.Exec(`CREATE TABLE notes (body); INSERT INTO notes VALUES ('a'), (NULL)`)
		require.NoError(t, err)
		require.NoError(t, db.Close())
		before, err := os.ReadFile(path)
		require.NoError(t, err)

		refused := []string{
			"UPDATE notes SET body = 1", "DROP TABLE notes", "SELECT 1; DELETE FROM notes", "WITH n AS (SELECT 1) INSERT INTO notes SELECT * FROM n",
			"CREATE TEMP TABLE t (x)", "PRAGMA user_version = 1", "SELECT * FROM pragma_database_list", "BEGIN EXCLUSIVE",
			"ATTACH '" + other + "' AS other", "VACUUM INTO '" + other + "'", "SELECT randomblob(2000000)",
		}
		args := []string{"-db", path}
		for _, statement := range refused {
			args = append(args, "`"+statement+"`")
		}
		endless := "`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n`"
		out := run(t, nil, database, append(args, endless, "Show the notes.", "How many notes?")...)

		assert.Equal(t, len(refused), strings.Count(out, "The database refused"))
		inOrder(t, out, "In the first of 100 rows", `[["a"],[null]]`, "The count is 2.")
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, before, after)
		assert.NoFileExists(t, other)
	})
	t.Run("a missing file", func(t *testing.T) {
		out, err := try(t, nil, database, "-db", "missing.db")
		require.Error(t, err)
		assert.Contains(t, out, "cannot read missing.db")
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "Read its schema", "query", `{"sql": "SELECT city FROM customers WHERE id = 2"}`, "I read %s")
		inOrder(t, run(t, env, database, "Where is Bashir?"), "completed: I read", "Cairo")
	})
}

func TestPayments(t *testing.T) {
	t.Parallel()
	payments := build(t, ".", "./payments")

	t.Run("approved", func(t *testing.T) {
		out := run(t, nil, payments)
		inOrder(t, out, "order-2 approval.requested", "kill -9", "Keel is process", "approved: true, by back-office",
			"price $20, charged $20, lookups 1, refunds 1", "price $250, charged $250, lookups 1, refunds 1",
			"price $80, charged $0, lookups 1, refunds 0")
		for _, verdict := range []string{`order-1 {"action":"refunded"`, `order-2 {"action":"refunded"`, `order-3 {"action":"retry"`} {
			inOrder(t, out, "The verdicts", verdict)
		}
		assert.Equal(t, 1, strings.Count(out, "approval.requested"))
	})
	t.Run("denied", func(t *testing.T) {
		inOrder(t, run(t, nil, payments, "-deny"), "refund denied", `order-2 {"action":"escalate"`, "Finance must look",
			"price $250, charged $500, lookups 1, refunds 0")
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "compare what was charged", "lookup_order", "{}", `{"action": "none", "reason": %s}`)
		inOrder(t, run(t, env, payments), "The verdicts", `order-2 {"action":"none"`, `charged\":500`)
	})
}

func TestOnCall(t *testing.T) {
	t.Parallel()
	oncall := build(t, ".", "./oncall")

	t.Run("approved", func(t *testing.T) {
		inOrder(t, run(t, nil, oncall), "A diagnosis of checkout begins", "kill -9", "Keel is process", "posts its result",
			"incident-checkout: may I roll_back", "v41", "/#/runs/r_", "answers: approve",
			"incident-checkout completed: 200 alerts, because release v42 leaks database connections. It is rolled back to v41.",
			"diagnoses 1, rollbacks 1")
	})
	t.Run("denied", func(t *testing.T) {
		inOrder(t, run(t, nil, oncall, "-deny"), "answers: deny", "a person must take over", "diagnoses 1, rollbacks 0")
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "These alerts are one incident", "diagnose", "{}", "I read %s")
		inOrder(t, run(t, env, oncall), "kill -9", "completed: I read", "leaks database connections", "diagnoses 1, rollbacks 0")
	})
}

func TestReview(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	review := build(t, ".", "./review")

	t.Run("offline", func(t *testing.T) {
		out := run(t, nil, review)
		inOrder(t, out, "401", "202", "pr-1 tool.call exec_async", "security run.ended completed: No risks.", "pr-1 run.ended completed: Approve.",
			"pr-2 run.ended completed: Request changes. The tests say: FAIL: total 3 4 is 7, not 12.", `passes in: eval "expr $1 + $2"`,
			"work/pr-2: .git test.sh total.sh", "work/pr-1: .git test.sh total.sh")
		assert.NotContains(t, out, "pr-3")
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "give the diff to the security agent", "exec", `{"command": "basename \"$PWD\""}`, "I am in %s")
		inOrder(t, run(t, env, review), `completed: I am in "pr-1`, `completed: I am in "pr-2`)
	})
}

func TestSupport(t *testing.T) {
	t.Parallel()
	support := build(t, ".", "./support")

	t.Run("offline", func(t *testing.T) {
		inOrder(t, run(t, nil, support),
			`acme/ann sees: completed "You ordered one anvil`, `globex/ann sees: completed "You ordered one hammock`,
			"acme/ann reads the run: 200", "acme/ann reads what the model was sent: 403", "acme/bob reads the run: 404",
			"globex/ann reads the run: 404", "pat reads what the model was sent: 200",
			"cancel_order waits, self: true", "acme/bob approves: 200", "Your rocket is cancelled.",
			"refund waits, self: false", "acme/ann approves: 403", "sam approves: 404", "pat approves: 200", "You get $120 back.")
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "You are the support desk of", "find_order", "{}", "I read %s")
		inOrder(t, run(t, env, support), "acme/ann sees", "I read", "anvil", "globex/ann sees", "I read", "hammock")
	})
}

func TestNode(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("node"); err != nil {
		t.Skip("node is not installed")
	}
	if _, err := os.Stat("node/node_modules/@nats-io/transport-node"); err != nil {
		t.Skip("the NATS client is not installed; run npm install in examples/node")
	}
	main, err := filepath.Abs("node/main.js")
	require.NoError(t, err)
	runtime := "RUNTIME=" + build(t, "..", "./cmd/runtime")

	t.Run("offline", func(t *testing.T) {
		out := run(t, []string{runtime}, "node", main)
		inOrder(t, out, `tool is asked for order "7", in the session ann`, "answer I called lookup_order", "shipped", "answer I called", "no such order")
		inOrder(t, out, "subscriber run.started", `subscriber tool.call lookup_order {"id":"7"}`, "tool.result ok", "run.ended", "tool.result error")
	})
	t.Run("a model server", func(t *testing.T) {
		env := modelServer(t, "Where is order 7?", "lookup_order", `{"id": "8"}`, "I read %s")
		inOrder(t, run(t, append(env, runtime), "node", main), "answer I read", "being packed")
	})
}
