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
	// Cost prices shapes. Nil means [bucketing.ReferenceCost].
	Cost bucketing.Cost
	// MaxSlowdown is the safety bound. Zero means [bucketing.DefaultMaxSlowdown].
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
}

// Result is a safe set, and how it was arrived at.
type Result struct {
	Buckets bucketing.Set
	// Curve has the best set found at each size, smallest first.
	Curve []Point
	// KeptPrevious means that Buckets is [Options.Previous].
	KeptPrevious bool
	// Warnings say why the usage may not be a good guide, or the plan may be slow.
	Warnings []string
}

// Plan chooses a safe set for usage. The same input gives the same set.
func Plan(rules bucketing.Rules, usage bucketing.Usage, options Options) (Result, error) {
	job, err := newJob(rules, usage, options)
	if err != nil {
		return Result{}, err
	}
	if err := checkUsage(rules, usage); err != nil {
		return Result{}, err
	}
	set, curve, err := job.solver().plan()
	if err != nil {
		return Result{}, err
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
