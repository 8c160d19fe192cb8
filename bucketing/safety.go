package bucketing

import (
	"fmt"
	"slices"
	"sort"
)

// Safety is how a set treats every admissible shape, whatever the traffic.
type Safety struct {
	// Covered means that Uncovered is empty: every admissible shape has a bucket.
	Covered   bool     `json:"covered"`
	Uncovered []Region `json:"uncovered"`
	// Problems are the buckets that the engine cannot use as they are. One that has the same
	// problem on the engine's own list does no new harm, and is left out.
	Problems []Problem `json:"problems"`
	// WorstSlowdown is the largest cost of a shape's bucket over that of its bucket on the engine's
	// own list, by any cost of the model's family. Slowest is such a shape.
	WorstSlowdown float64 `json:"worst_slowdown"`
	Slowest       Shape   `json:"slowest_shape,omitzero"`
	// Unreachable are the buckets that no step can run in. They waste warmup time, but are not unsafe.
	Unreachable Set `json:"unreachable"`
}

// check looks up every admissible shape in the set that the engine loads from buckets. It cuts the
// shapes into cells at the buckets' sizes, so that one lookup answers for a whole cell.
func check(rules Rules, family []Cost, buckets Set) Safety {
	loaded, problems := rules.Load(buckets)
	given := newPricedSet(rules, family, loaded)
	own := newPricedSet(rules, family, rules.Default())
	both := loaded.Union(own.buckets)
	cuts := [...]Cuts{Prefill: CutsOf(both.Phase(Prefill)), Decode: CutsOf(both.Phase(Decode))}

	safety := Safety{Uncovered: []Region{}, Problems: newProblems(rules, problems)}
	for _, bucket := range TraitsOf(rules).Pinned.Without(loaded) {
		problem := Problem{Bucket: bucket, Fate: Missing, Reason: "in this mode, every set needs it"}
		safety.Problems = append(safety.Problems, problem)
	}
	reached := make([]bool, len(loaded))
	losesGraph := make([]bool, len(loaded))
	for _, region := range rules.Admissible() {
		for cell := range region.Split(cuts[region.Phase]) {
			if gap, found := gapIn(cell, given.lookup); found {
				safety.Uncovered = append(safety.Uncovered, gap)
			}
			shape := cell.Largest()
			i := given.lookup(shape)
			if i < 0 {
				continue
			}
			reached[i] = true
			j := own.lookup(shape)
			if j < 0 {
				continue
			}
			for member := range family {
				slowdown := given.millis[member][i] / own.millis[member][j]
				if slowdown > safety.WorstSlowdown {
					safety.WorstSlowdown = slowdown
					safety.Slowest = shape
				}
			}
			if own.hasGraph[j] && !given.hasGraph[i] && !losesGraph[i] {
				losesGraph[i] = true
				reason := fmt.Sprintf("it is too large for a device graph, which %v has on the default set", shape)
				safety.Problems = append(safety.Problems, Problem{Bucket: loaded[i], Fate: Misused, Reason: reason})
			}
		}
	}
	safety.Uncovered = mergeGaps(safety.Uncovered)
	safety.Covered = len(safety.Uncovered) == 0
	safety.Unreachable = unreachable(rules, loaded, reached)
	return safety
}

// pricedSet is a loaded set with what [check] asks of each bucket worked out once.
type pricedSet struct {
	buckets  Set
	lookup   Lookup
	millis   [][]float64 // by member of the family, then by bucket
	hasGraph []bool
}

func newPricedSet(rules Rules, family []Cost, loaded Set) pricedSet {
	set := pricedSet{buckets: loaded, lookup: rules.Lookup(loaded), millis: make([][]float64, len(family))}
	for _, bucket := range loaded {
		set.hasGraph = append(set.hasGraph, HasGraph(rules, bucket))
		for member, cost := range family {
			set.millis[member] = append(set.millis[member], cost.StepMillis(bucket))
		}
	}
	return set
}

// newProblems leaves out the problems that the engine's own list has too.
func newProblems(rules Rules, problems []Problem) []Problem {
	if len(problems) == 0 {
		return []Problem{}
	}
	_, ownProblems := rules.Load(rules.Default())
	inherited := map[Problem]bool{}
	for _, problem := range ownProblems {
		inherited[problem] = true
	}
	return slices.DeleteFunc(slices.Clone(problems), func(problem Problem) bool { return inherited[problem] })
}

// unreachable lists the buckets that no admissible shape reached, and that no larger step can.
func unreachable(rules Rules, loaded Set, reached []bool) Set {
	buckets := Set{}
	if !CompilesMisses(rules) || !slices.Contains(reached, false) {
		return buckets // an engine that can do without a graph runs steps of any size
	}
	admissible := withinAdmissible(rules)
	runnable := Runnable(rules)
	pinned := TraitsOf(rules).Pinned
	for i, bucket := range loaded {
		holdsOutliers := runnable(bucket) && !admissible(bucket)
		if !reached[i] && !holdsOutliers && !pinned.Contains(bucket) {
			buckets = append(buckets, bucket)
		}
	}
	return buckets
}

// gapIn returns the part of a cell that has no bucket. That is all or none of it, except on an
// engine that refuses to pad the shortest queries as far as their bucket.
func gapIn(cell Region, lookup Lookup) (gap Region, found bool) {
	shape := cell.Smallest()
	queries := cell.Query.Max - cell.Query.Min + 1
	missing := sort.Search(queries, func(i int) bool {
		shape.Query = cell.Query.Min + i
		return lookup(shape) >= 0
	})
	cell.Query.Max = cell.Query.Min + missing - 1
	return cell, missing > 0
}
