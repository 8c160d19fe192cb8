// Package place chooses how to spread a model over a cluster: the tensor and pipeline degrees,
// with prefill and decode together or apart, that serve the most requests a device within latency
// targets. It follows DistServe (Zhong et al., OSDI 2024), on this project's simulator.
package place

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Problem is what to place, where, and for which traffic.
type Problem struct {
	Model   Model
	Cluster Cluster
	// Costs has the cost of the whole model at each tensor degree. Other degrees are not tried.
	Costs       map[int]*bucketing.CostModel
	MaxPipeline int
	// Keep, if set, says which placements to consider.
	Keep func(Placement) bool

	Engine        string
	Policy        scheduler.Policy // empty means the engine's own
	PrefixCaching bool
	// Limits need all the main limits but KVBlocks, which follows from the memory.
	Limits bucketing.Limits

	// Requests are replayed faster and slower, which keeps their bursts. They are repeated where
	// a rate needs more of them to reach a steady state, unless Exact is set.
	Requests []workload.Request
	Exact    bool

	SLO results.SLO
	// AttainmentPct of the requests must meet both targets or, if Separately, each target.
	AttainmentPct float64
	Separately    bool

	onePass bool
	bounds  map[Parallel]func() (Trial, error) // shared by the placements of a search
}

// Ranked is a placement at the highest rate at which it meets the targets.
type Ranked struct {
	Placement
	Devices int `json:"devices"` // of one replica
	// Goodput is requests a second for each of those devices. It is 0 if the targets are out of reach.
	Goodput float64 `json:"goodput_per_device"`
	// Replicas fit in the cluster, and serve ClusterGoodput requests a second between them.
	Replicas       int     `json:"replicas"`
	ClusterGoodput float64 `json:"cluster_goodput"`
	// OverNetwork means that the KV cache goes from one node to another.
	OverNetwork bool `json:"kv_over_network"`
	Trial
}

// Skipped is a placement that was not simulated.
type Skipped struct {
	Placement
	Reason string `json:"reason"`
}

// Result lists every candidate.
type Result struct {
	// Ranked is in order of goodput a device; of equals, the smaller comes first.
	Ranked   []Ranked  `json:"placements"`
	Skipped  []Skipped `json:"skipped"`
	Warnings []string  `json:"warnings"`
}

// Best returns the first placement, if any meets the targets.
func (r Result) Best() (Ranked, bool) {
	if len(r.Ranked) == 0 || r.Ranked[0].Goodput == 0 {
		return Ranked{}, false
	}
	return r.Ranked[0], true
}

// Search ranks the placements. The same problem always gives the same result.
func Search(ctx context.Context, p Problem) (Result, error) {
	result := Result{Ranked: []Ranked{}, Skipped: []Skipped{}, Warnings: []string{}}
	given := len(p.Requests)
	if err := p.prepare(); err != nil {
		return Result{}, err
	}
	if left := given - len(p.Requests); left > 0 {
		result.Warnings = append(result.Warnings, fmt.Sprintf("%d of %d requests are left out: they are empty, or longer than max_model_len %d", left, given, p.Limits.MaxModelLen))
	}
	for _, placement := range p.Cluster.candidates(p.Model, p.MaxPipeline) {
		if p.Keep != nil && !p.Keep(placement) {
			continue
		}
		if reason := cmp.Or(p.unfit(placement.Prefill), p.unfit(placement.Decode)); reason != "" {
			result.Skipped = append(result.Skipped, Skipped{placement, reason})
		} else {
			result.Ranked = append(result.Ranked, Ranked{Placement: placement, Devices: placement.Devices()})
		}
	}

	p.bounds = map[Parallel]func() (Trial, error){}
	for _, r := range result.Ranked {
		p.bounds[r.Prefill] = sync.OnceValues(func() (Trial, error) { return p.prefillAlone(r.Prefill) })
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range result.Ranked {
		group.Go(func() (err error) {
			r := &result.Ranked[i]
			if err = ctx.Err(); err == nil {
				r.Trial, err = p.goodput(r.Placement)
			}
			r.Replicas, r.OverNetwork = p.Cluster.pack(r.Placement)
			r.Goodput, r.ClusterGoodput = r.Rate/float64(r.Devices), r.Rate*float64(r.Replicas)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return Result{}, err
	}
	// Rounding must not part two placements whose searches took the same turns.
	slices.SortStableFunc(result.Ranked, func(a, b Ranked) int { return cmp.Compare(float32(b.Goodput), float32(a.Goodput)) })
	if best, ok := result.Best(); ok && !best.steady() {
		result.Warnings = append(result.Warnings, fmt.Sprintf("%d requests are a short burst at this rate, so goodput may be too high: a steady load takes %.0f or more",
			best.Requests, steadyLatencies*best.concurrency))
	}
	return result, nil
}

// Instances simulates a placement at its rate, and returns the shapes that each engine runs.
func Instances(p Problem, ranked Ranked) ([]Instance, error) {
	if err := p.prepare(); err != nil {
		return nil, err
	}
	r := replay{Problem: &p, placement: ranked.Placement, requests: p.arrivals(ranked.Requests, ranked.Rate), instances: []Instance{}}
	err := r.run()
	return r.instances, err
}

// prepare checks p, and drops the requests that an engine would refuse.
func (p *Problem) prepare() error {
	if err := p.Limits.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size"); err != nil {
		return err
	}
	rules, err := known.NewRules(p.Engine, p.Limits.Or(bucketing.Limits{KVBlocks: 1 << 16}), bucketing.Defaults{})
	if err != nil {
		return err
	}
	p.Policy = cmp.Or(p.Policy, scheduler.PolicyOf(rules))
	p.onePass = !bucketing.CountsBlocks(rules)
	m, c := &p.Model, p.Cluster
	m.KVHeads = cmp.Or(m.KVHeads, m.Heads)
	p.Requests = slices.DeleteFunc(slices.Clone(p.Requests), func(r workload.Request) bool {
		return r.Input < 1 || r.Output < 1 || r.Input+r.Output > p.Limits.MaxModelLen
	})
	switch {
	case min(m.Layers, m.Heads) < 1 || !(min(m.WeightBytes, m.KVBytesPerToken) > 0):
		return errors.New("the model needs its layers, heads, weight size and KV size")
	case c.Nodes < 1 || c.Nodes > 4096 || c.DevicesPerNode < 1 || c.DevicesPerNode > 128:
		return fmt.Errorf("%d nodes of %d devices: want 1 to 4096 nodes of 1 to 128", c.Nodes, c.DevicesPerNode)
	case !(min(c.DeviceBytes, c.LinkRate, c.NetworkRate) > 0):
		return errors.New("device memory and link rates must be above 0")
	case !(c.Utilization > 0 && c.Utilization <= 1):
		return fmt.Errorf("memory utilization is %g: want a share above 0, up to 1", c.Utilization)
	case !(p.AttainmentPct > 1 && p.AttainmentPct <= 100):
		return fmt.Errorf("attainment is %g: want a percentage above 1, such as 90", p.AttainmentPct)
	case p.SLO.TTFT <= 0 || p.SLO.TPOT <= 0:
		return errors.New("the TTFT and TPOT targets must be above 0")
	case p.MaxPipeline < 1:
		return errors.New("the deepest pipeline must have at least one stage")
	case len(p.Requests) < 2:
		return fmt.Errorf("fewer than two requests fit max_model_len %d", p.Limits.MaxModelLen)
	case p.Requests[0].Arrival == p.Requests[len(p.Requests)-1].Arrival:
		return errors.New("the requests all arrive at once, so there is no rate to vary: give them one")
	}
	return nil
}

// unfit says why an instance cannot be simulated, if it cannot.
func (p *Problem) unfit(parallel Parallel) string {
	tokens := (p.limits(parallel).KVBlocks - 1) * p.Limits.BlockSize
	switch {
	case p.Cluster.kvTokens(p.Model, parallel) < 0:
		return fmt.Sprintf("the weights do not fit at %v", parallel)
	case tokens < p.Limits.MaxModelLen:
		return fmt.Sprintf("the cache at %v holds %d tokens, fewer than max_model_len", parallel, max(0, tokens))
	case p.Costs[parallel.Tensor] == nil:
		return fmt.Sprintf("no cost for TP %d", parallel.Tensor)
	}
	return ""
}

// DefaultLimits returns p.Limits with what is unknown filled in: the usual settings of vLLM or
// vllm-gaudi, and the shortest power of two that holds every request, up to the model's own limit.
func (p *Problem) DefaultLimits() bucketing.Limits {
	usual := bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048, BlockSize: 16, MaxModelLen: 2048}
	if p.Engine == gaudi.Name {
		usual.BlockSize = 128
	}
	for _, r := range p.Requests {
		for usual.MaxModelLen < r.Input+r.Output {
			usual.MaxModelLen *= 2
		}
	}
	usual.MaxModelLen = min(usual.MaxModelLen, cmp.Or(p.Model.MaxLen, usual.MaxModelLen))
	return p.Limits.Or(usual)
}
