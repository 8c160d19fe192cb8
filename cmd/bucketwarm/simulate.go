package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

type simulateOptions struct {
	spec        workload.Spec
	settings    review.Settings
	config      simulate.Config
	compileTime time.Duration
	bucketPath  string
	usage       configfiles.Output
	results     resultOptions
}

func newSimulateCommand() *cobra.Command {
	var o simulateOptions
	o.results.output.Simulated = true
	cmd := &cobra.Command{
		Use:   "simulate [--trace FILE] [--engine NAME] [LIMITS] [--buckets FILE] [-o USAGE]",
		Short: "Replay a workload without a server, for its usage and its latency",
		Long: `Replay a workload through the scheduler that serve uses, with a cost model in place of the device.
Each pass costs its bucket in --buckets, or in the engine's default set, and a pass without one
stalls for a compile. Every figure is simulated, and as good as the cost model.`,
		Example: `  bucketwarm simulate --trace trace.csv --engine vllm-gaudi --max-num-seqs 128 \
    --max-num-batched-tokens 2048 --max-model-len 8192 --block-size 128 --kv-blocks 3584 -o trace.usage.csv
  bucketwarm simulate --trace trace.csv --buckets buckets.yaml --speed 1.3`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.bucketPath, "buckets", "", "bucket `FILE` that is warm (default: the engine's default set)")
	flags.StringVarP(&o.usage.Path, "output", "o", "", "write the usage to `FILE`, named like NAME.usage.csv")
	flags.Var((*seconds)(&o.compileTime), "compile-time",
		fmt.Sprintf("stall of a compile (default: the cost model's, or %d s)", simulate.DefaultCompileSeconds))
	addSchedulerFlags(cmd, &o.config.Policy, &o.config.PrefixCaching)
	addWorkloadFlags(cmd, &o.spec)
	addSettingsFlags(cmd, &o.settings)
	o.results.addFlags(cmd)
	return cmd
}

func (o *simulateOptions) run(cmd *cobra.Command) error {
	if err := o.checkOutputs(cmd); err != nil {
		return err
	}
	subject, err := openSubject(cmd, o.settings, o.bucketPath, "")
	if err != nil {
		return err
	}
	o.config.Rules = subject.Rules
	o.config.Cost = subject.Criteria.Cost
	o.config.CompileSeconds = o.compileTime.Seconds()
	o.config.Collector = &o.results.collector
	if o.bucketPath != "" {
		o.config.Buckets = bucketing.NewSet(subject.File.Buckets...) // never nil, which means the default set
	}

	replay := simulate.Replay
	if o.results.output.Path != "" {
		replay = simulate.ReplayInDetail
	}
	outcome, err := replay(o.spec, o.config)
	if err != nil {
		return err
	}
	log := newLogger(cmd)
	for _, note := range outcome.Notes {
		log.Warn().Msg(note)
	}
	if o.usage.Path != "" {
		if err := o.usage.WriteUsage(cmd.Context(), configfiles.NewSimulation(subject.Origin, outcome.Usage)); err != nil {
			return err
		}
	}
	outcome.Run.Model = subject.Origin.Model
	return o.results.finish(cmd, outcome.Run)
}

func (o *simulateOptions) checkOutputs(cmd *cobra.Command) error {
	if err := o.results.prepare(cmd); err != nil {
		return err
	}
	if o.usage.Path == "" {
		return nil
	}
	if o.results.output.Path != "" && atomicfile.SamePath(o.usage.Path, o.results.output.Path) {
		return fmt.Errorf("%s cannot hold both the usage and the results: name two files", o.usage.Path)
	}
	if err := checkOutput(cmd, o.usage.Path); err != nil {
		return err
	}
	o.usage.Force = o.results.output.Force
	return o.usage.CheckUsage()
}
