package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/internal/sizing/place"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

type placeOptions struct {
	problem place.Problem
	inputs  place.Inputs
	planDir string
	force   bool
	top     int
}

// placeResult is what place prints.
type placeResult struct {
	Best  *place.Ranked `json:"best"`
	Model place.Model   `json:"model"`
	place.Result
	Plans []string `json:"plans,omitempty"`
}

func newPlaceCommand() *cobra.Command {
	o := placeOptions{problem: place.Problem{Cluster: place.UsualCluster(), MaxPipeline: 4}, top: 20}
	cmd := &cobra.Command{
		Use:   "place --cost FILE --model-config FILE --goodput ttft:MS,tpot:MS [--trace FILE] [-o FOLDER]",
		Short: "Find the parallel placement that serves the most requests a device",
		Long: `Simulate every tensor and pipeline degree that fits in memory, with prefill and decode together and
apart, and rank them by goodput: the requests a second that each device serves within the targets.
Every figure is simulated, and as good as the costs. Exit 1 means that no placement meets the targets.`,
		Example: `  bucketwarm place --cost measurements.csv --model-config Llama-3.1-70B/config.json \
    --nodes 2 --devices-per-node 8 --trace trace.csv --goodput ttft:2000,tpot:50 -o plans
  bucketwarm place --cost tp1.yaml --cost tp2.yaml --model-config config.json --goodput ttft:200,tpot:100`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	p := &o.problem
	flags.StringArrayVar(&o.inputs.Costs, "cost", nil,
		"`FILE` that fit reads or writes, or TP=FILE to give a cost file's tensor degree; may be repeated")
	flags.StringVar(&o.inputs.CostFilter.Model, "model", "", "`NAME` of the model in --cost, if it has several")
	flags.StringVar(&o.inputs.CostFilter.Device, "device", "", "`NAME` of the device in --cost, if it has several")
	flags.Var((*sloFlag)(&p.SLO), "goodput", "targets in milliseconds, as in ttft:200,tpot:100")
	flags.Float64Var(&p.AttainmentPct, "attainment", 90, "`PERCENT` of the requests that must meet the targets")
	flags.BoolVar(&p.Separately, "separately", false, "ask that of each target by itself, as DistServe does")
	flags.StringVar((*string)(&p.Phases), "phases", string(place.Anywhere),
		"`WHERE` prefill and decode may run: together, apart or any")
	flags.Var((*count)(&p.MaxPipeline), "max-pp", "the deepest pipeline to try")
	flags.StringVarP(&o.planDir, "output", "o", "", "write a bucket plan for each instance of the winner to `FOLDER`")
	flags.Var((*count)(&o.top), "top", "placements to list; --json has them all")

	flags.StringVar(&o.inputs.ModelConfig, "model-config", "", "the model's Hugging Face config.json, or its `FOLDER`")
	addModelSizeFlags(cmd, &p.Model)
	addClusterFlags(cmd, &p.Cluster)
	addEngineFlag(cmd, &p.EngineName)
	addLimitFlags(cmd, &p.Limits)
	addSchedulerFlags(cmd, &p.Policy, &p.PrefixCaching)
	addWorkloadFlags(cmd, &o.inputs.Workload)
	addForceFlag(cmd, &o.force)
	addJSONFlag(cmd)
	// The search sets the pace, and the memory sets the cache.
	for _, name := range []string{"speed", "concurrency", "kv-blocks"} {
		flags.Lookup(name).Hidden = true
	}
	return cmd
}

func addModelSizeFlags(cmd *cobra.Command, model *place.Model) {
	flags := cmd.Flags()
	flags.Var((*count)(&model.Layers), "layers", "the model's layers")
	flags.Var((*count)(&model.Heads), "heads", "its attention heads")
	flags.Var((*count)(&model.KVHeads), "kv-heads", "its key-value heads (default: --heads)")
	flags.Var((*amount)(&model.WeightBytes), "weight-size", "size of all its weights, as in 26GB")
	flags.Var((*amount)(&model.KVBytesPerToken), "kv-size",
		"size of one token in the KV cache, over all layers, as in 800KiB")
}

func addClusterFlags(cmd *cobra.Command, cluster *place.Cluster) {
	flags := cmd.Flags()
	flags.Var((*count)(&cluster.Nodes), "nodes", "nodes in the cluster")
	flags.Var((*count)(&cluster.DevicesPerNode), "devices-per-node", "accelerators in each")
	flags.Var((*amount)(&cluster.DeviceBytes), "device-memory", "memory of each accelerator")
	flags.Float64Var(&cluster.Utilization, "gpu-memory-utilization", cluster.Utilization,
		"`SHARE` of it that an engine takes")
	flags.Var((*amount)(&cluster.ReservedBytes), "reserved-memory",
		"part of that share which holds neither weights nor KV cache")
	flags.Var((*amount)(&cluster.LinkRate), "link-rate", "bytes a second between two devices of a node")
	flags.Var((*amount)(&cluster.NetworkRate), "network-rate", "bytes a second from a device to another node")
}

func (o *placeOptions) run(cmd *cobra.Command) error {
	log := newLogger(cmd)
	skipped, err := o.problem.Load(o.inputs)
	if err != nil {
		return err
	}
	if skipped != (workload.Skipped{}) {
		log.Warn().Int("failed_in_trace", skipped.Failed).Int("too_long", skipped.TooLong).
			Msg("Left out requests of the trace")
	}
	found, err := place.Search(cmd.Context(), o.problem)
	if err != nil {
		return err
	}

	result := placeResult{Model: o.problem.Model, Result: found}
	best, hasBest := found.Best()
	if hasBest {
		result.Best = &best
	}
	var writeErr error
	if hasBest && o.planDir != "" {
		var plans place.Plans
		plans, writeErr = place.WritePlans(cmd.Context(), o.problem, best, o.planDir, o.force)
		result.Plans = plans.Paths
		result.Warnings = append(result.Warnings, plans.Warnings...)
	}
	for _, warning := range result.Warnings {
		log.Warn().Msg(warning)
	}
	// The ranking is printed even if the plans could not be written.
	printErr := printResult(cmd, result, func(w io.Writer) { o.describe(w, result) })
	if err := errors.Join(writeErr, printErr); err != nil {
		return err
	}
	if !hasBest {
		return exitNegative
	}
	return nil
}

func (o *placeOptions) describe(w io.Writer, result placeResult) {
	if len(result.Ranked) > 0 {
		fmt.Fprintf(w, "Placement (simulated)\tDevices\tRequests/s a device\tP%[1]g TTFT\tP%[1]g TPOT\t"+
			"Replicas\tRequests/s in all\n", o.problem.AttainmentPct)
	}
	for _, r := range result.Ranked[:min(o.top, len(result.Ranked))] {
		fmt.Fprintf(w, "%v\t%d\t%.3g\t%.0f ms\t%.1f ms\t%d\t%.1f\n",
			r.Placement, r.Devices, r.Goodput, r.TTFTMillis, r.TPOTMillis, r.Replicas, r.ClusterGoodput)
	}
	if more := len(result.Ranked) - o.top; more > 0 {
		fmt.Fprintf(w, "... and %d more\n", more)
	}
	if len(result.Skipped) > 0 {
		fmt.Fprintf(w, "\nSkipped %d: %s.\n", len(result.Skipped), strings.Join(result.SkipReasons(), "; "))
	}
	switch {
	case result.Best != nil:
		fmt.Fprintf(w, "\nBest: %v.\n", result.Best.Placement)
	case len(result.Ranked) > 0:
		fmt.Fprintln(w, "\nNo placement meets the targets, even when idle.")
	default:
		fmt.Fprintln(w, "\nNo placement fits the cluster.")
	}
	for _, path := range result.Plans {
		fmt.Fprintln(w, "Wrote", path)
	}
}
