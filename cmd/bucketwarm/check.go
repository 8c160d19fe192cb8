package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/calibrate/review"
)

type checkOptions struct {
	settings   review.Settings
	usagePath  string
	maxGraphs  int
	maxPadding float64
}

type checkResult struct {
	review.Verdict
	EngineArgs []string `json:"engine_args"`
	// Failures say why the exit code is 1: those of the verdict, and each threshold that was missed.
	Failures []string `json:"failures"`
	// Remedy says what to run next, if the set is unsafe or outdated.
	Remedy review.Remedy `json:"remedy,omitzero"`
}

func newCheckCommand() *cobra.Command {
	var o checkOptions
	cmd := &cobra.Command{
		Use:   "check FILE [--usage USAGE] [--engine NAME] [LIMITS] [-- ENGINE...]",
		Short: "Say what an engine will do with a bucket file",
		Long: `Say what an engine will do with a bucket file as it stands: which shapes have no bucket, which
buckets it drops, alters or never warms, and how much slower than on its defaults any shape can run.

The engine and limits come from the flags, then the engine's command line, then the file, then its
usage. A plan is judged by the cost and the bound that it was made with.
Exits 1 if the set is unsafe or misses a threshold, and 2 if it cannot be judged.`,
		Example: `  bucketwarm check buckets.yaml --usage prod.usage.csv --max-padding 20
  bucketwarm check buckets.yaml --engine vllm -- vllm serve MODEL --max-num-seqs 100`,
		Args: func(cmd *cobra.Command, args []string) error {
			if dash := cmd.ArgsLenAtDash(); dash >= 0 {
				args = args[:dash]
			}
			return cobra.ExactArgs(1)(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			o.settings.Command = args[1:]
			return o.run(cmd, args[0])
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.usagePath, "usage", "", "usage `FILE` to judge the set on (default: any beside the bucket file)")
	flags.Var((*count)(&o.maxGraphs), "max-graphs", "fail above this many graphs")
	flags.Float64Var(&o.maxPadding, "max-padding", 0, "fail above this `PERCENT` of padding")
	addSlowdownFlag(cmd, &o.settings.Criteria)
	addSettingsFlags(cmd, &o.settings)
	addJSONFlag(cmd)
	return cmd
}

func (o *checkOptions) run(cmd *cobra.Command, path string) error {
	subject, err := openSubject(cmd, o.settings, path, o.usagePath)
	if err != nil {
		return err
	}
	thresholds := review.Thresholds{MaxGraphs: o.maxGraphs}
	if cmd.Flags().Changed("max-padding") {
		thresholds.MaxPaddingPct = &o.maxPadding
	}
	verdict := subject.Assess()
	missed, err := verdict.Missed(thresholds)
	if err != nil {
		return err
	}
	result := checkResult{
		Verdict:    verdict,
		EngineArgs: subject.EngineArgs(path),
		Failures:   append(verdict.Failures, missed...),
	}
	if !verdict.Safe || result.outdated() {
		result.Remedy = subject.Remedy()
	}
	if err := printResult(cmd, result, result.writeText); err != nil {
		return err
	}
	if len(result.Failures) > 0 {
		return exitNegative
	}
	return nil
}

// outdated reports whether the times in the usage contradict the cost that the file carries.
func (r checkResult) outdated() bool { return r.Remeasured != nil && !r.Remeasured.Safe }

func (r checkResult) writeText(w io.Writer) {
	writeVerdict(w, "file", r.Verdict)
	writeGrounds(w, r.Verdict)
	writeList(w, "Shapes without a bucket", r.Uncovered)
	writeList(w, "Buckets that the engine cannot use as they are", r.Problems)
	writeList(w, "Buckets that are warmed though no step needs them", r.Unreachable)
	fmt.Fprintln(w)
	for _, failure := range r.Failures {
		fmt.Fprintln(w, "FAIL:", failure)
	}
	switch {
	case !r.Safe:
		fmt.Fprintf(w, "The set is unsafe. %s\n  %s\n", r.Remedy.Advice, oneLine(r.Remedy.Command))
	case r.outdated():
		fmt.Fprintf(w, "The set is safe by the cost that it was made with, and not by the times recorded since. %s\n  %s\n",
			r.Remedy.Advice, oneLine(r.Remedy.Command))
	case len(r.Failures) == 0:
		fmt.Fprintln(w, "The set is safe.")
	}
}

// writeList writes the first screenful of items, if there are any.
func writeList[T fmt.Stringer](w io.Writer, title string, items []T) {
	const most = 20
	if len(items) > 0 {
		fmt.Fprintf(w, "\n%s:\n", title)
	}
	for _, item := range items[:min(most, len(items))] {
		fmt.Fprintf(w, "  %v\n", item)
	}
	if len(items) > most {
		fmt.Fprintf(w, "  and %d more, which --json lists\n", len(items)-most)
	}
}
