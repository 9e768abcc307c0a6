// Package cli is what the runtime and kctl commands share.
//
// Begin at [Main], which runs a command and turns its error into an exit code. [Dialog] is the
// interactive side of ask, chat and watch: it follows a run and asks about its approvals. It shows
// events through a [Printer], of which there are four: [Answer.Print] streams the model's reply,
// [Transcript] prints every step, [EventLines] one line an event, and [JSONLines] CloudEvents.
//
// Text from models, tools and the store is untrusted, so it is always escaped before it reaches a terminal.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"os/user"
	"strings"
	"syscall"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

var (
	// ErrReported fails a command that has already said why.
	ErrReported = errors.New("failed")
	// ErrInterrupted is the cause of a command's context ending on Ctrl-C.
	ErrInterrupted = errors.New("interrupted")
	// ErrTerminated is the cause of a command's context ending on SIGTERM.
	ErrTerminated = errors.New("terminated")
)

type usageError struct{ error }

// Usage marks an error as a mistake in the command line, so that [Main] returns 2 for it.
func Usage(err error) error { return usageError{err} }

// Main runs a command and returns its exit code: 0, 1 for a failure, or 2 for a [Usage] error.
// The first SIGINT or SIGTERM ends the command's context; the second ends the process.
func Main(root *cobra.Command) int {
	ctx, stop := signalContext()
	defer stop()
	root.Version, root.SilenceErrors, root.SilenceUsage = keel.Version, true, true
	addHelpCommands(root)
	eachCommand(root, explainArgs)
	eachCommand(root, completeFlags)
	// Cobra checks the command, its flags and its arguments before this hook.
	parsed, own := false, root.PersistentPreRunE
	root.PersistentPreRunE = func(cmd *cobra.Command, args []string) error {
		parsed = true
		if own == nil {
			return nil
		}
		return own(cmd, args)
	}

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if !errors.Is(err, ErrReported) {
		fmt.Fprintf(os.Stderr, "%s: %s\n", root.Name(), text.Printable(err.Error()))
	}
	if _, usage := errors.AsType[usageError](err); usage || !parsed {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
		return 2
	}
	return 1
}

// explainArgs has a command show how it is called, where cobra would only count the arguments.
func explainArgs(cmd *cobra.Command) {
	if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			err := check(cmd, args)
			if err != nil && strings.Contains(err.Error(), " arg(s), ") {
				return fmt.Errorf("expected %s, and got %s", strings.TrimSuffix(cmd.UseLine(), " [flags]"), text.Count(len(args), "argument"))
			}
			return err
		}
	}
}

func eachCommand(cmd *cobra.Command, do func(*cobra.Command)) {
	do(cmd)
	for _, sub := range cmd.Commands() {
		eachCommand(sub, do)
	}
}

// UserName returns the name of the operating system's user, or "" if that is unknown.
func UserName() string {
	if u, err := user.Current(); err == nil {
		return u.Username
	}
	return ""
}

func signalContext() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			if sig == os.Interrupt {
				cancel(ErrInterrupted)
			}
			cancel(ErrTerminated)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// FromEnv sets each flag that was not given from its environment variable: --data from KEEL_DATA.
func FromEnv(flags *pflag.FlagSet, getenv func(string) string) error {
	var errs []error
	flags.VisitAll(func(f *pflag.Flag) {
		name := "KEEL_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := getenv(name); value != "" && !f.Changed && f.Name != "help" && f.Name != "version" {
			if err := flags.Set(f.Name, value); err != nil {
				errs = append(errs, Usage(fmt.Errorf("%s: %w", name, err)))
			}
		}
	})
	return errors.Join(errs...)
}

// Credentials holds the flags that authenticate a NATS connection. They are named as in the nats CLI.
type Credentials struct {
	Token string

	user, password, creds, nkey string
	tlsCert, tlsKey, tlsCA      string
	tlsFirst                    bool
	inboxPrefix                 string
}

// Register adds the flags.
func (c *Credentials) Register(flags *pflag.FlagSet) {
	flags.StringVar(&c.Token, "token", "", "NATS token")
	flags.StringVar(&c.user, "user", "", "NATS user name")
	flags.StringVar(&c.password, "password", "", "NATS password")
	flags.StringVar(&c.creds, "creds", "", "NATS credentials `file`")
	flags.StringVar(&c.nkey, "nkey", "", "NATS nkey seed `file`")
	flags.StringVar(&c.tlsCert, "tlscert", "", "TLS client certificate `file`")
	flags.StringVar(&c.tlsKey, "tlskey", "", "TLS client key `file`")
	flags.StringVar(&c.tlsCA, "tlsca", "", "TLS certificate authority `file`")
	flags.BoolVar(&c.tlsFirst, "tlsfirst", false, "begin with the TLS handshake")
	flags.StringVar(&c.inboxPrefix, "inbox-prefix", "", "the `subject` that replies arrive under (default _INBOX)")
}

// Options returns the connection options that the flags ask for.
func (c *Credentials) Options() ([]nats.Option, error) {
	options := []nats.Option{nats.Token(c.Token), nats.UserInfo(c.user, c.password)}
	if c.creds != "" {
		options = append(options, nats.UserCredentials(c.creds))
	}
	if c.nkey != "" {
		option, err := nats.NkeyOptionFromSeed(c.nkey)
		if err != nil {
			return nil, fmt.Errorf("--nkey: %w", err)
		}
		options = append(options, option)
	}
	if c.tlsCert != "" || c.tlsKey != "" {
		options = append(options, nats.ClientCert(c.tlsCert, c.tlsKey))
	}
	if c.tlsCA != "" {
		options = append(options, nats.RootCAs(c.tlsCA))
	}
	if c.tlsFirst {
		options = append(options, nats.TLSHandshakeFirst())
	}
	if c.inboxPrefix != "" {
		options = append(options, nats.CustomInboxPrefix(c.inboxPrefix))
	}
	return options, nil
}

// addHelpCommands adds the commands completion and help. Cobra's own have no examples.
func addHelpCommands(root *cobra.Command) {
	root.AddCommand(&cobra.Command{
		Use:   "completion SHELL",
		Short: "Print a completion script for bash, zsh, fish or powershell",
		Example: strings.ReplaceAll(`  source <(NAME completion bash)    in ~/.bashrc; it needs the package bash-completion
  source <(NAME completion zsh)     in ~/.zshrc, after compinit
  NAME completion fish > ~/.config/fish/completions/NAME.fish
  NAME completion powershell | Out-String | Invoke-Expression`, "NAME", root.Name()),
		ValidArgs: []string{"bash", "zsh", "fish", "powershell"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch out := cmd.OutOrStdout(); args[0] {
			case "bash":
				return root.GenBashCompletionV2(out, true)
			case "zsh":
				return root.GenZshCompletion(out)
			case "fish":
				return root.GenFishCompletion(out, true)
			default:
				return root.GenPowerShellCompletionWithDesc(out)
			}
		},
	})
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		if cmd.Name() == "help" {
			cmd.Example = "  " + root.Name() + " help completion"
			cmd.Args = func(_ *cobra.Command, args []string) error { // Or an unknown topic would exit with 0.
				_, _, err := root.Find(args)
				return err
			}
		}
	}
}

// Choices completes a flag that takes one of a few words.
func Choices(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

// completeFlags offers files only for the flags whose help says that they take one. A shell would for all.
func completeFlags(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		switch takes, _ := pflag.UnquoteUsage(flag); takes {
		case "", "file":
		case "folder":
			_ = cobra.MarkFlagDirname(cmd.LocalFlags(), flag.Name) // It fails only for a flag that is missing.
		default:
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, cobra.NoFileCompletions) // One that has its own keeps it.
		}
	})
}
