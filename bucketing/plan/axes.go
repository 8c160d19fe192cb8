package plan

import (
	"cmp"
	"slices"
	"sort"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A projection picks the two dimensions in which one kind of step varies. Buckets with the same x
// form a row.
type projection struct {
	holds   func(bucketing.Shape) bool
	project func(bucketing.Shape) (x, y int)
	shape   func(x, y int) bucketing.Shape
	// queryIsX and queryIsY say which dimension, if any, is a query length.
	queryIsX, queryIsY bool
}

// projections are the kinds of step. Each has buckets of its own, so each gets a plane of its own.
var projections = []projection{
	{ // one prompt
		holds:    func(s bucketing.Shape) bool { return s.Phase == bucketing.Prefill && s.Batch == 1 },
		project:  func(s bucketing.Shape) (int, int) { return s.Query, s.Blocks },
		shape:    func(x, y int) bucketing.Shape { return bucketing.PrefillShape(1, x, y) },
		queryIsX: true,
	},
	{ // several prompts without context
		holds:    func(s bucketing.Shape) bool { return s.Phase == bucketing.Prefill && s.Batch > 1 && s.Blocks == 0 },
		project:  func(s bucketing.Shape) (int, int) { return s.Batch, s.Query },
		shape:    func(x, y int) bucketing.Shape { return bucketing.PrefillShape(x, y, 0) },
		queryIsY: true,
	},
	{
		holds:   func(s bucketing.Shape) bool { return s.Phase == bucketing.Decode },
		project: func(s bucketing.Shape) (int, int) { return s.Batch, s.Blocks },
		shape:   bucketing.DecodeShape,
	},
}

// coordinates projects those of shapes that are of this kind.
func (k projection) coordinates(shapes []bucketing.Shape) (xs, ys []int) {
	for _, shape := range shapes {
		if k.holds(shape) {
			x, y := k.project(shape)
			xs = append(xs, x)
			ys = append(ys, y)
		}
	}
	return xs, ys
}

// An axis is the sizes that a plane's buckets can have in one dimension, in rising order. Its first
// entry lies below every shape, so that "before the first cell" needs no special case.
type axis struct {
	sizes []int
	// allowed says whether the planner may choose each size. The others only keep a cell from
	// straddling a bucket of the own list.
	allowed []bool
}

func (a axis) last() int { return len(a.sizes) - 1 }

// find is the index of the smallest size that holds n, or one past the last if none does.
func (a axis) find(n int) int { return max(1, sort.SearchInts(a.sizes, n)) }

// axisSpec says what an axis is made from.
type axisSpec struct {
	// The shapes that need a bucket run from first to last. Sizes are chosen on multiples of step.
	first, last, step int
	// exact are sizes that may be chosen even if they are off the step, and cuts are further sizes.
	exact, cuts []int
	// steps counts the recorded steps of each size.
	steps map[int]int64
}

func (spec axisSpec) build() axis {
	exact := distinct(append(spec.exact, spec.last))
	sizes := slices.Concat(ladder(spec.first, spec.last, spec.step), exact, spec.cuts, spec.popular())
	sizes = slices.DeleteFunc(sizes, func(size int) bool { return size < spec.first })
	a := axis{sizes: distinct(append(sizes, spec.first-1))}
	for _, size := range a.sizes {
		_, isExact := slices.BinarySearch(exact, size)
		a.allowed = append(a.allowed, isExact || size >= spec.first && size < spec.last && size%spec.step == 0)
	}
	return a
}

// popular lists the sizes that the ladder must not step over: those that traffic piles up on, and the
// largest that it reaches.
func (spec axisSpec) popular() []int {
	var total int64
	aligned := map[int]int64{}
	for size, count := range spec.steps {
		aligned[min(bucketing.RoundUp(size, spec.step), spec.last)] += count
		total += count
	}
	largest := spec.first
	var sizes []int
	for size, count := range aligned {
		largest = max(largest, size)
		if float64(count) > popularShare*float64(total) {
			sizes = append(sizes, size)
		}
	}
	return append(sizes, largest)
}

// layAxes chooses the axes for the regions that need a bucket. It also returns the sizes on the x axis
// at which the conditions for safety change.
func layAxes(p *problem, kind projection, regions []bucketing.Region) (xAxis, yAxis axis, keyRows []int) {
	x := axisSpec{first: bucketing.MaxBlocks, step: 1, steps: map[int]int64{}}
	y := axisSpec{first: bucketing.MaxBlocks, step: 1, steps: map[int]int64{}}
	queryStep := cmp.Or(p.options.Align, bucketing.TraitsOf(p.rules).QueryStep)
	if kind.queryIsX {
		x.step = queryStep
	}
	if kind.queryIsY {
		y.step = queryStep
	}
	for _, region := range regions {
		lowX, lowY := kind.project(region.Smallest())
		highX, highY := kind.project(region.Largest())
		x.first, x.last = min(x.first, lowX), max(x.last, highX)
		y.first, y.last = min(y.first, lowY), max(y.last, highY)
	}
	for shape, count := range p.usage {
		if kind.holds(shape) {
			shapeX, shapeY := kind.project(shape)
			x.steps[shapeX] += count
			y.steps[shapeY] += count
		}
	}

	x.exact, y.exact = kind.coordinates(p.pinned)
	x.exact = append(x.exact, limitRows(p, kind, regions)...)
	x.cuts, y.cuts = kind.coordinates(p.rules.Default())
	keyRows = distinct(slices.Concat(x.exact, x.cuts, []int{x.last}))
	if p.options.Align == 0 {
		// The own list is safe by definition, so with its sizes there is always a way.
		x.exact = append(x.exact, slices.DeleteFunc(slices.Clone(x.cuts), func(n int) bool { return n > x.last })...)
		y.exact = append(y.exact, slices.DeleteFunc(slices.Clone(y.cuts), func(n int) bool { return n > y.last })...)
	}
	previousX, previousY := kind.coordinates(p.options.Previous)
	x.cuts = append(x.cuts, previousX...)
	y.cuts = append(y.cuts, previousY...)
	xAxis = x.build()

	// The top of each row may be chosen, so that a cover is no larger than it must be.
	tops := make([]int, len(xAxis.sizes))
	for _, region := range regions {
		from, _ := kind.project(region.Smallest())
		to, top := kind.project(region.Largest())
		for i := xAxis.find(from); i <= xAxis.find(to); i++ {
			tops[i] = max(tops[i], top)
		}
	}
	y.exact = append(y.exact, tops[1:]...)
	return xAxis, y.build(), keyRows
}

// limitRows lists the rows at which one of the engine's limits starts to bind.
func limitRows(p *problem, kind projection, regions []bucketing.Region) []int {
	var rows []int
	if warmup, ok := p.rules.(dummyWarmup); ok && kind.queryIsX {
		rows = append(rows, warmup.LongestPlainPrompt())
	}
	if kind.queryIsY {
		// The limit on tokens ends a row of merged prompts where the next must be shorter.
		for i, region := range regions[1:] {
			if before := regions[i]; region.Query.Max < before.Query.Max {
				rows = append(rows, before.Batch.Max)
			}
		}
	}
	return rows
}
