// Command update refreshes the model table from a copy of https://models.dev/api.json.
// From the repository's root:
//
//	go run ./providers/internal/catalog/update api.json
//
// It takes new figures for the table's models, adds those released since the last check,
// retires those whose announced shutdown has passed, and prints what is left to review.
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/catalog"
)

const tablePath = "providers/internal/catalog/models.json"

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 1 {
		return errors.New("usage: go run ./providers/internal/catalog/update api.json")
	}
	source, err := os.ReadFile(args[0])
	if err != nil {
		return err
	}
	table, err := update(catalog.Embedded(), source, time.Now(), os.Stdout)
	if err != nil {
		return fmt.Errorf("%s: %w", args[0], err)
	}
	encoded, err := table.Encode()
	if err != nil {
		return err
	}
	return os.WriteFile(tablePath, encoded, 0o600)
}

// entry is a model as models.dev describes it.
type entry struct {
	Status     string
	Released   string `json:"release_date"`
	ToolCall   bool   `json:"tool_call"`
	Modalities struct{ Input []string }
	Limit      struct{ Context, Input, Output int }
	Cost       struct {
		Input, Output float64
		CacheRead     float64 `json:"cache_read"`
		CacheWrite    float64 `json:"cache_write"`
	}
	Reasoning []struct {
		Type   string
		Values []string
	} `json:"reasoning_options"`
}

// vendors is the catalogue's names for the services whose own prices the table has.
var vendors = []string{"anthropic", "openai", "google", "deepseek", "alibaba"}

// wanted matches the ids that are worth adding: general models, and no dated version.
var wanted = regexp.MustCompile(`^(claude-[a-z]+(-\d){1,2}|(gpt|gemini)-[\d.]+(-[a-z]+)?(-lite)?|deepseek-[a-z\d.-]+)$`)

// update returns a table as it should be on a date, and writes its changes to report.
func update(old catalog.Table, source []byte, now time.Time, report io.Writer) (catalog.Table, error) {
	entries, err := parse(source)
	if err != nil {
		return catalog.Table{}, err
	}
	today, yearAgo := now.Format(time.DateOnly), now.AddDate(-1, 0, 0).Format(time.DateOnly)
	table := catalog.Table{Checked: today}
	table.Retired = slices.DeleteFunc(slices.Clone(old.Retired), func(m catalog.Model) bool { return m.Retires < yearAgo })
	for _, m := range old.Models {
		e, listed := entries[m.ID]
		delete(entries, m.ID)
		switch {
		case m.Retires != "" && m.Retires <= today:
			fmt.Fprintf(report, "%s: retired on %s\n", m.ID, m.Retires)
			table.Retired = append(table.Retired, m)
			continue
		case !listed:
			fmt.Fprintf(report, "%s: not in the catalogue; see whether it has retired\n", m.ID)
		case e.Status == "deprecated" && m.Retires == "":
			fmt.Fprintf(report, "%s: deprecated; set retires to the vendor's date\n", m.ID)
		}
		if listed {
			m = e.apply(m)
		}
		table.Models = append(table.Models, m)
	}
	for id, e := range entries {
		if wanted.MatchString(id) && e.ToolCall && e.Status != "deprecated" && e.Released >= old.Checked {
			fmt.Fprintf(report, "%s: added; see which settings it refuses\n", id)
			table.Models = append(table.Models, e.apply(catalog.Model{ID: id}))
		}
	}
	slices.SortFunc(table.Models, func(a, b catalog.Model) int { return cmp.Compare(a.ID, b.ID) })
	return table, nil
}

// parse returns the vendors' models that have limits and a price, by id.
func parse(source []byte) (map[string]entry, error) {
	var services map[string]json.RawMessage
	if err := json.Unmarshal(source, &services); err != nil {
		return nil, err
	}
	entries := map[string]entry{}
	// Backward, since a later vendor resells an earlier one's models at its own price.
	for _, vendor := range slices.Backward(vendors) {
		var service struct{ Models map[string]entry }
		if err := json.Unmarshal(services[vendor], &service); err != nil {
			return nil, fmt.Errorf("the models of %s: %w", vendor, err)
		}
		for id, e := range service.Models {
			if e.Limit.Context > 0 && e.Limit.Output > 0 && e.Cost.Input > 0 {
				entries[id] = e
			}
		}
	}
	if len(entries) == 0 {
		return nil, errors.New("no model has limits and a price, so the format may have changed")
	}
	return entries, nil
}

// apply returns a row with the entry's figures.
func (e entry) apply(m catalog.Model) catalog.Model {
	m.Window, m.Output = cmp.Or(e.Limit.Input, e.Limit.Context), e.Limit.Output
	m.Vision = slices.Contains(e.Modalities.Input, "image")
	m.Price = events.Price{Input: e.Cost.Input, Output: e.Cost.Output, Cached: e.Cost.CacheRead, CacheWrite: e.Cost.CacheWrite}
	for _, option := range e.Reasoning {
		if option.Type == "effort" {
			m.Efforts = option.Values
		}
	}
	return m
}
