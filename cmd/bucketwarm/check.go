package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

type checkOptions struct {
	origin                  configfiles.Origin
	usage                   string
	maxGraphs               int
	maxPadding, maxSlowdown float64
}

type checkResult struct {
	comparison
	Safe bool `json:"safe"`
	// Failures say why the exit code is 1.
	Failures []string `json:"failures"`
	planned  bool
}

func newCheckCommand() *cobra.Command {
	var o checkOptions
	cmd := &cobra.Command{
		Use:   "check FILE [--usage USAGE] [--engine NAME] [LIMITS] [-- ENGINE...]",
		Short: "Say what an engine will do with a bucket file",
		Long: `Say what an engine will do with a bucket file as it stands: which shapes have no bucket, which
buckets it drops, alters or never warms, and how much slower than on its defaults any shape can run.

The engine and limits come from the flags, then the engine's command line, then the file.
Exits 1 if the set is unsafe or misses a threshold.`,
		Example: `  bucketwarm check buckets.yaml --usage prod.usage.csv --max-padding 20
  bucketwarm check buckets.yaml --engine vllm -- vllm serve MODEL --max-num-seqs 100`,
		Args: func(cmd *cobra.Command, args []string) error {
			if dash := cmd.ArgsLenAtDash(); dash >= 0 {
				args = args[:dash]
			}
			return cobra.ExactArgs(1)(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(cmd, args[0], args[1:]) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.usage, "usage", "", "usage `FILE` to measure padding on (default: any beside the bucket file)")
	flags.Var((*count)(&o.maxGraphs), "max-graphs", "fail above this many graphs")
	flags.Float64Var(&o.maxPadding, "max-padding", 0, "fail above this `PERCENT` of padding")
	addSlowdownFlag(cmd, &o.maxSlowdown)
	addOriginFlags(cmd, &o.origin)
	addCostFlag(cmd)
	addJSONFlag(cmd)
	return cmd
}

func addSlowdownFlag(cmd *cobra.Command, bound *float64) {
	cmd.Flags().Float64Var(bound, "max-slowdown", bucketing.DefaultMaxSlowdown, "most `TIMES` that any shape may cost against the default set")
}

// load reads the file under the limits that run would find for the same engine command.
func (o *checkOptions) load(cmd *cobra.Command, path string, command []string) (input, error) {
	if len(command) == 0 {
		return loadInput(cmd, o.origin, path, o.usage)
	}
	file, err := configfiles.ReadFile(path)
	if err != nil {
		return input{}, err
	}
	// The file knows the engine better than this machine, which is seldom the server.
	line := cmdline.Command{Args: command, Env: os.Environ()}
	name, limits, err := known.Expect(o.origin.Engine, file.Or(impliedBy(path)).Engine, line, file.Limits)
	if err != nil {
		return input{}, err
	}
	running := o.origin.Or(configfiles.Origin{Engine: name, Limits: limits})
	in, err := loadInput(cmd, running, path, o.usage)
	if err == nil && in.origin.Limits != running.Limits { // the file's modes are not the engine's
		in.rules, err = newRules(cmd, running)
	}
	return in, err
}

func (o *checkOptions) run(cmd *cobra.Command, path string, command []string) error {
	if !(o.maxSlowdown >= 1 && o.maxPadding >= 0) {
		return errors.New("--max-slowdown must be 1 or more, and --max-padding 0 or more")
	}
	in, err := o.load(cmd, path, command)
	if err != nil {
		return err
	}
	limitsPadding := cmd.Flags().Changed("max-padding")
	if limitsPadding && in.recording.Usage.Steps() == 0 {
		return errors.New("--max-padding needs traffic to measure: give --usage")
	}
	if text, _ := os.ReadFile(path); impliedBy(path).Engine == in.rules.Engine() && (!utf8.Valid(text) || bytes.HasPrefix(text, []byte("\ufeff"))) {
		log := newLogger(cmd)
		log.Warn().Msgf("given %s directly, the engine crashes on its encoding: load it through run, or rewrite it with convert", path)
	}
	cost, err := loadCost(cmd, in.rules.Limits())
	if err != nil {
		return err
	}

	result := checkResult{comparison: compareWithDefault(in.rules, cost, in.file.Buckets, in.recording.Usage, path), Failures: []string{}, planned: in.file.Planned}
	result.Safe = result.Safety.Safe(o.maxSlowdown)
	for _, test := range []struct {
		failed bool
		why    string
	}{
		{!result.Covered, "some shapes have no bucket"},
		{len(result.Problems) > 0, "the engine cannot use every bucket as it is"},
		{!bucketing.Safety{Covered: true, WorstSlowdown: result.WorstSlowdown}.Safe(o.maxSlowdown), fmt.Sprintf("%v runs %.2f times slower than on the default set; the bound is %g", result.Slowest, result.WorstSlowdown, o.maxSlowdown)},
		{o.maxGraphs > 0 && result.Graphs > o.maxGraphs, fmt.Sprintf("%d graphs are more than %d", result.Graphs, o.maxGraphs)},
		{limitsPadding && result.PaddingPct > o.maxPadding, fmt.Sprintf("%.2f%% of padding is more than %g%%", result.PaddingPct, o.maxPadding)},
	} {
		if test.failed {
			result.Failures = append(result.Failures, test.why)
		}
	}
	if err := printResult(cmd, result, result.writeText); err != nil || len(result.Failures) == 0 {
		return err
	}
	return exitNegative
}

func (r checkResult) writeText(w io.Writer) {
	r.writeTable(w, "file")
	fmt.Fprintf(w, "\nCost model: %s\n", oneLine(r.Cost))
	writeList(w, "Shapes without a bucket", r.Uncovered)
	writeList(w, "Buckets that the engine cannot use as they are", r.Problems)
	writeList(w, "Buckets that are warmed though no step needs them", r.Unreachable)
	fmt.Fprintln(w)
	for _, failure := range r.Failures {
		fmt.Fprintln(w, "FAIL:", failure)
	}
	switch {
	case !r.Safe && r.planned && r.Covered && len(r.Problems) == 0:
		fmt.Fprintln(w, "The set is unsafe by this cost model and bound. If plan had --cost or --max-slowdown, give check the same.")
	case !r.Safe:
		fmt.Fprintln(w, "The set is unsafe. plan makes a safe one from usage or a trace.")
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
