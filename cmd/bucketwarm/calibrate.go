package main

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/internal/trial"
)

type calibrateOptions struct {
	trial  trial.Options
	engine trial.EngineOptions
}

func newCalibrateCommand() *cobra.Command {
	var o calibrateOptions
	cmd := &cobra.Command{
		Use:   "calibrate [flags] [-- ENGINE...]",
		Short: "Record half of a trace, plan the buckets, restart on them, and measure the other half",
		Long: `Record half of a trace, plan the buckets, restart on them, and measure the other half.

It runs the built-in engine, or the command after --. The usage is saved beside the bucket file,
and a second run adds to it. --compare then measures the engine's default buckets, and the file
once more, and says whether the file is faster, slower or within noise. The exit code is 1 if a
measured request failed.`,
		Example: `  bucketwarm calibrate -o buckets.yaml
  bucketwarm calibrate --compare --device xla --pjrt-plugin ./plugin.so --trace trace.csv --requests 400
  bucketwarm calibrate -o buckets.yaml --trace trace.csv -- vllm serve MODEL`,
		RunE: o.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.trial.Path, "output", "o", "",
		"bucket `FILE` to write (default: $VLLM_HPU_BUCKET_CFG, or buckets.yaml)")
	flags.BoolVar(&o.trial.Compare, "compare", false, "also measure the engine's default buckets, and give a verdict")
	flags.BoolVar(&o.trial.UsedOnly, "used-only", false, "keep the buckets that ran, made safe, and do not plan")
	flags.StringVar(&o.trial.CostPath, "cost", "", "cost `FILE` to plan with (default: fitted to the recorded times)")
	flags.StringVar(&o.trial.SaveCostPath, "save-cost", "",
		"`FILE` for a copy of the fitted cost (default: NAME.cost.yaml beside the bucket file)")
	addBudgetFlags(cmd, &o.trial.Plan)
	addForceFlag(cmd, &o.trial.Force)
	addEngineFlag(cmd, &o.engine.Name)
	addDecoderFlags(cmd, &o.engine.Decoder)
	addWorkloadFlags(cmd, &o.trial.Workload)
	addJSONFlag(cmd)
	return cmd
}

func (o *calibrateOptions) run(cmd *cobra.Command, args []string) error {
	if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
		return fmt.Errorf("unexpected %q: name the bucket file with -o, and give an engine's command after --", args[0])
	}
	log := newLogger(cmd)
	o.engine.Command = args
	o.engine.Log = log
	o.engine.Output = cmd.ErrOrStderr()
	o.engine.OnWarmup = warmupBar(cmd)
	engine, err := trial.NewEngine(o.engine)
	if err != nil {
		return err
	}

	var bar *progress.Bar
	if isTerminal(cmd.ErrOrStderr()) {
		bar = progress.New(cmd.ErrOrStderr(), "requests")
	}
	o.trial.Engine = engine
	o.trial.Environ = os.Environ()
	o.trial.APIKey = os.Getenv("OPENAI_API_KEY")
	o.trial.Log = log
	o.trial.OnProgress = func(done, total int) { bar.Update(done, total, "") }
	if err := checkOutput(cmd, o.trial.BucketPath()); err != nil {
		return err
	}

	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	result, err := trial.Run(ctx, o.trial)
	bar.Clear()
	if err != nil {
		return err
	}
	for _, warning := range result.Warnings {
		log.Warn().Msg(warning)
	}
	if err := printResult(cmd, result, func(w io.Writer) { describeTrial(w, result) }); err != nil {
		return err
	}
	if result.Failed() {
		return exitNegative
	}
	return nil
}

func describeTrial(w io.Writer, r trial.Result) {
	kind := "the buckets that ran"
	if r.Planned {
		kind = "a plan"
	}
	fmt.Fprintf(w, "Recorded %d requests (%d steps) to %s\n", r.Recording.Requests, r.Recording.Steps, r.UsageFile)
	fmt.Fprintf(w, "Wrote %s to %s: %d graphs, where the default has %d\n",
		kind, r.File, r.Calibrated.Graphs, r.DefaultGraphs)
	if r.CostFile != "" {
		fmt.Fprintf(w, "Wrote the fitted cost to %s\n", r.CostFile)
	}
	if s := r.Skipped; s.Failed+s.TooLong > 0 {
		fmt.Fprintf(w, "Left out %d requests that are too long, and %d that failed in the trace\n", s.TooLong, s.Failed)
	}

	fmt.Fprintln(w)
	describeMeasuredRuns(w, r.MeasuredRuns())
	fmt.Fprintln(w)

	if c := r.Comparison; c != nil {
		fmt.Fprintf(w, "Against the default: %s (%s)\n", c.Verdict, c.Reason)
	}
	fmt.Fprintf(w, "Cost model: %s\n", r.Cost)
	for _, m := range append(r.MeasuredRuns(), r.Recording) {
		for _, cause := range slices.Sorted(maps.Keys(m.Failures)) {
			fmt.Fprintf(w, "%d requests failed: %s\n", m.Failures[cause], cause)
		}
	}
	if r.Prediction != nil {
		describePrediction(w, *r.Prediction)
	}
	if r.NoCompileCost {
		fmt.Fprintf(w, "The %s backend has no compile cost to save: it interprets its graphs. "+
			"--device xla compiles them.\n", r.Device)
	}
}

// describeMeasuredRuns prints a column for each run.
func describeMeasuredRuns(w io.Writer, runs []trial.Measured) {
	fmt.Fprintf(w, "Measured on %d other requests", runs[0].Requests)
	for _, title := range []string{"calibrated", "default", "calibrated again"}[:len(runs)] {
		fmt.Fprint(w, "\t", title)
	}
	fmt.Fprintln(w)

	row := func(label string, cell func(m trial.Measured) string) {
		fmt.Fprint(w, label)
		for _, m := range runs {
			fmt.Fprint(w, "\t", cell(m))
		}
		fmt.Fprintln(w)
	}
	pair := func(mean, p99 float64) string { return fmt.Sprintf("%.1f / %.1f", mean, p99) }
	row("Graphs", func(m trial.Measured) string { return fmt.Sprint(m.Graphs) })
	row("Seconds to ready", func(m trial.Measured) string { return fmt.Sprintf("%.2f", m.ReadySeconds) })
	if runs[0].GraphBytes > 0 {
		row("Graph memory", func(m trial.Measured) string { return humanize.IBytes(uint64(m.GraphBytes)) })
	}
	row("Compiles while serving", func(m trial.Measured) string { return fmt.Sprint(m.RuntimeCompiles) })
	row("Failed requests", func(m trial.Measured) string { return fmt.Sprint(m.Failed) })
	row("First token, mean / p99 ms", func(m trial.Measured) string { return pair(m.MeanTTFT, m.P99TTFT) })
	row("Latency, mean / p99 ms", func(m trial.Measured) string { return pair(m.MeanLatency, m.P99Latency) })
	row("Padding, modelled", func(m trial.Measured) string { return fmt.Sprintf("%.1f%%", m.PaddingPct) })
}

func describePrediction(w io.Writer, p trial.Prediction) {
	step, warmup := p.Step, p.Warmup
	fmt.Fprintf(w, "Step time: %.3f ms predicted, %.3f measured (%+.1f%%)\n", step.Predicted, step.Measured, step.ErrorPct)
	if warmup.Measured > 0 {
		fmt.Fprintf(w, "Warmup: %.1f s predicted, %.1f measured (%+.1f%%)\n",
			warmup.Predicted, warmup.Measured, warmup.ErrorPct)
	}
}
