// Command bucketwarm records the shapes that an LLM server really runs, plans the buckets to
// compile for them, and warms only those.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func main() {
	cobra.EnableCommandSorting = false
	os.Exit(execute(context.Background(), os.Args[1:], os.Stdout, os.Stderr))
}

// exitCode is the error of a command that has said all there is to say.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit status %d", int(c)) }

const (
	exitNegative exitCode = 1 // the answer is no: the files differ, or the set is unsafe
	exitTrouble  exitCode = 2
)

// execute runs one command line and returns its exit code.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := newRootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	fmt.Fprintln(stderr, "bucketwarm:", err)
	if missing, ok := errors.AsType[*bucketing.MissingLimitsError](err); ok {
		fmt.Fprint(stderr, "Give them as the engine has them:")
		for _, name := range missing.Names {
			fmt.Fprintf(stderr, " --%s N", flagName(name))
		}
		fmt.Fprintln(stderr)
	}
	return int(exitTrouble)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "bucketwarm",
		Short: "Record the shapes that real traffic uses, and warm only the graphs for those",
		Example: `  bucketwarm run --auto /cache/buckets -- vllm serve MODEL
  bucketwarm calibrate -o buckets.yaml
  VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm serve`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().Bool("debug", false, "log every step")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})
	addGroup(root, "Record and serve",
		newCalibrateCommand(), newRunCommand(), newServeCommand(), newImportCommand())
	addGroup(root, "Choose and review buckets",
		newPlanCommand(), newCheckCommand(), newDiffCommand(), newReportCommand(),
		newMergeCommand(), newConvertCommand(), newBucketsCommand())
	addGroup(root, "Measure and size",
		newBenchCommand(), newSimulateCommand(), newProfileCommand(), newFitCommand(),
		newTuneCommand(), newPlaceCommand(), newDevicesCommand())
	root.AddCommand(newVersionCommand())
	return root
}

// addGroup adds commands to root, under one heading of its help.
func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
		cmd.Args = withSynopsis(cmd.Args)
		root.AddCommand(cmd)
	}
}

// withSynopsis shows how a command is called when its arguments or required flags are wrong.
func withSynopsis(check cobra.PositionalArgs) cobra.PositionalArgs {
	if check == nil {
		check = cobra.ArbitraryArgs
	}
	return func(cmd *cobra.Command, args []string) error {
		err := cmp.Or(check(cmd, args), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		if err == nil {
			return nil
		}
		return fmt.Errorf("%w\nUsage: %s\nSee '%s --help' for examples", err, cmd.UseLine(), cmd.CommandPath())
	}
}
