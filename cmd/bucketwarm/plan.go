package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

type planOptions struct {
	plan.Options
	origin           configfiles.Origin
	spec             workload.Spec
	output, previous string
}

type planResult struct {
	comparison
	File         string       `json:"file,omitzero"`
	KeptPrevious bool         `json:"kept_previous"`
	Curve        []plan.Point `json:"curve"`
	Warnings     []string     `json:"warnings"`
	// Replay is there only for a trace.
	Replay *planReplay `json:"replay,omitzero"`
}

// planReplay is the trace on each set, as simulate prints it.
type planReplay struct {
	Plan    results.Run `json:"plan"`
	Default results.Run `json:"default"`
}

func newPlanCommand() *cobra.Command {
	var o planOptions
	cmd := &cobra.Command{
		Use:   "plan INPUT [--engine NAME] [LIMITS] [--max-graphs N] [--cost FILE] -o FILE",
		Short: "Choose the buckets for some traffic",
		Long: `Choose a safe set of buckets. INPUT is a usage table, a calibrated bucket file with its usage
beside it, or a trace, which is simulated and then replayed on the result.

With no budget, the plan is the fewest graphs that serve this traffic no slower than the engine's
default set. On vllm and sglang, where graphs are cheap, it is the least step time with no more
graphs than the default has. The engine and limits default to those that INPUT was recorded with.`,
		Example: `  bucketwarm plan buckets.usage.csv -o buckets.yaml
  bucketwarm plan prod.usage.csv --cost cost.yaml --max-warmup 5m -o buckets.yaml
  bucketwarm plan trace.csv --engine vllm --max-num-seqs 256 --max-num-batched-tokens 2048 -o sizes.yaml`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(cmd, args[0]) },
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.output, "output", "o", "", "bucket `FILE` to write: .yaml, .csv or .txt (default: only print the plan)")
	flags.Var((*count)(&o.MaxGraphs), "max-graphs", "the fastest set of at most this many graphs")
	flags.Var((*seconds)(&o.MaxWarmup), "max-warmup", "the fastest set that warms in this long; needs --cost")
	flags.Var((*byteSize)(&o.MaxMemoryBytes), "max-memory", "the fastest set whose graphs fit this, as in 2GiB; needs --cost")
	flags.Float64Var(&o.MaxPaddingPct, "max-padding", 0, "the fewest graphs with at most this `PERCENT` of padding")
	flags.Var((*count)(&o.Align), "align", "make query lengths multiples of this (default: the block size)")
	flags.StringVar(&o.previous, "previous", "", "bucket `FILE` in use now, to keep if a new plan gains little")
	addSlowdownFlag(cmd, &o.MaxSlowdown)
	addOriginFlags(cmd, &o.origin)
	addTrafficFlags(cmd, &o.spec)
	addCostFlag(cmd)
	addJSONFlag(cmd)
	return cmd
}

// load reads usage, or for a trace only sets up the rules and leaves the usage nil.
func (o *planOptions) load(cmd *cobra.Command, path string) (in input, err error) {
	kind, err := configfiles.KindOf(path)
	if err != nil {
		return input{}, err
	}
	switch {
	case kind != configfiles.OtherKind && !reflect.ValueOf(o.spec).IsZero():
		return input{}, fmt.Errorf("%s is not a trace, so its rate, requests and lengths cannot be changed: leave those flags out", path)
	case kind == configfiles.BucketKind:
		if in, err = loadInput(cmd, o.origin, path, ""); err == nil && in.recording.Usage == nil {
			err = fmt.Errorf("%s has no %s beside it: calibrate first, or plan from a usage table or a trace", path, configfiles.UsagePath(path))
		}
		return in, err
	case sameFile(path, o.output):
		return input{}, fmt.Errorf("%s is the input: write to another file", o.output)
	case kind == configfiles.UsageKind:
		if in.recording, err = configfiles.ReadUsage(path); err != nil {
			return input{}, err
		}
	default:
		o.spec.Trace = path
	}
	in.origin = o.origin.Or(in.recording.Origin)
	in.rules, err = newRules(cmd, in.origin)
	return in, err
}

// replay simulates the trace on buckets, or on the default set if they are nil.
func (o *planOptions) replay(cmd *cobra.Command, rules bucketing.Rules, buckets bucketing.Set) (results.Run, bucketing.Usage, error) {
	limits := simulate.WithCache(rules.Limits())
	o.spec.MaxModelLen = simulate.Longest(limits)
	requests := workload.New(o.spec)
	result, err := simulate.Run(requests.All(), simulate.Config{Rules: rules, Buckets: buckets, Cost: o.Cost, Pace: o.spec.Pace(), PrefixCaching: true})
	if buckets == nil {
		logSkipped(newLogger(cmd), requests)
	}
	if fault, ok := errors.AsType[*table.Error](requests.Err()); ok && fault.Line == 1 {
		return results.Run{}, nil, fmt.Errorf("%w\nIf it is an engine's log or profiler file, make usage of it first with bucketwarm import", fault)
	}
	run := results.NewRun(results.Simulated, o.spec, requests.Skipped, result.Summary)
	run.Engine = &result.Engine
	return run, result.Usage, errors.Join(err, requests.Err())
}

func (o *planOptions) run(cmd *cobra.Command, path string) error {
	if cmd.Flags().Changed("max-padding") && o.MaxPaddingPct == 0 || cmd.Flags().Changed("max-graphs") && o.MaxGraphs == 0 {
		return errors.New("no set fits a budget of 0: give a larger one, or leave the flag out")
	}
	in, err := o.load(cmd, path)
	if err != nil {
		return err
	}
	if recorded := in.recording.Engine; recorded != "" && countsBlocks(recorded) != countsBlocks(in.rules.Engine()) {
		return fmt.Errorf("%s was recorded on %s, whose steps are not measured as those of %s are: record on that engine, or plan from a trace",
			path, recorded, in.rules.Engine())
	}
	if o.output != "" {
		// check will judge the output by a cost file beside it.
		if err := cmp.Or(useCostBeside(cmd, o.output), checkOutput(cmd, o.output)); err != nil {
			return err
		}
	}
	cost, err := loadCost(cmd, in.rules.Limits())
	if err != nil {
		return err
	}
	o.Cost = cost
	if (o.MaxWarmup > 0 || o.MaxMemoryBytes > 0) && !cmd.Flags().Changed("cost") {
		return errors.New("a budget of warmup or memory needs measured compile times or graph memory: give --cost, from fit or import --cost")
	}
	if o.previous != "" {
		file, err := configfiles.ReadFile(o.previous)
		if err != nil {
			return err
		}
		if o.Previous, err = bucketsUnder(file, in.rules.Limits()); err != nil {
			return err
		}
	}

	result, usage := planResult{File: o.output}, in.recording.Usage
	if o.spec.Trace != "" {
		result.Replay = &planReplay{}
		if result.Replay.Default, usage, err = o.replay(cmd, in.rules, nil); err != nil {
			return err
		}
	}
	planned, err := plan.Plan(in.rules, usage, o.Options)
	if err != nil {
		return err
	}
	if result.Replay != nil {
		if result.Replay.Plan, _, err = o.replay(cmd, in.rules, planned.Buckets); err != nil {
			return err
		}
	}
	if o.output != "" {
		origin := configfiles.Origin{Engine: in.rules.Engine(), Model: in.origin.Model, Limits: in.rules.Limits()}
		if err := configfiles.WriteFile(o.output, configfiles.File{Origin: origin, Buckets: planned.Buckets, Planned: true}); err != nil {
			return err
		}
	}

	log := newLogger(cmd)
	for _, warning := range planned.Warnings {
		log.Warn().Msg(warning)
	}
	result.comparison = compareWithDefault(in.rules, cost, planned.Buckets, usage, o.output)
	result.KeptPrevious, result.Curve, result.Warnings = planned.KeptPrevious, planned.Curve, append([]string{}, planned.Warnings...)
	return printResult(cmd, result, result.writeText)
}

// countsBlocks is false of the CUDA engines, whose shapes are only requests or a step's tokens.
func countsBlocks(engine string) bool { return engine != vllm.Name && engine != sglang.Name }

func sameFile(a, b string) bool {
	first, _ := os.Stat(a) // a file that is not there is the same as none
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

func (r planResult) writeText(w io.Writer) {
	r.writeTable(w, "plan")
	if r.Replay != nil {
		for _, row := range []struct {
			label       string
			plan, usual float64
		}{
			{"mean latency", r.Replay.Plan.E2EL.Mean, r.Replay.Default.E2EL.Mean},
			{"p99 latency", r.Replay.Plan.E2EL.Percentiles[99], r.Replay.Default.E2EL.Percentiles[99]},
			{"mean time to first token", r.Replay.Plan.TTFT.Mean, r.Replay.Default.TTFT.Mean},
		} {
			fmt.Fprintf(w, "%s, simulated\t%.0f ms (%+.1f%%)\t%.0f ms\n", row.label, row.plan, 100*(row.plan/row.usual-1), row.usual)
		}
	}

	fmt.Fprint(w, "\ngraphs\tpadding\n")
	widest := max(1e-9, slices.MaxFunc(r.Curve, func(a, b plan.Point) int { return cmp.Compare(a.PaddingPct, b.PaddingPct) }).PaddingPct)
	every := bucketing.CeilDiv(len(r.Curve), 10)
	for i, point := range r.Curve {
		mark := ""
		if point.Graphs == r.Graphs && !r.KeptPrevious {
			mark = " the plan"
		}
		if mark != "" || i%every == 0 || i == len(r.Curve)-1 {
			fmt.Fprintf(w, "%d\t%.1f%%\t%s%s\n", point.Graphs, point.PaddingPct, strings.Repeat("#", max(0, int(30*point.PaddingPct/widest))), mark)
		}
	}

	fmt.Fprintf(w, "\nCost model: %s\n", oneLine(r.Cost))
	if r.KeptPrevious {
		fmt.Fprintln(w, "Kept the previous set: a new one would gain too little to be worth a cold compile.")
	}
	if r.File != "" {
		fmt.Fprintf(w, "Wrote %s. To use it, set VLLM_HPU_BUCKET_CFG to its path for serve or run.\n", r.File)
	}
	if len(r.EngineArgs) > 1 {
		fmt.Fprintf(w, "Or give the engine: %s\n", strings.Join(r.EngineArgs, " "))
	}
}
