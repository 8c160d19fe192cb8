package main

import (
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/traffic/replay"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

type planOptions struct {
	plan.Options
	settings     review.Settings
	spec         workload.Spec
	output       configfiles.Output
	previousPath string
}

type planResult struct {
	review.Verdict
	EngineArgs   []string     `json:"engine_args"`
	File         string       `json:"file,omitzero"`
	KeptPrevious bool         `json:"kept_previous"`
	Curve        []plan.Point `json:"curve"`
	ForStart     plan.Point   `json:"prefer_start"`
	ForLatency   plan.Point   `json:"prefer_latency"`
	Warnings     []string     `json:"warnings"`
	// Replay is there only for a trace, and so is UsageFile, which has its simulated usage.
	Replay    *replay.Runs `json:"replay,omitzero"`
	UsageFile string       `json:"usage_file,omitzero"`
}

func newPlanCommand() *cobra.Command {
	var o planOptions
	cmd := &cobra.Command{
		Use:   "plan INPUT [--engine NAME] [LIMITS] [--prefer start|latency] [--max-graphs N] -o FILE",
		Short: "Choose the buckets for some traffic",
		Long: `Choose a safe set of buckets. INPUT is a usage table, a calibrated bucket file with its usage
beside it, or a trace, which is simulated and then replayed on the result. - is standard input.

With no budget, the plan is the fewest graphs that serve this traffic no slower than the engine's
default set. Where graphs are cheap, as on CUDA, it is the least step time with no more graphs than
the default has. The engine, the limits and the step times are those that INPUT was recorded with.`,
		Example: `  bucketwarm plan buckets.usage.csv -o buckets.yaml
  bucketwarm plan prod.usage.csv --max-warmup 5m -o buckets.yaml
  bucketwarm plan trace.csv --engine vllm --max-num-seqs 256 --max-num-batched-tokens 2048 -o sizes.yaml`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(cmd, args[0]) },
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.output.Path, "output", "o", "",
		"bucket `FILE` to write: .yaml, .csv or .txt (default: only print the plan)")
	flags.Float64Var(&o.MaxPaddingPct, "max-padding", 0, "the fewest graphs with at most this `PERCENT` of padding")
	flags.Var((*count)(&o.Align), "align", "make query lengths multiples of this (default: the block size)")
	flags.StringVar(&o.previousPath, "previous", "", "bucket `FILE` in use now, to keep if a new plan gains little")
	addBudgetFlags(cmd, &o.Options)
	addSlowdownFlag(cmd, &o.settings.Criteria)
	addSettingsFlags(cmd, &o.settings)
	addTrafficFlags(cmd, &o.spec)
	addForceFlag(cmd, &o.output.Force)
	addJSONFlag(cmd)
	return cmd
}

func (o *planOptions) run(cmd *cobra.Command, path string) error {
	if cmd.Flags().Changed("max-padding") && o.MaxPaddingPct == 0 {
		return errZeroBudget
	}
	subject, isTrace, err := o.open(cmd, path)
	if err != nil {
		return err
	}
	if err := o.checkOutput(path, subject); err != nil {
		return err
	}
	if o.previousPath != "" {
		o.Previous, err = readBuckets(o.previousPath, subject.Rules.Limits())
		if err != nil {
			return err
		}
	}

	var planned review.Plan
	var runs *replay.Runs
	if isTrace {
		runs = new(replay.Runs)
		planned, *runs, err = replay.Plan(subject, o.spec, o.Options)
	} else {
		planned, err = subject.Plan(o.Options)
	}
	if err != nil {
		return err
	}
	return o.finish(cmd, planned, runs)
}

// open reads the input, unless it is a trace, which it leaves in o.spec for the simulator.
func (o *planOptions) open(cmd *cobra.Command, path string) (subject review.Subject, isTrace bool, err error) {
	reshaped := !reflect.ValueOf(o.spec).IsZero()
	o.spec.Trace = path
	o.spec, err = o.spec.Hold()
	if err != nil {
		return review.Subject{}, false, err
	}
	var inputs review.Inputs
	if o.spec.Content != nil {
		inputs, err = review.DecodeTraffic(path, o.spec.Content)
	} else {
		inputs, err = review.ReadTraffic(path)
	}
	if err != nil {
		return review.Subject{}, false, err
	}
	isTrace = inputs.UsagePath == ""
	if reshaped && !isTrace {
		return review.Subject{}, false, fmt.Errorf(
			"%s is not a trace, so its rate, requests and lengths cannot be changed: leave those flags out", path)
	}
	subject, err = resolveSubject(cmd, o.settings, inputs)
	return subject, isTrace, err
}

// checkOutput refuses an output before the work of planning, rather than after it.
func (o *planOptions) checkOutput(input string, subject review.Subject) error {
	switch {
	case o.output.Path == "":
		return nil
	case o.output.Path == "-":
		return errors.New("plan prints its result on standard output: name a file in place of -")
	case input != subject.FilePath && atomicfile.SamePath(input, o.output.Path):
		return fmt.Errorf("%s is the input: write to another file", o.output.Path)
	}
	return o.output.CheckFile()
}

// finish saves the plan and prints it. runs is nil unless the input was a trace.
func (o *planOptions) finish(cmd *cobra.Command, planned review.Plan, runs *replay.Runs) error {
	result := planResult{
		Verdict:      planned.Verdict,
		EngineArgs:   planned.Subject.EngineArgs(o.output.Path),
		File:         o.output.Path,
		KeptPrevious: planned.KeptPrevious,
		Curve:        planned.Curve,
		ForStart:     planned.ForStart,
		ForLatency:   planned.ForLatency,
		Warnings:     append([]string{}, planned.Warnings...),
		Replay:       runs,
	}
	log := newLogger(cmd)
	if o.output.Path != "" {
		if err := planned.Write(cmd.Context(), o.output); err != nil {
			return err
		}
	}
	if o.output.Path != "" && runs != nil {
		if err := replay.SaveUsage(cmd.Context(), planned, o.output.Path); err != nil {
			log.Warn().Err(err).Msg("the simulated usage was not saved beside the plan")
		} else {
			result.UsageFile = configfiles.UsagePath(o.output.Path)
		}
	}
	if runs != nil && runs.Default.Skipped != (workload.Skipped{}) {
		skipped := runs.Default.Skipped
		log.Warn().Int("failed_in_trace", skipped.Failed).Int("too_long", skipped.TooLong).
			Msg("Left out requests of the trace")
	}
	for _, warning := range planned.Warnings {
		log.Warn().Msg(warning)
	}
	return printResult(cmd, result, result.writeText)
}

func (r planResult) writeText(w io.Writer) {
	writeVerdict(w, "plan", r.Verdict)
	if r.Replay != nil {
		r.writeReplay(w)
	}
	r.writeChoices(w)
	r.writeCurve(w)
	writeGrounds(w, r.Verdict)
	if r.KeptPrevious {
		fmt.Fprintln(w, "Kept the previous set: a new one would gain too little to be worth a cold compile.")
	}
	if r.UsageFile != "" {
		fmt.Fprintf(w, "Wrote %s, the simulated traffic, for check and report.\n", r.UsageFile)
	}
	if r.File != "" {
		fmt.Fprintf(w, "Wrote %s. To use it, set VLLM_HPU_BUCKET_CFG to its path for serve or run.\n", r.File)
	}
	if len(r.EngineArgs) > 1 {
		fmt.Fprintf(w, "Or give the engine: %s\n", strings.Join(r.EngineArgs, " "))
	}
}

func (r planResult) writeReplay(w io.Writer) {
	row := func(label string, planned, usual float64) {
		fmt.Fprintf(w, "%s, simulated\t%.0f ms (%+.1f%%)\t%.0f ms\n", label, planned, 100*(planned/usual-1), usual)
	}
	planned, usual := r.Replay.Plan, r.Replay.Default
	row("mean latency", planned.E2EL.Mean, usual.E2EL.Mean)
	row("p99 latency", planned.E2EL.Percentiles[99], usual.E2EL.Percentiles[99])
	row("mean time to first token", planned.TTFT.Mean, usual.TTFT.Mean)
}

// writeChoices shows what each value of --prefer gives.
func (r planResult) writeChoices(w io.Writer) {
	fmt.Fprint(w, "\n\tgraphs\twarmup\tmean latency, modelled\n")
	row := func(preference plan.Preference, point plan.Point) {
		fmt.Fprintf(w, "--prefer %s\t%d\t%s\t%+.1f%%\n",
			preference, point.Graphs, warmupText(point.WarmupSeconds), point.LatencyPct)
	}
	row(plan.PreferStart, r.ForStart)
	row(plan.PreferLatency, r.ForLatency)
}

// writeCurve draws padding against graphs, for the plan and about ten other sets.
func (r planResult) writeCurve(w io.Writer) {
	const rows, longestBar = 10, 30
	most := 1e-9
	for _, point := range r.Curve {
		most = max(most, point.PaddingPct)
	}
	fmt.Fprint(w, "\ngraphs\tpadding\n")
	every := bucketing.CeilDiv(len(r.Curve), rows)
	for i, point := range r.Curve {
		bar := strings.Repeat("#", max(0, int(longestBar*point.PaddingPct/most)))
		chosen := point.Graphs == r.Graphs && !r.KeptPrevious
		if chosen {
			bar += " the plan"
		}
		if chosen || i%every == 0 || i == len(r.Curve)-1 {
			fmt.Fprintf(w, "%d\t%.1f%%\t%s\n", point.Graphs, point.PaddingPct, bar)
		}
	}
}
