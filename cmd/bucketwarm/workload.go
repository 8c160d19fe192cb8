package main

import (
	"cmp"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// flagAliases maps the names in `vllm bench serve` to ours.
var flagAliases = map[string]string{
	"dataset-path":        "trace",
	"num-prompts":         "requests",
	"max-concurrency":     "concurrency",
	"base-url":            "url",
	"endpoint-type":       "backend",
	"input-len":           "random-input-len",
	"output-len":          "random-output-len",
	"sharegpt-output-len": "random-output-len",
}

// addWorkloadFlags binds --trace and the flags of [addTrafficFlags] to spec.
func addWorkloadFlags(cmd *cobra.Command, spec *workload.Spec) {
	cmd.Flags().StringVar(&spec.Trace, "trace", "",
		"`FILE` with a trace or a table of lengths, or - (default: a built-in synthetic chat trace)")
	addTrafficFlags(cmd, spec)
}

// addTrafficFlags binds the flags that read and reshape a trace to spec, whose values are their defaults.
func addTrafficFlags(cmd *cobra.Command, spec *workload.Spec) {
	flags := cmd.Flags()
	flags.Var(&spec.Columns, "trace-columns",
		"the trace's names for our columns, as in input_tokens=in,output_tokens=out,arrival_s=t")
	flags.Var((*count)(&spec.Requests), "requests", "stop after this many requests; also --num-prompts")
	flags.Var((*seconds)(&spec.Duration), "duration", "stop sending after this long, as in 90 or 5m")
	flags.Uint64Var(&spec.Seed, "seed", spec.Seed, "`N` that every random draw follows from")

	flags.Float64Var(&spec.Speed, "speed", spec.Speed, "replay arrivals `X` times as fast")
	flags.Var((*seconds)(&spec.Jitter), "jitter",
		"put each arrival off by up to this long, for a trace with coarse timestamps")
	flags.Float64Var(&spec.Rate, "request-rate", spec.Rate,
		"draw arrivals at `RATE` a second in place of the trace's; inf sends all at once")
	flags.Float64Var(&spec.Burstiness, "burstiness", spec.Burstiness,
		"gamma `SHAPE` of the gaps between drawn arrivals: 1 is Poisson, less is burstier")
	flags.Var((*count)(&spec.Concurrency), "concurrency",
		"keep this many requests in flight; with --request-rate, at most this many")

	flags.Var((*count)(&spec.Input), "random-input-len", "prompt tokens, in place of the trace's")
	flags.Var((*count)(&spec.Output), "random-output-len", "output tokens, in place of the trace's")
	flags.Float64Var(&spec.RangeRatio, "random-range-ratio", spec.RangeRatio,
		"vary those lengths by up to this `SHARE` either way")
	flags.Var((*count)(&spec.SharedPrefix), "random-prefix-len", "tokens that all those prompts share, before their own")
	flags.Var(&spec.Mix, "mix", "shares of parallel samples and beam widths, as in n1=0.6,n4=0.3,beam2=0.1")

	// vLLM also takes underscores for dashes.
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		name = flagName(name)
		return pflag.NormalizedName(cmp.Or(flagAliases[name], name))
	})
}

// addSchedulerFlags binds the flags that say how a simulated engine schedules.
func addSchedulerFlags(cmd *cobra.Command, policy *scheduler.Policy, prefixCaching *bool) {
	cmd.Flags().StringVar((*string)(policy), "policy", "",
		"`NAME` of the scheduling: chunked, greedy or prefill-first (default: the engine's own)")
	offerChoices(cmd, "policy", string(scheduler.Chunked), string(scheduler.Greedy), string(scheduler.PrefillFirst))
	cmd.Flags().BoolVar(prefixCaching, "enable-prefix-caching", true,
		"reuse the blocks of prefixes that the trace says are shared")
}
