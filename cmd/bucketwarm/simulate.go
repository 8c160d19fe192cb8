package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/simulate"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

type simulateOptions struct {
	resultOptions
	spec           workload.Spec
	origin         configfiles.Origin
	config         simulate.Config
	compile        time.Duration
	buckets, usage string
}

func newSimulateCommand() *cobra.Command {
	var o simulateOptions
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
	flags.StringVar(&o.buckets, "buckets", "", "bucket `FILE` that is warm (default: the engine's default set)")
	flags.StringVarP(&o.usage, "output", "o", "", "write the usage to `FILE`, named like NAME.usage.csv")
	flags.StringVar((*string)(&o.config.Policy), "policy", "", "`NAME` of the scheduling: chunked, greedy or prefill-first (default: the engine's own)")
	flags.BoolVar(&o.config.PrefixCaching, "enable-prefix-caching", true, "reuse the blocks of prefixes that the trace says are shared")
	flags.Var((*seconds)(&o.compile), "compile-time", fmt.Sprintf("stall of a compile (default: the cost file's, or %d s)", simulate.DefaultCompileSeconds))
	addWorkloadFlags(cmd, &o.spec)
	addOriginFlags(cmd, &o.origin)
	addCostFlag(cmd)
	o.addFlags(cmd)
	return cmd
}

// configure fills in the engine, from the flags and the bucket file.
func (o *simulateOptions) configure(cmd *cobra.Command) (err error) {
	if o.buckets == "" {
		o.config.Rules, err = newRules(cmd, o.origin)
		return err
	}
	in, err := loadInput(cmd, o.origin, o.buckets, "")
	if err != nil {
		return err
	}
	o.origin, o.config.Rules, o.config.Buckets = in.origin, in.rules, bucketing.NewSet(in.file.Buckets...)
	log := newLogger(cmd)
	_, problems := in.rules.Load(o.config.Buckets)
	for _, problem := range problems {
		log.Warn().Msg(problem.String())
	}
	return nil
}

func (o *simulateOptions) run(cmd *cobra.Command) error {
	if err := errors.Join(o.prepare(cmd), o.configure(cmd)); err != nil {
		return err
	}
	if o.usage != "" {
		if err := checkOutput(cmd, o.usage); err != nil {
			return err
		}
	}
	log, rules := newLogger(cmd), o.config.Rules
	limits := simulate.WithCache(rules.Limits())
	if rules.Limits().KVBlocks == 0 || rules.Limits().BlockSize == 0 {
		log.Info().Msgf("Assuming a KV cache of %d blocks of %d tokens; set it with --kv-blocks and --block-size", limits.KVBlocks, limits.BlockSize)
	}
	cost, err := loadCost(cmd, limits)
	if err != nil {
		return err
	}
	o.spec.MaxModelLen = simulate.Longest(limits)
	o.config.Cost, o.config.CompileSeconds, o.config.Pace, o.config.Collector = cost, o.compile.Seconds(), o.spec.Pace(), &o.collector
	var records []results.Record
	if o.path != "" {
		o.config.OnRecord = func(r results.Record) { records = append(records, r) }
	}

	requests := workload.New(o.spec)
	result, err := simulate.Run(requests.All(), o.config)
	if err = errors.Join(err, requests.Err()); err != nil {
		return err
	}
	if requests.Estimated {
		log.Warn().Msg("The trace is text, so its lengths are estimates, at four bytes a token")
	}
	if result.Engine.RuntimeCompiles > 0 && o.compile == 0 && !cost.Compile.Known() {
		log.Warn().Msgf("Each compile is assumed to take %d s; set it with --compile-time or --cost", simulate.DefaultCompileSeconds)
	}
	if o.usage != "" {
		if err := o.writeUsage(result.Usage); err != nil {
			return err
		}
	}
	run := results.NewRun(results.Simulated, o.spec, requests.Skipped, result.Summary)
	slices.SortFunc(records, func(a, b results.Record) int { return a.ID - b.ID })
	run.Engine, run.Records, run.Model, run.Cost = &result.Engine, records, o.origin.Model, cost.Name
	return o.finish(cmd, run)
}

// writeUsage names the run after its usage, so that the same simulation gives the same bytes and
// is merged once.
func (o *simulateOptions) writeUsage(usage bucketing.Usage) error {
	origin := configfiles.Origin{Engine: o.config.Rules.Engine(), Model: o.origin.Model, Limits: o.config.Rules.Limits()}
	hash := sha256.New()
	if err := (configfiles.Recording{Usage: usage}).WriteTable(hash); err != nil {
		return err
	}
	return configfiles.WriteUsage(o.usage, configfiles.NewRecording(origin, fmt.Sprintf("simulated-%.6x", hash.Sum(nil)), usage))
}
