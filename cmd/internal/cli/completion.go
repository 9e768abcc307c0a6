package cli

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// addHelpers adds the commands completion and help. Cobra's own have no examples.
func addHelpers(root *cobra.Command) {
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
