// Package plan chooses the buckets for some usage, and completes a set so that it is safe.
//
// A set is safe if every admissible shape has a bucket, the engine finds no problem with any
// bucket, and no shape runs much slower than on the engine's default set. Every set from this
// package is safe, whatever the traffic turns out to be.
package plan

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// ErrNoSafeSet is wrapped by the error for options that no safe set can meet.
var ErrNoSafeSet = errors.New("no safe set")

// Options steer a plan. The zero value asks for the fewest graphs that serve the traffic no slower
// than the engine's default set. On CUDA engines, where graphs are cheap, it asks for the least
// step time with no more graphs than the default set has.
type Options struct {
	// Criteria are the cost to plan by and the bound on slowdown.
	Criteria bucketing.Criteria
	// Prefer chooses between a quick start and low latency. A budget or a padding target overrides it.
	Prefer Preference
	// Replay, if it is set, measures a set on the traffic that the usage came from. The plan then
	// grows until its replay is no slower than that of the engine's own list.
	Replay func(bucketing.Set) (Latency, error)

	// Deprecated: use Criteria.
	Cost bucketing.Cost
	// Deprecated: use Criteria.
	MaxSlowdown float64
	// Align is what query lengths are multiples of. Zero means the block size. CUDA engines ignore it.
	Align int

	// MaxGraphs, MaxWarmup and MaxMemoryBytes are budgets, and ask for the fastest set within them.
	// The last two need a [*bucketing.CostModel] that has compile times or memory.
	MaxGraphs      int
	MaxWarmup      time.Duration
	MaxMemoryBytes int64
	// MaxPaddingPct asks for the fewest graphs that pad the usage no more than this.
	MaxPaddingPct float64

	// Previous is the set in use now. It is kept if it is safe, meets the options, and a new
	// plan would gain little: changing the set costs a cold compile.
	Previous bucketing.Set
}

// Point is one set on the curve of padding against graphs.
type Point struct {
	Graphs     int     `json:"graphs"`
	PaddingPct float64 `json:"padding_pct"`
	// LatencyPct is the [Forecast] of the set against the engine's own list.
	LatencyPct float64 `json:"forecast_latency_pct"`
	// WarmupSeconds and MemoryBytes are zero if the cost model does not know them.
	WarmupSeconds float64 `json:"warmup_seconds,omitzero"`
	MemoryBytes   float64 `json:"graph_memory_bytes,omitzero"`
}

// Preference says which end of the trade between warmup and latency a plan takes. The zero value
// is [PreferStart].
type Preference string

const (
	// PreferStart asks for the fewest graphs that are no slower than the engine's own list.
	PreferStart Preference = "start"
	// PreferLatency asks for the point where more graphs stop paying.
	PreferLatency Preference = "latency"
)

// ParsePreference reads "start" or "latency".
func ParsePreference(name string) (Preference, error) {
	preference := Preference(name)
	if preference != PreferStart && preference != PreferLatency {
		return "", fmt.Errorf("unknown preference %q: want start or latency", name)
	}
	return preference, nil
}

// Latency is the time that requests took from arrival to their last token.
type Latency struct{ MeanMillis, P99Millis float64 }

// Forecast is the change in mean request latency, in percent, if usage ran on set in place of
// baseline. It is negative if set is faster.
func Forecast(rules bucketing.Rules, usage bucketing.Usage, criteria bucketing.Criteria, set, baseline bucketing.Set) float64 {
	cost := criteria.For(rules).Cost
	before := bucketing.Evaluate(rules, cost, baseline, usage).PaddingPct
	after := bucketing.Evaluate(rules, cost, set, usage).PaddingPct
	return 100 * ((100+after)/(100+before) - 1)
}

// Result is a safe set, and how it was arrived at.
type Result struct {
	Buckets bucketing.Set
	// Curve has the best set found at each size, smallest first.
	Curve []Point
	// Chosen describes Buckets. ForStart and ForLatency describe what each [Preference] gives within
	// the budgets, and Own describes the engine's own list.
	Chosen, ForStart, ForLatency, Own Point
	// KeptPrevious means that Buckets is [Options.Previous].
	KeptPrevious bool
	// Warnings say why the usage may not be a good guide, or the plan may be slow.
	Warnings []string
}

// Plan chooses a safe set for usage. The same input gives the same set. With a budget, usage may
// be empty, and the set is then spread over all the shapes that the engine can meet.
func Plan(rules bucketing.Rules, usage bucketing.Usage, options Options) (Result, error) {
	job, err := newJob(rules, usage, options)
	if err != nil {
		return Result{}, err
	}
	if usage.Steps() == 0 && job.spendsBudget() {
		job.usage = bucketing.Usage{}
		for _, bucket := range rules.Default() {
			job.usage[bucket] = 1
		}
	}
	if err := checkUsage(rules, job.usage); err != nil {
		return Result{}, err
	}
	if job.Prefer == PreferLatency && !job.spendsBudget() && !job.capturesGraphs() {
		job.MaxGraphs = len(rules.Default()) / 2
	}
	set, curve, err := job.solver().plan()
	if err != nil {
		return Result{}, err
	}
	if job.verify(set) != nil {
		job.pinned = set
		if set, err = (borrower{job}).complete(); err != nil {
			return Result{}, err
		}
	}
	if err := job.verify(set); err != nil {
		return Result{}, err
	}
	if job.MaxPaddingPct > 0 {
		if padding := job.paddingPct(set); padding > job.MaxPaddingPct+1e-9 {
			return Result{}, fmt.Errorf("%w pads as little as %g%%: the least found is %.2f%%, with %d graphs",
				ErrNoSafeSet, job.MaxPaddingPct, math.Ceil(100*padding)/100, len(set))
		}
	}
	result := Result{Buckets: set, Curve: curve}
	if job.Previous != nil {
		if previous, _ := rules.Load(job.Previous); job.goodAsNew(previous, set) {
			result.Buckets, result.KeptPrevious = previous, true
		}
	}
	result.Chosen, result.Own = job.point(result.Buckets), job.point(rules.Default())
	result.ForStart, result.ForLatency = result.Chosen, result.Chosen
	result.Warnings = append(warnings(rules, usage, result.Buckets), job.doubts...)
	return result, nil
}

// goodAsNew reports whether previous meets the job, and fresh saves under a hundredth of its time
// and under a fifth of its graphs.
func (j *job) goodAsNew(previous, fresh bucketing.Set) bool {
	if j.verify(j.Previous) != nil || j.admit(len(previous), j.footprint(previous...)) != nil {
		return false
	}
	padding := j.paddingPct(previous)
	return (j.MaxPaddingPct == 0 || padding <= j.MaxPaddingPct) &&
		100+j.paddingPct(fresh) > 0.99*(100+padding) &&
		(j.capturesGraphs() || 5*len(fresh) > 4*len(previous))
}

func (j *job) point(set bucketing.Set) Point {
	assessment := bucketing.Assess(j.rules, set, j.usage, j.Criteria)
	return Point{
		Graphs:        assessment.Graphs,
		PaddingPct:    assessment.PaddingPct,
		LatencyPct:    Forecast(j.rules, j.usage, j.Criteria, set, j.rules.Default()),
		WarmupSeconds: assessment.WarmupSeconds,
		MemoryBytes:   assessment.MemoryBytes,
	}
}
