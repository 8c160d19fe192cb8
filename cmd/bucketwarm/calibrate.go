package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/dustin/go-humanize"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/cpu"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/progress"
	"github.com/bucketwarm/bucketwarm/internal/trial"
)

// How much of the built-in trace is sent by default. The cpu backend has no compile cost to show,
// so it gets a quarter of a minute: fewer requests, at a load that one core keeps up with.
const (
	tourRequests    = 400
	cpuTourRequests = 150
	cpuTourSpeed    = 2
)

type calibrateOptions struct {
	trial.Options
	decoder decoder.Options
	engine  string
}

func newCalibrateCommand() *cobra.Command {
	var o calibrateOptions
	cmd := &cobra.Command{
		Use:   "calibrate [flags] [-- ENGINE...]",
		Short: "Record half of a trace, plan the buckets, restart on them, and measure the other half",
		Long: `Record half of a trace, plan the buckets, restart on them, and measure the other half.

It runs the built-in engine, or the command after --. The usage is saved beside the bucket file,
and a second run adds to it. The exit code is 1 if a measured request failed.`,
		Example: `  bucketwarm calibrate -o buckets.yaml
  bucketwarm calibrate --compare --device xla --pjrt-plugin ./plugin.so --trace trace.csv --requests 400
  bucketwarm calibrate -o buckets.yaml --trace trace.csv -- vllm serve MODEL`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
				return fmt.Errorf("unexpected %q: name the bucket file with -o, and give an engine's command after --", args[0])
			}
			return o.run(cmd, args)
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.Path, "output", "o", "", "bucket `FILE` to write (default: $VLLM_HPU_BUCKET_CFG, or buckets.yaml)")
	flags.BoolVar(&o.Compare, "compare", false, "also measure the engine's default buckets")
	flags.BoolVar(&o.UsedOnly, "used-only", false, "keep the buckets that ran, made safe, and do not plan")
	flags.Var((*count)(&o.MaxGraphs), "max-graphs", "plan the fastest set of at most this many graphs")
	flags.StringVar(&o.CostPath, "cost", "", "cost `FILE` to plan with (default: fitted to the timed steps on xla, else NAME.cost.yaml if it exists, else the reference cost)")
	flags.StringVar(&o.SaveCostPath, "save-cost", "", "`FILE` for the fitted cost (default: NAME.cost.yaml beside the bucket file)")
	addEngineFlag(cmd, &o.engine)
	addDecoderFlags(cmd, &o.decoder)
	addWorkloadFlags(cmd, &o.Workload)
	addJSONFlag(cmd)
	return cmd
}

func (o *calibrateOptions) run(cmd *cobra.Command, command []string) error {
	if err := o.configure(cmd, command); err != nil {
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	var bar *progress.Bar
	if isTerminal(cmd.ErrOrStderr()) {
		bar = progress.New(cmd.ErrOrStderr(), "requests")
	}
	o.OnProgress = func(done, total int) { bar.Update(done, total, "") }
	result, err := trial.Run(ctx, o.Options)
	bar.Clear()
	if errors.Is(err, context.Canceled) {
		return fmt.Errorf("interrupted; any traffic so far is in %s", configfiles.UsagePath(o.Path))
	} else if err != nil {
		return err
	}
	for _, warning := range result.Warnings {
		o.Log.Warn().Msg(warning)
	}
	if err := printResult(cmd, result, func(w io.Writer) { describeTrial(w, result) }); err != nil {
		return err
	}
	if result.Calibrated.Failed > 0 || result.Default != nil && result.Default.Failed > 0 {
		return exitNegative
	}
	return nil
}

func (o *calibrateOptions) configure(cmd *cobra.Command, command []string) error {
	if _, err := configfiles.ReadEnv(); err != nil {
		return err
	}
	o.Environ, o.APIKey, o.Log = os.Environ(), os.Getenv("OPENAI_API_KEY"), newLogger(cmd)
	o.Path = cmp.Or(o.Path, os.Getenv("VLLM_HPU_BUCKET_CFG"), "buckets.yaml")
	o.SaveCostPath = cmp.Or(o.SaveCostPath, costPath(o.Path))
	if filepath.Clean(o.SaveCostPath) == filepath.Clean(o.Path) {
		return fmt.Errorf("%s cannot hold both the buckets and the cost: give --save-cost another file", o.Path)
	}
	for _, path := range []string{o.Path, o.SaveCostPath} {
		if err := checkOutput(cmd, path); err != nil && (path == o.Path || o.CostPath == "") {
			return err
		}
	}

	// The engine's own news would bury the trial's.
	engineLog, engineOutput := o.Log.Level(zerolog.WarnLevel), io.Discard
	if o.Log.GetLevel() == zerolog.DebugLevel {
		engineLog, engineOutput = o.Log, cmd.ErrOrStderr()
	}
	if spec := &o.Workload; spec.Trace == "" && spec.Duration == 0 {
		if len(command) == 0 && o.decoder.Device == cpu.Name {
			spec.Requests = cmp.Or(spec.Requests, cpuTourRequests)
			if spec.Rate == 0 {
				spec.Speed = cmp.Or(spec.Speed, cpuTourSpeed)
			}
		}
		spec.Requests = cmp.Or(spec.Requests, tourRequests)
	}
	if len(command) == 0 {
		if cmp.Or(o.engine, builtin.Name) != builtin.Name {
			return fmt.Errorf("give the command that starts %s after --", o.engine)
		}
		o.Engine = trial.Builtin{Decoder: o.decoder, Log: engineLog, OnProgress: warmupBar(cmd)}
		return nil
	}
	if o.decoder != (decoder.Options{Device: cpu.Name, VisibleGPUs: o.decoder.VisibleGPUs}) || o.engine == builtin.Name {
		return errors.New("the device, model and limit flags are for the built-in engine, which needs no command: give another engine its own flags, after --")
	}
	o.Engine = trial.Wrapped{Engine: o.engine, Command: cmdline.Command{Args: command}, Log: engineLog, Stdout: engineOutput, Stderr: engineOutput}
	return nil
}

func describeTrial(w io.Writer, r trial.Result) {
	kind := "the buckets that ran"
	if r.Planned {
		kind = "a plan"
	}
	fmt.Fprintf(w, "Recorded %d requests (%d steps) to %s\n", r.Recording.Requests, r.Recording.Steps, r.UsageFile)
	fmt.Fprintf(w, "Wrote %s to %s: %d graphs, where the default has %d\n", kind, r.File, r.Calibrated.Graphs, r.DefaultGraphs)
	if r.CostFile != "" {
		fmt.Fprintf(w, "Wrote the fitted cost to %s\n", r.CostFile)
	}
	if s := r.Skipped; s.Failed+s.TooLong > 0 {
		fmt.Fprintf(w, "Left out %d requests that are too long, and %d that failed in the trace\n", s.TooLong, s.Failed)
	}

	runs := []trial.Measured{r.Calibrated}
	fmt.Fprintf(w, "\nMeasured on %d other requests\tcalibrated", r.Calibrated.Requests)
	if r.Default != nil {
		runs = append(runs, *r.Default)
		fmt.Fprint(w, "\tdefault")
	}
	row := func(label string, cell func(m trial.Measured) string) {
		fmt.Fprint(w, "\n", label)
		for _, m := range runs {
			fmt.Fprint(w, "\t", cell(m))
		}
	}
	row("Graphs", func(m trial.Measured) string { return fmt.Sprint(m.Graphs) })
	row("Seconds to ready", func(m trial.Measured) string { return fmt.Sprintf("%.2f", m.ReadySeconds) })
	if r.Calibrated.GraphBytes > 0 {
		row("Graph memory", func(m trial.Measured) string { return humanize.IBytes(uint64(m.GraphBytes)) })
	}
	row("Compiles while serving", func(m trial.Measured) string { return fmt.Sprint(m.RuntimeCompiles) })
	row("Failed requests", func(m trial.Measured) string { return fmt.Sprint(m.Failed) })
	row("First token, mean / p99 ms", func(m trial.Measured) string { return fmt.Sprintf("%.1f / %.1f", m.MeanTTFT, m.P99TTFT) })
	row("Latency, mean / p99 ms", func(m trial.Measured) string { return fmt.Sprintf("%.1f / %.1f", m.MeanLatency, m.P99Latency) })
	row("Padding, modelled", func(m trial.Measured) string { return fmt.Sprintf("%.1f%%", m.PaddingPct) })
	fmt.Fprintf(w, "\n\nCost model: %s\n", r.Cost)

	for _, m := range append(runs, r.Recording) {
		for _, cause := range slices.Sorted(maps.Keys(m.Failures)) {
			fmt.Fprintf(w, "%d requests failed: %s\n", m.Failures[cause], cause)
		}
	}
	if p := r.Prediction; p != nil {
		fmt.Fprintf(w, "Step time: %.3f ms predicted, %.3f measured (%+.1f%%)\n", p.Step.Predicted, p.Step.Measured, p.Step.ErrorPct)
		fmt.Fprintf(w, "Warmup: %.1f s predicted, %.1f measured (%+.1f%%)\n", p.Warmup.Predicted, p.Warmup.Measured, p.Warmup.ErrorPct)
	}
	if r.NoCompileCost {
		fmt.Fprintf(w, "The %s backend has no compile cost to save: it interprets its graphs. --device xla compiles them.\n", r.Device)
	}
}
