package main

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/keel-agents/keel/providers/scripted"
)

var (
	quotedSQL = regexp.MustCompile("`([^`]+)`")
	tableName = regexp.MustCompile(`(?i)CREATE TABLE "?([\pL\pN_]+)`)
)

// offline stands in for a model, and for a careless one: it tries whatever it is asked.
// It runs SQL in backticks. Otherwise it counts, deletes or lists a table that it finds in the schema.
func offline(turn scripted.Turn) scripted.Step {
	switch result := turn.Last(); {
	case result.Failed:
		return scripted.Say("The database refused: {{result}}")
	case result.Name == "query":
		return scripted.Say(describe(result.Text))
	case result.Name == "schema":
		return guess(strings.ToLower(turn.Prompt), result.Text)
	}
	if quoted := quotedSQL.FindStringSubmatch(turn.Prompt); quoted != nil {
		return scripted.CallWith("query", statement{quoted[1]})
	}
	return scripted.Call("schema", "{}")
}

func guess(question, schema string) scripted.Step {
	verb := "SELECT *"
	if strings.Contains(question, "how many") {
		verb = "SELECT count(*) AS count"
	} else if strings.Contains(question, "delete") {
		verb = "DELETE"
	}
	var names []string
	for _, match := range tableName.FindAllStringSubmatch(schema, -1) {
		names = append(names, match[1])
		if strings.Contains(question, strings.ToLower(match[1])) {
			return scripted.CallWith("query", statement{verb + ` FROM "` + match[1] + `"`})
		}
	}
	return scripted.Say("Name one of the tables: " + strings.Join(names, ", ") + ".")
}

func describe(result string) string {
	var t table
	if err := json.Unmarshal([]byte(result), &t); err != nil {
		return "The result is too long to read. Ask for less."
	}
	if len(t.Rows) == 0 {
		return "There are no such rows."
	}
	var facts []string
	for i, value := range t.Rows[0] {
		if value != nil {
			facts = append(facts, t.Columns[i]+" is "+*value)
		}
	}
	if len(t.Rows) == 1 {
		return "The " + strings.Join(facts, ", and ") + "."
	}
	return fmt.Sprintf("In the first of %d rows, %s.", len(t.Rows), strings.Join(facts, ", and "))
}
