package main

import (
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/keel-agents/keel/internal/cli"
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
