package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

// list is how a command shows its items to people.
type list[T any] struct {
	columns []string
	row     func(T) []string
	// none is said if there are no items.
	none string
}

// print writes a table, or a line of JSON for each item.
func (l list[T]) print(items []T, asJSON bool) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	switch {
	case asJSON:
		for _, item := range items {
			cli.PrintJSON(os.Stdout, item)
		}
	case len(items) == 0:
		fmt.Fprintln(os.Stderr, l.none)
	default:
		fmt.Fprintln(table, strings.Join(l.columns, "\t"))
		for _, item := range items {
			fmt.Fprintln(table, strings.Join(l.row(item), "\t"))
		}
	}
	return table.Flush()
}

// cell fits some names in a column.
func cell(names []string, width int) string {
	return cmp.Or(text.Line(strings.Join(names, ","), width), "-")
}

// receipt names what a request changed.
type receipt struct {
	Run    string `json:"run,omitempty"`
	CallID string `json:"call_id,omitempty"`
	Name   string `json:"name,omitempty"`
	OK     bool   `json:"ok"`
}

// confirm says that a request was carried out.
func (a *app) confirm(did string, r receipt) {
	if r.OK = true; a.json {
		cli.PrintJSON(a.console.Out, r)
	} else {
		fmt.Fprintln(a.console.Out, did, text.Line(r.Run+" "+r.CallID+" "+r.Name, 200))
	}
}

// printer returns the one for people, unless --json is set.
func (a *app) printer(forPeople cli.Printer) cli.Printer {
	if a.json {
		return cli.JSONLines(os.Stdout)
	}
	return forPeople
}
