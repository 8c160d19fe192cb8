// Package place chooses how to spread a model over a cluster: the tensor and pipeline degrees, with
// prefill and decode together or apart, that serve the most requests a device within latency
// targets. It follows DistServe (Zhong et al., OSDI 2024), on this project's simulator.
//
// [Problem.Load] completes a problem from files. [Search] lists the placements that fit in memory,
// and finds the goodput of each by replaying the workload faster and slower. [WritePlans] plans the
// buckets of the winner.
package place

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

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
	// Unchecked means that a pipeline prefills. Only the model of one that just decodes has been compared
	// with measured runs.
	Unchecked bool `json:"unchecked_pipeline"`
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

// SkipReasons lists, once each, why placements were skipped.
func (r Result) SkipReasons() []string {
	var reasons []string
	for _, skipped := range r.Skipped {
		reasons = append(reasons, skipped.Reason)
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}

// Search ranks the placements. The same problem always gives the same result.
func Search(ctx context.Context, p Problem) (Result, error) {
	given := len(p.Requests)
	if err := p.prepare(); err != nil {
		return Result{}, err
	}
	// The lists are empty rather than nil, for the readers of their JSON.
	result := Result{Ranked: []Ranked{}, Skipped: []Skipped{}, Warnings: []string{}}
	if leftOut := given - len(p.Requests); leftOut > 0 {
		result.Warnings = append(result.Warnings, fmt.Sprintf(
			"%d of %d requests are left out: they are empty, or longer than max_model_len %d",
			leftOut, given, p.Limits.MaxModelLen))
	}

	var feasible []Placement
	for _, placement := range p.Cluster.candidates(p.Model, p.MaxPipeline) {
		if !p.Phases.allow(placement) {
			continue
		}
		reason := cmp.Or(p.whyUnfit(placement.Prefill), p.whyUnfit(placement.Decode))
		if reason == "" {
			feasible = append(feasible, placement)
		} else {
			result.Skipped = append(result.Skipped, Skipped{placement, reason})
		}
	}
	var err error
	result.Ranked, err = p.rank(ctx, feasible)
	if err != nil {
		return Result{}, err
	}

	if best, ok := result.Best(); ok && !best.steady() {
		result.Warnings = append(result.Warnings, fmt.Sprintf(
			"%d requests are a short burst at this rate, so goodput may be too high: a steady load takes %.0f or more",
			best.Requests, steadyLatencies*best.concurrency))
	}
	if warning := result.uncheckedWinner(); warning != "" {
		result.Warnings = append(result.Warnings, warning)
	}
	return result, nil
}

// uncheckedWinner returns a warning if the best placement is Unchecked, or else "".
func (r Result) uncheckedWinner() string {
	best, ok := r.Best()
	if !ok || !best.Unchecked {
		return ""
	}
	warning := fmt.Sprintf("the best placement (%v) has a kind of pipeline whose model was never compared with "+
		"a measured run, so measure it before you rely on it", best.Placement)
	for _, other := range r.Ranked {
		if !other.Unchecked && other.Goodput > 0 {
			return fmt.Sprintf("%s; the best without one is %v, at %.3g requests/s a device",
				warning, other.Placement, other.Goodput)
		}
	}
	return warning
}

// rank finds the goodput of each placement, on all cores, and sorts them by it.
func (p *Problem) rank(ctx context.Context, placements []Placement) ([]Ranked, error) {
	// Many placements have the same prefill instance, whose own limit need be found only once.
	prefillLimits := map[Parallel]func() (Trial, error){}
	for _, placement := range placements {
		prefillLimits[placement.Prefill] = sync.OnceValues(func() (Trial, error) {
			return p.prefillLimit(placement.Prefill)
		})
	}

	ranked := make([]Ranked, len(placements))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, placement := range placements {
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			trial, err := p.goodput(placement, prefillLimits[placement.Prefill])
			replicas, overNetwork := p.Cluster.pack(placement)
			ranked[i] = Ranked{
				Placement:      placement,
				Devices:        placement.Devices(),
				Goodput:        trial.Rate / float64(placement.Devices()),
				Replicas:       replicas,
				ClusterGoodput: trial.Rate * float64(replicas),
				OverNetwork:    overNetwork,
				Unchecked:      placement.Prefill.Pipeline > 1,
				Trial:          trial,
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	// Two searches that took the same turns may differ in the last bits, which must not decide the order.
	slices.SortStableFunc(ranked, func(a, b Ranked) int { return cmp.Compare(float32(b.Goodput), float32(a.Goodput)) })
	return ranked, nil
}
