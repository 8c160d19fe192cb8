package plan

import (
	"math"
	"slices"
	"sort"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A list is a part whose buckets have one dimension.
type list struct {
	problem *problem
	rules   bucketing.SizeList
	// sizes are the candidates, after a first entry that stands for "none yet". buckets has the graphs
	// of each, and from the lowest candidate that may safely come directly before it.
	sizes   []int
	buckets []bucketing.Set
	from    []int
	// required is the size that the list must reach.
	required int
}

func newList(p *problem, rules bucketing.SizeList) *list {
	l := &list{problem: p, rules: rules}
	pinned := l.sizesOf(p.pinned)
	var largest int
	l.required, largest = l.extent(pinned)
	l.sizes = l.candidates(largest, pinned)

	l.buckets = make([]bucketing.Set, len(l.sizes))
	l.from = make([]int, len(l.sizes))
	for j := 1; j < len(l.sizes); j++ {
		l.buckets[j] = rules.Buckets(l.sizes[j])
		l.from[j] = l.from[j-1]
		if _, found := slices.BinarySearch(pinned, l.sizes[j-1]); found {
			l.from[j] = j - 1
		}
		for l.from[j] < j && !l.mayFollow(l.sizes[l.from[j]], l.buckets[j]) {
			l.from[j]++
		}
	}
	return l
}

// extent returns the size that the list must reach, and the largest that it may have. The engine sets
// memory aside for its largest graph, so a list outgrows the own list only to give decodes a graph.
func (l *list) extent(pinned []int) (required, largest int) {
	p, rules := l.problem, l.rules
	last := rules.Last / rules.Step * rules.Step
	if rules.Only != nil {
		last = 0
		for _, size := range rules.Only {
			if l.holds(size) {
				last = max(last, size)
			}
		}
	}
	// aligned is the smallest size that the engine allows and that holds size, or else the last.
	aligned := func(size int) int {
		if rules.Only == nil || size == 0 {
			return min(bucketing.RoundUp(size, rules.Step), last)
		}
		smallest := last
		for _, allowed := range rules.Only {
			if allowed >= size {
				smallest = min(smallest, allowed)
			}
		}
		return smallest
	}

	widest := 0
	for shape, count := range p.usage {
		if count > 0 && shape.Phase == bucketing.Decode {
			widest = max(widest, rules.Size(shape))
		}
	}
	required = max(rules.Required, aligned(rules.Headroom*widest))
	for _, shape := range p.outliers {
		required = max(required, aligned(rules.Size(shape)))
	}
	required = slices.Max(append(slices.Clone(pinned), required))
	largest = slices.Max(append(l.sizesOf(p.rules.Default()), required, aligned(required), aligned(widest)))
	return required, largest
}

// candidates lists the sizes to choose from, after one that stands for "none yet".
func (l *list) candidates(largest int, pinned []int) []int {
	p, rules := l.problem, l.rules
	sizes := slices.Clone(rules.Only)
	if rules.Only == nil {
		sizes = ladder(max(rules.After, everySizeUpTo), largest, rules.Step)
		for size := bucketing.RoundUp(rules.After, rules.Step); size <= min(largest, everySizeUpTo); size += rules.Step {
			sizes = append(sizes, size)
		}
		for shape := range p.usage {
			sizes = append(sizes, bucketing.RoundUp(rules.Size(shape), rules.Step))
		}
		// The sizes that the engine is known to hold are candidates even if they are off the step.
		sizes = slices.Concat(sizes, l.sizesOf(p.rules.Default()), l.sizesOf(p.options.Previous))
		sizes = append(sizes, bucketing.RoundUp(l.required, rules.Step))
	}
	sizes = slices.DeleteFunc(append(sizes, pinned...), func(size int) bool { return !l.holds(size) || size > largest })
	return distinct(append(sizes, rules.After))
}

func (l *list) holds(size int) bool { return size > l.rules.After && size <= l.rules.Last }

// sizesOf lists, in order, the sizes of this list that the engine holds when it is given set.
func (l *list) sizesOf(set bucketing.Set) []int {
	if len(set) == 0 {
		return nil
	}
	loaded, _ := l.problem.rules.Load(set)
	var sizes []int
	for _, bucket := range loaded {
		if size := l.rules.Size(bucket); l.holds(size) {
			sizes = append(sizes, size)
		}
	}
	return distinct(sizes)
}

// mayFollow reports whether buckets can safely run the smallest steps that the size before cannot.
func (l *list) mayFollow(before int, buckets bucketing.Set) bool {
	p := l.problem
	for _, bucket := range buckets {
		// A list may count several tokens for each request.
		perUnit := l.rules.Size(bucket) / bucket.Size()
		smallest := bucketing.MaxQuery
		for _, region := range p.rules.Admissible() {
			if region.Phase == bucket.Phase {
				smallest = min(smallest, region.Smallest().Size())
			}
		}
		if smallest > bucket.Size() {
			continue
		}
		shape := bucketing.SizeBucket(bucket.Phase, max(smallest, before/perUnit+1))
		if l.rules.Pads != nil && !l.rules.Pads(shape, bucket) {
			return false
		}
		own := p.own.Route(shape)
		if !own.Missed() && bucketing.HasGraph(p.rules, own.Bucket) && !bucketing.HasGraph(p.rules, bucket) {
			return false
		}
		for member, cost := range p.family {
			if cost.StepMillis(bucket) > p.bounds[member]*own.Millis(cost) {
				return false
			}
		}
	}
	return true
}

// chain prices the candidates by an objective.
func (l *list) chain(o *objective) chain {
	// Each of these has an entry for each candidate and phase.
	upTo := make([][2]float64, len(l.sizes)) // the weight of the steps up to it
	time := make([][2]float64, len(l.sizes)) // of a step in its bucket
	for s := range o.steps {
		if size := l.rules.Size(s.shape); size > l.rules.After && size <= l.sizes[len(l.sizes)-1] {
			upTo[sort.SearchInts(l.sizes, size)][s.shape.Phase] += s.weight
		}
	}
	eager := make([]float64, len(l.sizes)) // the value of the steps up to each candidate, without graphs
	charge := make([]float64, len(l.sizes))
	for j := 1; j < len(l.sizes); j++ {
		eager[j] = eager[j-1]
		for _, bucket := range l.buckets[j] {
			time[j][bucket.Phase] = o.time(bucketing.Route{Bucket: bucket})
			eager[j] += upTo[j][bucket.Phase] * o.time(bucketing.Route{Bucket: bucket, Eager: true})
			charge[j] += l.problem.compileCharge(bucket)
		}
		for phase := range upTo[j] {
			upTo[j][phase] += upTo[j-1][phase]
		}
	}
	return chain{
		from: l.from,
		link: func(i, j int) float64 {
			return (upTo[j][0]-upTo[i][0])*time[j][0] + (upTo[j][1]-upTo[i][1])*time[j][1] + charge[j]
		},
		tail: func(j int) float64 {
			if l.sizes[j] < l.required && len(l.sizes) > 1 { // an empty list can reach nothing
				return math.Inf(1)
			}
			return eager[len(eager)-1] - eager[j]
		},
	}
}

// survey solves every length, since that is cheap, unless only the smallest is wanted.
func (l *list) survey(o *objective, lowest, most float64) []choice {
	length := int(min(most, maxListLength))
	if lowest >= highestPrice {
		length = 0
	}
	var choices []choice
	for _, path := range l.chain(o).solve(length) {
		var buckets []bucketing.Shape
		for _, j := range path.candidates {
			buckets = append(buckets, l.buckets[j]...)
		}
		set := bucketing.NewSet(buckets...)
		choices = append(choices, choice{set, l.problem.size(l.problem.footprint(set)), path.value})
	}
	return choices
}

func (l *list) refine(o *objective, near choice, _ float64) []choice {
	return l.survey(o, 0, float64(len(l.sizesOf(near.buckets)))+nearby)
}
