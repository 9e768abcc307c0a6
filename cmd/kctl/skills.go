package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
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
	var run string
	cmd := &cobra.Command{
		Use:     "list [WORDS…]",
		Short:   "List the runtime's skills or, with words, search them",
		Example: "  kctl skills list\n  kctl skills list failed payment\n  kctl skills list --trigger event --json\n  kctl skills list --run RUN",
		PreRunE: func(cmd *cobra.Command, words []string) error {
			if cmd.Flags().Changed("run") && (run == "" || len(words) > 0 || query != skills.Query{}) {
				return cli.Usage(errors.New("--run takes a run's id, and no words or filters: a run's log has only the ids of its skills"))
			}
			if err := query.Check(); err != nil {
				return cli.Usage(err)
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, words []string) error {
			ctx, cancel := context.WithTimeout(ctx, skillsTimeout)
			defer cancel()
			if run != "" {
				return a.printRunSkills(ctx, client, run)
			}
			query.Text = strings.Join(words, " ")
			found, err := client.Skills(ctx, query)
			if err != nil {
				return err
			}
			if query == (skills.Query{}) {
				err := a.printSkills(found, "The runtime has no skills. A skill is a folder with a SKILL.md, by default under ./skills.")
				return errors.Join(err, a.printSkillProblems(ctx, client))
			}
			return a.printSkills(found, "No skill matches.")
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&query.Tag, "tag", "", "only the skills with this tag")
	flags.StringVar(&query.Category, "category", "", "only the skills in this category")
	flags.StringVar(&query.Intent, "intent", "", "only the skills with an intent pattern that fits this `prompt`")
	flags.StringVar((*string)(&query.Trigger), "trigger", "", "only this `type` of trigger: event, intent_match, schedule or manual")
	flags.StringVar(&run, "run", "", "show what was available, enabled and loaded in this `run`")
	return cmd
}

// runSkill is what a run's log says of one skill.
type runSkill struct {
	ID        string `json:"id"`
	Available bool   `json:"available"`
	Enabled   bool   `json:"enabled"`
	Loaded    bool   `json:"loaded"`
	// By is what first loaded it: intent, event or manual for the skill that led the run, else dependency or model.
	By string `json:"by,omitempty"`
	// Bytes is all that the model was given of it.
	Bytes int `json:"bytes,omitempty"`
}

func (a *app) printRunSkills(ctx context.Context, client *keel.Client, run string) error {
	var found []runSkill
	var matched events.SkillMatched
	for e, err := range client.Replay(ctx, run) {
		if err != nil {
			return err
		}
		switch d := e.Data.(type) {
		case events.SkillIndexed:
			for _, id := range d.Available {
				_, enabled := slices.BinarySearch(d.Enabled, id)
				found = append(found, runSkill{ID: id, Available: true, Enabled: enabled})
			}
		case events.SkillMatched:
			matched = d
		case events.SkillLoaded:
			if i := slices.IndexFunc(found, func(s runSkill) bool { return s.ID == d.ID }); i >= 0 {
				found[i].Loaded, found[i].By, found[i].Bytes = true, cmp.Or(found[i].By, loadedBy(d, matched)), found[i].Bytes+d.Bytes
			}
		}
	}
	yes := map[bool]string{true: "yes", false: "no"}
	row := func(s runSkill) []string {
		return []string{text.Line(s.ID, 64), yes[s.Available], yes[s.Enabled], yes[s.Loaded], cmp.Or(text.Line(s.By, 20), "-"), fmt.Sprint(s.Bytes)}
	}
	return list[runSkill]{
		columns: []string{"SKILL", "AVAILABLE", "ENABLED", "LOADED", "BY", "BYTES"},
		row:     row, none: "The run has no skills: there were none when it began, or it has not begun.",
	}.print(found, a.json)
}

func loadedBy(loaded events.SkillLoaded, matched events.SkillMatched) string {
	switch {
	case loaded.CallID != "":
		return "model"
	case loaded.ID == matched.ID:
		return matched.By
	default:
		return "dependency"
	}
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

// printSkillProblems says which skills are broken, since the list lacks them or has an older version.
func (a *app) printSkillProblems(ctx context.Context, client *keel.Client) error {
	problems, err := client.SkillProblems(ctx)
	for _, problem := range problems {
		fmt.Fprintln(a.console.Log, "broken:", text.Line(problem.Message, 500))
	}
	return err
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
	if s.DisableModelInvocation {
		row("disable-model-invocation", "true")
	}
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
			found, problems := skills.CheckPath(args[0])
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

func (a *app) triggers() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "triggers",
		Short:   "List the triggers, with their lag and errors; pause and resume them",
		Example: "  kctl triggers\n  kctl triggers --json",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			triggers, err := client.Triggers(ctx)
			if err != nil {
				return err
			}
			err = list[keel.Trigger]{
				columns: []string{"TRIGGER", "ON", "AGENT", "STATE", "LAG", "WAITING", "FIRED", "FILTERED", "ERRORS", "NEXT"},
				row:     triggerRow, none: "No skill has a trigger of type event or schedule.",
			}.print(triggers, a.json)
			if !a.json {
				printTriggerErrors(triggers)
			}
			return err
		}),
	}
	cmd.AddCommand(
		&cobra.Command{Use: "list", Short: "List the triggers", Example: "  kctl triggers list", Args: cobra.NoArgs, RunE: cmd.RunE},
		a.switchTrigger("pause", "Start no runs for a trigger, and keep its events", (*keel.Client).PauseTrigger),
		a.switchTrigger("resume", "Go on from where a trigger was paused", (*keel.Client).ResumeTrigger),
	)
	return cmd
}

func (a *app) switchTrigger(verb, short string, do func(*keel.Client, context.Context, string) error) *cobra.Command {
	return &cobra.Command{
		Use:     verb + " ID",
		Short:   short,
		Example: "  kctl triggers " + verb + " refund-triage",
		Args:    cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if err := do(client, ctx, args[0]); err != nil {
				return err
			}
			a.confirm(verb+"d", receipt{Name: args[0]})
			return nil
		}),
	}
}

func triggerRow(t keel.Trigger) []string {
	state, waiting, next := "active", "-", "-"
	switch {
	case t.Paused:
		state = "paused"
	case t.Problem != "":
		state = "failing"
	case !t.Running:
		state = "no worker"
	}
	if due := cmp.Or(t.NextTick, t.NextBatch); !due.IsZero() && !t.Paused {
		next = due.Local().Format(time.DateTime)
	}
	switch {
	case t.Batches == 1:
		waiting = fmt.Sprintf("%d in 1 batch", t.Waiting)
	case t.Batches > 1:
		waiting = fmt.Sprintf("%d in %d batches", t.Waiting, t.Batches)
	}
	return []string{
		text.Line(t.ID, 64), text.Line(cmp.Or(t.Subject, t.Cron), 64), text.Line(cmp.Or(t.Agent, "-"), 64), state,
		fmt.Sprint(t.Lag), waiting, fmt.Sprint(t.Fired), fmt.Sprint(t.Filtered), fmt.Sprint(t.Errors), next,
	}
}

// printTriggerErrors goes below the table, because a reason is too long for a column.
func printTriggerErrors(triggers []keel.Trigger) {
	for _, t := range triggers {
		id := text.Line(t.ID, 64)
		if t.Problem != "" {
			fmt.Printf("\n%s cannot run: %s\n", id, text.Line(t.Problem, 1000))
		}
		if t.LastError != "" {
			fmt.Printf("\n%s, last error at %s: %s\n", id, t.LastErrorAt.Local().Format(time.DateTime), text.Line(t.LastError, 1000))
		}
	}
}

func (a *app) emit() *cobra.Command {
	var e keel.Emission
	cmd := &cobra.Command{
		Use:   "emit SUBJECT [DATA]",
		Short: "Publish a CloudEvent, for triggers and for runs that wait",
		Long:  "Publishes a CloudEvent. DATA is JSON, other text, or - for standard input.",
		Example: `  kctl emit shop.payments.failed '{"order_id": 42, "amount": 250}'
  kctl emit alerts.disk "db-1 is 95% full" --id alert-7 --source /monitoring
  kctl emit github.events - < push.json`,
		Args: cobra.MatchAll(cobra.RangeArgs(1, 2), func(_ *cobra.Command, args []string) error { return bus.CheckSubject(args[0]) }),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
			if len(args) == 2 {
				e.Data = []byte(args[1])
			}
			if string(e.Data) == "-" {
				e.Data, err = io.ReadAll(os.Stdin)
				if err != nil {
					return fmt.Errorf("read standard input: %w", err)
				}
			}
			sent, err := client.Emit(ctx, args[0], e)
			if err != nil {
				return err
			}
			subject := text.Printable(sent.Subject)
			if sent.Stream == "" {
				fmt.Fprintf(os.Stderr, "No stream holds %s, so no trigger will see this event; kctl triggers lists what is watched.\n", subject)
			}
			switch id := text.Line(sent.ID, 200); {
			case a.json:
				cli.PrintJSON(os.Stdout, sent)
			case sent.Stream != "":
				fmt.Printf("stored %s on %s in %s\n", id, subject, sent.Stream)
			default:
				fmt.Printf("published %s on %s\n", id, subject)
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&e.ID, "id", "", "the event's id; events with one source and id start one run (default random)")
	cmd.Flags().StringVar(&e.Type, "type", "", "the event's type (default SUBJECT)")
	cmd.Flags().StringVar(&e.Source, "source", "", "the event's source (default /keel/emit)")
	return cmd
}
