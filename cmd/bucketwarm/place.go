package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/sizing/place"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

type placeOptions struct {
	problem       place.Problem
	spec          workload.Spec
	costs         []string
	filter        fit.Group
	config, plans string
	phases        string
	top           int
}

// placed is the result of place.
type placed struct {
	Best  *place.Ranked `json:"best"`
	Model place.Model   `json:"model"`
	place.Result
	Plans []string `json:"plans,omitempty"`
}

func newPlaceCommand() *cobra.Command {
	o := placeOptions{
		problem: place.Problem{
			Cluster:     place.Cluster{Nodes: 1, DevicesPerNode: 8, DeviceBytes: 80 << 30, ReservedBytes: 2 << 30, LinkRate: 300e9, NetworkRate: 12.5e9},
			MaxPipeline: 4,
		},
		spec: workload.Spec{Requests: 2000}, top: 20,
	}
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
	flags, p := cmd.Flags(), &o.problem
	flags.StringArrayVar(&o.costs, "cost", nil, "`FILE` that fit reads or writes, or TP=FILE to give a cost file's tensor degree; may be repeated")
	flags.StringVar(&o.filter.Model, "model", "", "`NAME` of the model in --cost, if it has several")
	flags.StringVar(&o.filter.Device, "device", "", "`NAME` of the device in --cost, if it has several")
	flags.Var((*sloFlag)(&p.SLO), "goodput", "targets in milliseconds, as in ttft:200,tpot:100")
	flags.Float64Var(&p.AttainmentPct, "attainment", 90, "`PERCENT` of the requests that must meet the targets")
	flags.BoolVar(&p.Separately, "separately", false, "ask that of each target by itself, as DistServe does")

	flags.StringVar(&o.config, "model-config", "", "the model's Hugging Face config.json, or its `FOLDER`")
	flags.Var((*count)(&p.Model.Layers), "layers", "the model's layers")
	flags.Var((*count)(&p.Model.Heads), "heads", "its attention heads")
	flags.Var((*count)(&p.Model.KVHeads), "kv-heads", "its key-value heads (default: --heads)")
	flags.Var((*amount)(&p.Model.WeightBytes), "weight-size", "size of all its weights, as in 26GB")
	flags.Var((*amount)(&p.Model.KVBytesPerToken), "kv-size", "size of one token in the KV cache, over all layers, as in 800KiB")

	flags.Var((*count)(&p.Cluster.Nodes), "nodes", "nodes in the cluster")
	flags.Var((*count)(&p.Cluster.DevicesPerNode), "devices-per-node", "accelerators in each")
	flags.Var((*amount)(&p.Cluster.DeviceBytes), "device-memory", "memory of each accelerator")
	flags.Float64Var(&p.Cluster.Utilization, "gpu-memory-utilization", 0.9, "`SHARE` of it that an engine takes")
	flags.Var((*amount)(&p.Cluster.ReservedBytes), "reserved-memory", "part of that share which holds neither weights nor KV cache")
	flags.Var((*amount)(&p.Cluster.LinkRate), "link-rate", "bytes a second between two devices of a node")
	flags.Var((*amount)(&p.Cluster.NetworkRate), "network-rate", "bytes a second from a device to another node")

	flags.StringVar(&o.phases, "phases", "any", "`WHERE` prefill and decode may run: together, apart or any")
	flags.Var((*count)(&p.MaxPipeline), "max-pp", "the deepest pipeline to try")
	flags.StringVar((*string)(&p.Policy), "policy", "", "`NAME` of the scheduling: chunked, greedy or prefill-first (default: the engine's own)")
	flags.BoolVar(&p.PrefixCaching, "enable-prefix-caching", true, "reuse the blocks of prefixes that the trace says are shared")
	flags.StringVarP(&o.plans, "output", "o", "", "write a bucket plan and its cost file for each instance of the winner to `FOLDER`")
	flags.Var((*count)(&o.top), "top", "placements to list; --json has them all")
	addEngineFlag(cmd, &p.Engine)
	addLimitFlags(cmd, &p.Limits)
	addWorkloadFlags(cmd, &o.spec)
	addJSONFlag(cmd)
	// The search sets the pace, and the memory sets the cache.
	for _, name := range []string{"speed", "concurrency", "kv-blocks"} {
		flags.Lookup(name).Hidden = true
	}
	return cmd
}

func (o *placeOptions) run(cmd *cobra.Command) error {
	if err := o.configure(cmd); err != nil {
		return err
	}
	result, err := place.Search(cmd.Context(), o.problem)
	if err != nil {
		return err
	}
	log := newLogger(cmd)
	for _, warning := range result.Warnings {
		log.Warn().Msg(warning)
	}
	out := placed{Model: o.problem.Model, Result: result}
	if best, ok := result.Best(); ok {
		if out.Best = &best; o.plans != "" {
			out.Plans, err = o.writePlans(cmd, best)
		}
	}
	if err = errors.Join(err, printResult(cmd, out, func(w io.Writer) { o.describe(w, out) })); err == nil && out.Best == nil {
		return exitNegative
	}
	return err
}

// configure completes the problem from the files that the flags name.
func (o *placeOptions) configure(cmd *cobra.Command) (err error) {
	p, flags := &o.problem, cmd.Flags()
	switch {
	case p.SLO.TTFT == 0 || p.SLO.TPOT == 0 || p.SLO.E2EL != 0:
		return errors.New("give targets for TTFT and TPOT in milliseconds, as in --goodput ttft:200,tpot:100")
	case !slices.Contains([]string{"any", "together", "apart"}, o.phases):
		return fmt.Errorf("--phases %s: want together, apart or any", o.phases)
	case flags.Changed("concurrency") || flags.Changed("kv-blocks"):
		return errors.New("--concurrency and --kv-blocks do not apply: the search sets the rate, and the memory sets the cache")
	}
	p.Keep = func(c place.Placement) bool { return o.phases == "any" || c.Apart == (o.phases == "apart") }
	if o.config != "" {
		model, err := place.ReadModel(o.config)
		if err != nil {
			return err
		}
		p.Model = p.Model.Or(model)
	}
	var missing []string
	for name, known := range map[string]bool{"--layers": p.Model.Layers > 0, "--heads": p.Model.Heads > 0, "--weight-size": p.Model.WeightBytes > 0, "--kv-size": p.Model.KVBytesPerToken > 0} {
		if !known {
			missing = append(missing, name)
		}
	}
	if slices.Sort(missing); len(missing) > 0 {
		return fmt.Errorf("the model's size does not follow from --model-config: give %s", strings.Join(missing, ", "))
	}

	if flags.Changed("duration") && !flags.Changed("requests") {
		o.spec.Requests = 0
	}
	p.Exact, p.Engine = flags.Changed("requests") || flags.Changed("duration"), cmp.Or(p.Engine, vllm.Name)
	o.spec.MaxModelLen = cmp.Or(p.Limits.MaxModelLen, p.Model.MaxLen)
	requests := workload.New(o.spec)
	if p.Requests, err = requests.Load(); errors.Is(err, workload.ErrUntimed) {
		o.spec.Rate = 1 // any will do, since the search varies it
		requests = workload.New(o.spec)
		p.Requests, err = requests.Load()
	}
	if err != nil {
		return err
	}
	logSkipped(newLogger(cmd), requests)
	p.Limits = p.DefaultLimits()
	if len(o.costs) == 0 {
		return errors.New("give --cost: placements differ by what a step takes at each tensor degree, which has to be measured")
	}
	p.Costs, err = place.ReadCosts(o.costs, o.filter, p.Limits.BlockSize)
	return err
}

// writePlans writes ROLE.yaml for each instance of a placement, beside the cost by which it is safe.
func (o *placeOptions) writePlans(cmd *cobra.Command, best place.Ranked) (paths []string, err error) {
	instances, err := place.Instances(o.problem, best)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(o.plans, 0o777); err != nil {
		return nil, err
	}
	log := newLogger(cmd)
	for _, in := range instances {
		cost := o.problem.Costs[in.Parallel.Tensor]
		planned, err := plan.Plan(in.Rules, in.Usage, plan.Options{Cost: cost})
		if err != nil {
			return paths, fmt.Errorf("plan the %s instance: %w", in.Role, err)
		}
		for _, warning := range planned.Warnings {
			log.Warn().Str("instance", in.Role).Msg(warning)
		}
		path, origin := filepath.Join(o.plans, in.Role+".yaml"), configfiles.Origin{Engine: in.Rules.Engine(), Limits: in.Rules.Limits()}
		if err := configfiles.WriteCost(costPath(path), cost); err != nil {
			return paths, err
		}
		if err := configfiles.WriteFile(path, configfiles.File{Origin: origin, Buckets: planned.Buckets, Planned: true}); err != nil {
			return paths, err
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func (o *placeOptions) describe(w io.Writer, out placed) {
	if len(out.Ranked) > 0 {
		fmt.Fprintf(w, "Placement (simulated)\tDevices\tRequests/s a device\tP%[1]g TTFT\tP%[1]g TPOT\tReplicas\tRequests/s in all\n", o.problem.AttainmentPct)
	}
	for _, r := range out.Ranked[:min(o.top, len(out.Ranked))] {
		fmt.Fprintf(w, "%v\t%d\t%.3g\t%.0f ms\t%.1f ms\t%d\t%.1f\n", r.Placement, r.Devices, r.Goodput, r.TTFTMillis, r.TPOTMillis, r.Replicas, r.ClusterGoodput)
	}
	if more := len(out.Ranked) - o.top; more > 0 {
		fmt.Fprintf(w, "... and %d more\n", more)
	}
	var reasons []string
	for _, skipped := range out.Skipped {
		reasons = append(reasons, skipped.Reason)
	}
	if slices.Sort(reasons); len(reasons) > 0 {
		fmt.Fprintf(w, "\nSkipped %d: %s.\n", len(out.Skipped), strings.Join(slices.Compact(reasons), "; "))
	}
	switch {
	case out.Best != nil:
		fmt.Fprintf(w, "\nBest: %v.\n", out.Best.Placement)
	case len(out.Ranked) > 0:
		fmt.Fprintln(w, "\nNo placement meets the targets, even when idle.")
	default:
		fmt.Fprintln(w, "\nNo placement fits the cluster.")
	}
	for _, path := range out.Plans {
		fmt.Fprintln(w, "Wrote", path)
	}
}

// amount is a [byteSize] for arithmetic.
type amount float64

func (*amount) Type() string { return "SIZE" }

func (a *amount) String() string {
	if gib := float64(*a) / (1 << 30); gib > 0 && gib == math.Trunc(gib) {
		return fmt.Sprintf("%gGiB", gib)
	} else if gib > 0 {
		return fmt.Sprintf("%gGB", float64(*a)/1e9)
	}
	return "0"
}

func (a *amount) Set(text string) error {
	var size byteSize
	err := size.Set(text)
	*a = amount(size)
	return err
}
