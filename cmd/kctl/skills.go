package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

const skillsTimeout = 30 * time.Second

func (a *app) skills() *cobra.Command {
	cmd := a.skillsList()
	cmd.Use, cmd.Short, cmd.Args = "skills", "List, show and check skills", cobra.NoArgs
	cmd.Example = "  kctl skills list --tag payments\n  kctl skills show refund-triage\n  kctl skills check skills"
	cmd.AddCommand(a.skillsList(), a.skillsShow(), a.skillsCheck())
	return cmd
}

func (a *app) skillsList() *cobra.Command {
	var query skills.Query
	cmd := &cobra.Command{
		Use:     "list [WORDS…]",
		Short:   "List the runtime's skills or, with words, search them",
		Example: "  kctl skills list\n  kctl skills list failed payment\n  kctl skills list --trigger event --json",
		PreRunE: func(*cobra.Command, []string) error {
			if err := skills.CheckQuery(query); err != nil {
				return cli.Usage(err)
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, words []string) error {
			ctx, cancel := context.WithTimeout(ctx, skillsTimeout)
			defer cancel()
			query.Text = strings.Join(words, " ")
			found, err := client.Skills(ctx, query)
			if err != nil {
				return err
			}
			if query == (skills.Query{}) {
				return a.printSkills(found, "The runtime has no skills. A skill is a folder with a SKILL.md, by default under ./skills.")
			}
			return a.printSkills(found, "No skill matches.")
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&query.Tag, "tag", "", "only the skills with this tag")
	flags.StringVar(&query.Category, "category", "", "only the skills in this category")
	flags.StringVar(&query.Intent, "intent", "", "only the skills with an intent pattern that fits this `prompt`")
	flags.StringVar((*string)(&query.Trigger), "trigger", "", "only this `type` of trigger: event, intent_match, schedule or manual")
	return cmd
}

func (a *app) printSkills(found []skills.Skill, none string) error {
	row := func(s skills.Skill) []string {
		return []string{
			text.Line(s.ID, 64), cmp.Or(text.Line(string(s.Trigger.Type), 20), "-"),
			cell(s.Tags, 30), text.Line(s.Description, 70),
		}
	}
	return list[skills.Skill]{columns: []string{"SKILL", "TRIGGER", "TAGS", "DESCRIPTION"}, row: row, none: none}.print(found, a.json)
}

func (a *app) skillsShow() *cobra.Command {
	return &cobra.Command{
		Use:     "show ID",
		Short:   "Print a skill as the runtime has read it",
		Example: "  kctl skills show refund-triage",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ctx, cancel := context.WithTimeout(ctx, skillsTimeout)
			defer cancel()
			skill, err := client.Skill(ctx, args[0])
			if err != nil {
				return err
			}
			if a.json {
				cli.PrintJSON(os.Stdout, skill)
				return nil
			}
			return printSkill(skill)
		}),
	}
}

func printSkill(s skills.Skill) error {
	var trigger strings.Builder
	if s.Trigger.Type != "" {
		cli.PrintJSON(&trigger, s.Trigger)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	row := func(name string, values ...string) {
		if value := text.Line(strings.Join(values, ", "), 2000); value != "" {
			fmt.Fprintf(table, "%s\t%s\n", name, value)
		}
	}
	row("id", s.ID)
	row("description", s.Description)
	row("file", s.Path)
	row("tags", s.Tags...)
	row("category", s.Category)
	row("tools", s.Tools...)
	row("dependencies", s.Dependencies...)
	row("permissions", string(s.Permissions))
	row("output_schema", string(s.OutputSchema))
	row("trigger", trigger.String())
	for _, example := range s.Examples {
		row("example", example.Input+" → "+example.Output)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	_, err := fmt.Printf("\n%s\n", text.Printable(strings.TrimSpace(s.Body)))
	return err
}

func (a *app) skillsCheck() *cobra.Command {
	return &cobra.Command{
		Use:   "check DIR",
		Short: "Check the skills in a folder, with no runtime",
		Long: `Checks the skills under a folder, or in one SKILL.md, with no runtime.

It lists those that load, prints each problem with its file and line to standard
error, and exits with 1 if there is any.`,
		Example: "  kctl skills check skills",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			found, problems := skills.Check(args[0])
			if err := a.printSkills(found, "No skills loaded."); err != nil {
				return err
			}
			for _, problem := range problems {
				fmt.Fprintln(os.Stderr, text.Printable(problem.Error()))
			}
			if len(problems) > 0 {
				return cli.ErrReported
			}
			return nil
		},
	}
}
