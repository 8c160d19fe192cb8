package report

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// misses are the steps that the engine can run, and that have no bucket in a set.
type misses struct {
	usage bucketing.Usage
	// wastedMillis is their time above that of the unpadded shapes, by phase, without any compile.
	wastedMillis map[bucketing.Phase]float64
}

func findMisses(j judged) misses {
	found := misses{usage: bucketing.Usage{}, wastedMillis: map[bucketing.Phase]float64{}}
	if j.verdict.Misses == 0 {
		return found
	}
	router := bucketing.NewRouter(j.Rules, j.loaded)
	runnable := bucketing.Runnable(j.Rules)
	cost := j.Pricing().Cost
	for _, shape := range j.usage.Shapes() {
		route := router.Route(shape)
		if route.Missed() && runnable(shape) {
			steps := j.usage[shape]
			wasted := route.Millis(cost) - bucketing.UnpaddedMillis(j.Rules, cost, shape)
			found.usage[shape] = steps
			found.wastedMillis[shape.Phase] += float64(steps) * wasted
		}
	}
	return found
}

func (m misses) steps(phase bucketing.Phase) int64 {
	var steps int64
	for shape, count := range m.usage {
		if shape.Phase == phase {
			steps += count
		}
	}
	return steps
}

// busyRegion is a region with the number of steps that ran in it.
type busyRegion struct {
	bucketing.Region
	steps int64
}

// groups gathers the misses of a phase that are alike, within a factor of two in size and in blocks.
// The busiest group comes first.
func (m misses) groups(phase bucketing.Phase) []busyRegion {
	groups := map[[2]int]busyRegion{}
	for shape, steps := range m.usage {
		if shape.Phase != phase {
			continue
		}
		key := [2]int{doublings(shape.Size()), doublings(shape.Blocks)}
		group, seen := groups[key]
		if !seen {
			group.Region = bucketing.Box(shape, shape)
		}
		group.Batch = widen(group.Batch, shape.Batch)
		group.Query = widen(group.Query, shape.Query)
		group.Blocks = widen(group.Blocks, shape.Blocks)
		group.steps += steps
		groups[key] = group
	}
	return slices.SortedFunc(maps.Values(groups), busiestFirst)
}

// doublings numbers the ranges 0, 1, 2, 3-4, 5-8 and so on.
func doublings(n int) int { return bits.Len(uint(max(0, 2*n-1))) }

func widen(interval bucketing.Interval, value int) bucketing.Interval {
	return bucketing.Interval{Min: min(interval.Min, value), Max: max(interval.Max, value)}
}

// busiestFirst orders regions by their steps, and then by how many shapes they hold.
func busiestFirst(a, b busyRegion) int {
	return cmp.Or(
		cmp.Compare(b.steps, a.steps),
		cmp.Compare(b.shapes(), a.shapes()),
		a.Smallest().Compare(b.Smallest()),
		a.Largest().Compare(b.Largest()),
	)
}

func (r busyRegion) shapes() float64 {
	length := func(interval bucketing.Interval) float64 { return float64(interval.Max - interval.Min + 1) }
	return length(r.Batch) * length(r.Query) * length(r.Blocks)
}
