// Package plan chooses the buckets for some usage, and completes a set so that it is safe.
package plan

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Options steer a plan. The zero value asks for the fewest graphs that serve the traffic no slower
// than the engine's default set.
type Options struct {
	// Cost prices shapes. Nil means [bucketing.ReferenceCost].
	Cost bucketing.Cost
	// MaxSlowdown is the safety bound. Zero means [bucketing.DefaultMaxSlowdown].
	MaxSlowdown float64
	// MaxGraphs asks for the fastest set of at most this many graphs.
	MaxGraphs int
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
	// Warnings say why the usage may not be a good guide.
	Warnings []string
}

// Plan chooses a safe set for usage. The same input gives the same set.
func Plan(rules bucketing.Rules, usage bucketing.Usage, options Options) (Result, error) {
	completion, err := Complete(rules, bucketing.Used(rules, rules.Default(), usage), options)
	return Result{Buckets: completion.Buckets}, err
}
