package bucketing

import (
	"maps"
	"slices"
)

// Evaluation is how a set serves some usage.
type Evaluation struct {
	Graphs int   `json:"graphs"`
	Steps  int64 `json:"steps"`
	// Misses is the number of steps that have no bucket.
	Misses int64 `json:"steps_without_bucket"`
	// ColdSteps would wait for a compile: they miss, or land in a bucket that is never warmed.
	ColdSteps int64 `json:"cold_steps"`
	// OutsideLimits are the misses that the engine cannot run under these limits, so they were
	// recorded under others. They are not cold, and not part of the padding.
	OutsideLimits int64 `json:"steps_outside_limits"`
	// PaddingPct is the time of the buckets over the time of the unpadded shapes, less one.
	PaddingPct float64 `json:"padding_pct"`
	// Buckets has an entry for each bucket of the loaded set, in its order.
	Buckets []BucketLoad `json:"-"`
}

// BucketLoad is the traffic that one bucket draws.
type BucketLoad struct {
	Bucket       Shape   `json:"bucket"`
	Steps        int64   `json:"steps"`
	Millis       float64 `json:"millis"`
	WastedMillis float64 `json:"wasted_millis"`
}

// Evaluate runs usage through the engine's lookup, on the set that it loads from buckets. It gives
// figures and no verdict; [Assess] gives both.
func Evaluate(rules Rules, cost Cost, buckets Set, usage Usage) Evaluation {
	loaded, problems := rules.Load(buckets)
	result := Evaluation{Graphs: len(Graphs(rules, loaded)), Buckets: make([]BucketLoad, len(loaded))}
	for i, bucket := range loaded {
		result.Buckets[i].Bucket = bucket
	}
	if len(usage) == 0 {
		return result
	}

	router := NewRouter(rules, loaded)
	runnable := Runnable(rules)
	var needed, spent float64
	for _, shape := range usage.Shapes() { // in order, so that the sums repeat to the last bit
		count := usage[shape]
		result.Steps += count
		route := router.Route(shape)
		if route.Missed() {
			result.Misses += count
		}
		if route.Missed() && !runnable(shape) {
			result.OutsideLimits += count
			continue
		}

		unpadded := float64(count) * UnpaddedMillis(rules, cost, shape)
		padded := float64(count) * route.Millis(cost)
		needed += unpadded
		spent += padded
		switch {
		case !route.Missed():
			load := &result.Buckets[route.Index]
			load.Steps += count
			load.Millis += padded
			load.WastedMillis += padded - unpadded
		case !route.Eager:
			result.ColdSteps += count
		}
	}
	for _, problem := range problems {
		i, found := slices.BinarySearchFunc(loaded, problem.Bucket, Shape.Compare)
		if found && problem.Fate == NeverWarmed {
			result.ColdSteps += result.Buckets[i].Steps
		}
	}
	if needed > 0 {
		result.PaddingPct = 100 * (spent/needed - 1)
	}
	return result
}

// Millis prices the step, leaving out any compile. A step without a graph launches its kernels one
// by one. That is modelled as one more smallest step, which doubles a small step and hardly shows
// in a large one.
func (r Route) Millis(cost Cost) float64 {
	if r.Eager {
		return cost.StepMillis(r.Bucket) + cost.StepMillis(DecodeShape(1, 0))
	}
	return cost.StepMillis(r.Bucket)
}

// UnpaddedMillis prices a step without padding. It leaves out the dimensions that the engine does
// not bucket, as the price of a bucket does.
func UnpaddedMillis(rules Rules, cost Cost, shape Shape) float64 {
	if bare, compiles := rules.Fallback(shape); !compiles {
		shape = bare
	}
	return cost.StepMillis(shape)
}

// Used returns the buckets that usage runs in when the engine holds the set loaded, with those
// that it compiles for the shapes that miss, and those that would give each decode a graph.
func Used(rules Rules, loaded Set, usage Usage) Set {
	router := NewRouter(rules, loaded)
	used := map[Shape]bool{}
	for shape := range usage {
		switch route := router.Route(shape); {
		case !route.Eager:
			used[route.Bucket] = true
		case shape.Phase == Decode && Runnable(rules)(shape):
			allowed, _ := rules.Load(Set{decodeBucketFor(rules.Limits(), shape.Batch)})
			for _, bucket := range allowed {
				used[bucket] = true
			}
		}
	}
	return slices.SortedFunc(maps.Keys(used), Shape.Compare)
}

// decodeBucketFor is the bucket to add for a decode that ran without a graph. It is rounded up, so
// that a batch that keeps growing adds few.
func decodeBucketFor(limits Limits, requests int) Shape {
	const spacing = 8
	multiple := max(1, limits.SizeMultiple)
	size := min(RoundUp(requests, spacing), limits.MaxNumSeqs)
	return SizeBucket(Decode, RoundUp(size, multiple))
}
