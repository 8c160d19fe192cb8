package warmup

import (
	"cmp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// maxMergedCost is how much more a merged bucket may cost than the dearest of those that it stands
// for. It is the slowdown that a safe set allows any shape.
const maxMergedCost = bucketing.DefaultMaxSlowdown

// coverOf returns the buckets that fit in no other. They alone hold every shape that the set does.
func coverOf(buckets bucketing.Set) bucketing.Set {
	var cover []bucketing.Shape
	for _, bucket := range slices.Backward(buckets) { // a bucket fits only in later ones
		if !slices.ContainsFunc(cover, bucket.Fits) {
			cover = append(cover, bucket)
		}
	}
	return bucketing.NewSet(cover...)
}

// earlyCover returns the buckets to warm before an early start. They hold every shape that the set
// does. Where that takes no further graph and little more work, they also hold the shapes that the
// set would compile for.
func earlyCover(rules bucketing.Rules, cost bucketing.Cost, buckets bucketing.Set) bucketing.Set {
	cover := mergedCover(rules, cost, buckets)
	if !bucketing.CompilesMisses(rules) {
		return cover
	}
	var corners []bucketing.Shape
	for _, region := range rules.Admissible() {
		corners = append(corners, region.Largest())
	}
	whole := mergedCover(rules, cost, buckets.Union(corners))
	if len(whole) > len(cover) {
		return cover
	}
	for _, larger := range whole {
		costsAboutAsMuch := func(bucket bucketing.Shape) bool {
			return bucket.Fits(larger) && cost.StepMillis(larger) <= maxMergedCost*cost.StepMillis(bucket)
		}
		if !takesAsItIs(rules, larger) || !slices.ContainsFunc(cover, costsAboutAsMuch) {
			return cover
		}
	}
	return whole
}

// mergedCover returns as few buckets as it can that hold every shape that the set does. They need
// not be in the set.
//
// A length limit makes a staircase of prompt buckets, in which a longer query has less context, so
// none fits in another. One slightly larger bucket holds them all, and takes one compile.
func mergedCover(rules bucketing.Rules, cost bucketing.Cost, buckets bucketing.Set) bucketing.Set {
	var merged []bucketing.Shape
	unmerged := largestFirst(cost, coverOf(buckets))
	for len(unmerged) > 0 {
		grown := unmerged[0]
		mostMillis := maxMergedCost * cost.StepMillis(grown)
		var left []bucketing.Shape
		for _, other := range unmerged[1:] {
			both := enclosing(grown, other)
			if other.Phase == grown.Phase && cost.StepMillis(both) <= mostMillis && takesAsItIs(rules, both) {
				grown = both
			} else {
				left = append(left, other)
			}
		}
		merged = append(merged, grown)
		unmerged = left
	}
	return coverOf(bucketing.NewSet(merged...))
}

// takesAsItIs reports whether the engine would hold a bucket, and not drop or alter it.
func takesAsItIs(rules bucketing.Rules, bucket bucketing.Shape) bool {
	loaded, _ := rules.Load(bucketing.Set{bucket})
	return loaded.Contains(bucket)
}

// enclosing is the smallest shape that two shapes of one phase fit in.
func enclosing(a, b bucketing.Shape) bucketing.Shape {
	return bucketing.Shape{
		Phase:  a.Phase,
		Batch:  max(a.Batch, b.Batch),
		Query:  max(a.Query, b.Query),
		Blocks: max(a.Blocks, b.Blocks),
	}
}

// largestFirst lists buckets by falling cost.
func largestFirst(cost bucketing.Cost, buckets bucketing.Set) []bucketing.Shape {
	order := slices.SortedFunc(slices.Values(buckets), cheaperBy(cost))
	slices.Reverse(order)
	return order
}

// cheaperBy returns the order of rising cost.
func cheaperBy(cost bucketing.Cost) func(a, b bucketing.Shape) int {
	return func(a, b bucketing.Shape) int {
		return cmp.Or(cmp.Compare(cost.StepMillis(a), cost.StepMillis(b)), a.Compare(b))
	}
}
