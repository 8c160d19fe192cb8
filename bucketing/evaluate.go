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

// Evaluate runs usage through the engine's lookup, on the set that it loads from buckets.
func Evaluate(rules Rules, cost Cost, buckets Set, usage Usage) Evaluation {
	loaded, _ := rules.Load(buckets)
	lookup := rules.Lookup(loaded)
	result := Evaluation{Graphs: len(loaded), Buckets: make([]BucketLoad, len(loaded))}
	for i, bucket := range loaded {
		result.Buckets[i].Bucket = bucket
	}
	var needed, spent float64
	for _, shape := range usage.Shapes() { // in order, so that the sums repeat to the last bit
		count := usage[shape]
		unpadded := float64(count) * unpaddedMillis(rules, cost, shape)
		result.Steps += count
		needed += unpadded
		i := lookup(shape)
		if i < 0 {
			result.Misses += count
			spent += float64(count) * MissMillis(rules, cost, shape)
			continue
		}
		padded := float64(count) * cost.StepMillis(loaded[i])
		spent += padded
		result.Buckets[i].Steps += count
		result.Buckets[i].Millis += padded
		result.Buckets[i].WastedMillis += padded - unpadded
	}
	if needed > 0 {
		result.PaddingPct = 100 * (spent/needed - 1)
	}
	return result
}

// Used returns the buckets that usage runs in when the engine holds the set loaded, with those
// that it compiles for the shapes that miss.
func Used(rules Rules, loaded Set, usage Usage) Set {
	lookup := rules.Lookup(loaded)
	used := map[Shape]bool{}
	for shape := range usage {
		if i := lookup(shape); i >= 0 {
			used[loaded[i]] = true
		} else if bucket, compiles := rules.Fallback(shape); compiles {
			used[bucket] = true
		}
	}
	return slices.SortedFunc(maps.Keys(used), Shape.Compare)
}
