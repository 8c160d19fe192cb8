package plan

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sort"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// projection picks the two dimensions in which one kind of step varies.
type projection struct {
	holds   func(bucketing.Shape) bool
	project func(bucketing.Shape) (x, y int)
	shape   func(x, y int) bucketing.Shape
	// alignX and alignY say which dimension, if any, is a query length.
	alignX, alignY bool
}

// The kinds of step. Each has buckets of its own, so each is planned in a plane of its own.
var projections = []projection{
	{ // one prompt
		holds:   func(s bucketing.Shape) bool { return s.Phase == bucketing.Prefill && s.Batch == 1 },
		project: func(s bucketing.Shape) (int, int) { return s.Query, s.Blocks },
		shape:   func(x, y int) bucketing.Shape { return bucketing.PrefillShape(1, x, y) },
		alignX:  true,
	},
	{ // several prompts, which never have context
		holds:   func(s bucketing.Shape) bool { return s.Phase == bucketing.Prefill && s.Batch > 1 && s.Blocks == 0 },
		project: func(s bucketing.Shape) (int, int) { return s.Batch, s.Query },
		shape:   func(x, y int) bucketing.Shape { return bucketing.PrefillShape(x, y, 0) },
		alignY:  true,
	},
	{
		holds:   func(s bucketing.Shape) bool { return s.Phase == bucketing.Decode },
		project: func(s bucketing.Shape) (int, int) { return s.Batch, s.Blocks },
		shape:   bucketing.DecodeShape,
	},
}

// A plane is a grid over one kind of step. Cell (x, y) holds the shapes above the previous value of
// each axis and up to xs[x] and ys[y]; that corner is the bucket that can be placed there.
// Index 0 of each axis is empty padding, so that "before the first cell" needs no special case.
type plane struct {
	projection
	xs, ys []int
	cells  []cell
	// below[i] sums the cells at or below cell i in both axes.
	below      []demand
	admissible []int32 // likewise, a count
	// keyRows are the sizes on the x axis at which the safety conditions change.
	keyRows map[int]bool
	// fullY is the y that each row of buckets must reach, or 0.
	fullY int32
}

type cell struct {
	millis float64 // of the bucket
	// allowed is the most that a bucket may cost if it runs this cell or any above it.
	allowed float64
	rank    int32 // in the engine's order of preference
	// probe is the lowest y that the bucket's warmup step could land in.
	probe int32
	// legal means that the planner may place a bucket here.
	legal bool
	// plain means that the cell must run in a bucket with y = 1, which has no context.
	plain bool
	// footprint is what the bucket takes from the budgets.
	footprint footprint
}

func (p *plane) index(x, y int32) int { return int(x)*len(p.ys) + int(y) }
func (p *plane) at(x, y int32) *cell  { return &p.cells[p.index(x, y)] }
func (p *plane) lastX() int32         { return int32(len(p.xs) - 1) }
func (p *plane) lastY() int32         { return int32(len(p.ys) - 1) }

func (p *plane) bucket(x, y int32) bucketing.Shape { return p.shape(p.xs[x], p.ys[y]) }

// locate finds the cell of a shape, or the nearest one.
func (p *plane) locate(shape bucketing.Shape) (x, y int32) {
	u, v := p.project(shape)
	return min(int32(sort.SearchInts(p.xs, u)), p.lastX()), min(int32(sort.SearchInts(p.ys, v)), p.lastY())
}

// newPlane lays a grid over the admissible shapes of one kind, or returns nil if there are none.
// Its demand is still to be filled in.
func newPlane(kind projection, job *job) *plane {
	regions := slices.DeleteFunc(slices.Clone(job.rules.Admissible()), func(r bucketing.Region) bool { return !kind.holds(r.Largest()) })
	if len(regions) == 0 {
		return nil
	}
	p := &plane{projection: kind}
	choosable := p.layAxes(regions, job)
	if regions[0].Phase == bucketing.Decode && job.rules.Limits().ContiguousPA {
		_, p.fullY = p.locate(regions[0].Largest())
	}
	p.cells = make([]cell, len(p.xs)*len(p.ys))
	p.below = make([]demand, len(p.cells))
	p.admissible = make([]int32, len(p.cells))

	rules := job.rules.(GridRules)
	quirks, _ := job.rules.(dummyWarmup)
	var order []int32
	for i := range p.cells {
		x, y := int32(i/len(p.ys)), int32(i%len(p.ys))
		c := &p.cells[i]
		c.allowed, c.probe = math.Inf(1), y
		if x == 0 || y == 0 {
			continue
		}
		bucket := p.bucket(x, y)
		c.millis, c.footprint = job.Cost.StepMillis(bucket), job.footprint(bucket)
		c.legal = choosable(bucket) && rules.Accepts(bucket)
		if quirks != nil {
			_, c.probe = p.locate(quirks.WarmupShape(bucket))
			c.plain = p.alignX && bucket.Blocks == 0 && p.xs[x-1] < quirks.LongestPlainPrompt()
		}
		order = append(order, int32(i))
	}
	corner := func(i int32) bucketing.Shape { return p.bucket(i/int32(len(p.ys)), i%int32(len(p.ys))) }
	slices.SortFunc(order, func(i, j int32) int { return rules.Prefer(corner(i), corner(j)) })
	for rank, i := range order {
		p.cells[i].rank = int32(rank)
	}
	p.bound(regions, job)
	return p
}

// axisGrowth is the spacing of an axis. Buckets closer than this hardly differ in cost.
const axisGrowth = 1.025

// layAxes chooses the axes, and returns the test of whether the planner may choose a bucket on
// them. They also hold the sizes of the default and the pinned buckets, so that no cell straddles one.
func (p *plane) layAxes(regions []bucketing.Region, job *job) (choosable func(bucketing.Shape) bool) {
	stepX, stepY := 1, 1
	if p.alignX {
		stepX = job.Align
	}
	if p.alignY {
		stepY = job.Align
	}
	firstX, firstY := p.project(regions[0].Smallest())
	var lastX, lastY int
	for _, region := range regions {
		x, y := p.project(region.Largest())
		lastX, lastY = max(lastX, x), max(lastY, y)
	}
	busyX, busyY := map[int]int64{}, map[int]int64{}
	for shape, count := range job.usage {
		if p.holds(shape) {
			x, y := p.project(shape)
			busyX[min(bucketing.RoundUp(x, stepX), lastX)] += count
			busyY[min(bucketing.RoundUp(y, stepY), lastY)] += count
		}
	}
	p.xs = append(ladder(firstX, lastX, stepX), busiest(busyX)...)
	p.ys = append(ladder(firstY, lastY, stepY), busiest(busyY)...)
	// These rows may be chosen even if they are not aligned.
	rows := map[int]bool{lastX: true}
	if quirks, ok := job.rules.(dummyWarmup); ok && p.alignX && quirks.LongestPlainPrompt() > 0 {
		rows[quirks.LongestPlainPrompt()] = true
	}
	for i, region := range regions[1:] {
		// The token limit ends a row of batched prompts where the next must be shorter.
		if before := regions[i].Largest(); p.alignY && region.Query.Max < before.Query {
			rows[before.Batch] = true
		}
	}
	for _, bucket := range slices.Concat(job.rules.Default(), job.pinned) {
		if p.holds(bucket) {
			x, y := p.project(bucket)
			rows[x] = rows[x] || job.pinned.Contains(bucket)
			p.ys = append(p.ys, y)
		}
	}
	p.xs = distinct(slices.AppendSeq(append(p.xs, firstX-1), maps.Keys(rows)))
	p.keyRows = map[int]bool{}
	for x := range rows {
		p.keyRows[x] = true
	}

	// The top of each column is on the axis, so that a cover bucket is no larger than it must be.
	// Where the limits leave no aligned size above such an edge, the edge itself may be chosen.
	tops := make([]int, len(p.xs))
	for _, region := range regions {
		from, _ := p.project(region.Smallest())
		to, top := p.project(region.Largest())
		for x := sort.SearchInts(p.xs, from); x <= sort.SearchInts(p.xs, to); x++ {
			tops[x] = max(tops[x], top)
		}
	}
	p.ys = distinct(append(append(p.ys, tops[1:]...), firstY-1))
	p.ys = p.ys[sort.SearchInts(p.ys, firstY-1):]
	return func(bucket bucketing.Shape) bool {
		x, y := p.project(bucket)
		return (rows[x] || x < lastX && x%stepX == 0) && y <= lastY && (y%stepY == 0 || slices.Contains(tops, y))
	}
}

// ladder lists multiples of step from first on, thinned to axisGrowth, and last.
func ladder(first, last, step int) []int {
	sizes := []int{last}
	for size := bucketing.RoundUp(first, step); size < last; size = max(size+step, int(float64(size)*axisGrowth)/step*step) {
		sizes = append(sizes, size)
	}
	return sizes
}

// busiest lists the sizes that have over a fiftieth of the steps. Traffic piles up on such sizes,
// and the ladder may step over them.
func busiest(steps map[int]int64) []int {
	var total int64
	for _, count := range steps {
		total += count
	}
	maps.DeleteFunc(steps, func(_ int, count int64) bool { return count <= total/50 })
	return slices.Collect(maps.Keys(steps))
}

func distinct[T cmp.Ordered](values []T) []T {
	slices.Sort(values)
	return slices.Compact(values)
}

// bound marks the admissible cells, and limits what may run each to MaxSlowdown times its default.
func (p *plane) bound(regions []bucketing.Region, job *job) {
	var corners []bucketing.Shape
	for _, x := range p.xs[1:] {
		corners = append(corners, p.shape(x, p.ys[1]))
	}
	for _, y := range p.ys[1:] {
		corners = append(corners, p.shape(p.xs[1], y))
	}
	cuts := bucketing.CutsOf(corners)
	for _, region := range regions {
		for part := range region.Split(cuts) {
			i := p.index(p.locate(part.Largest()))
			if p.admissible[i] == 0 {
				p.admissible[i] = 1
				if millis, ok := job.defaultMillis(part.Largest()); ok {
					p.cells[i].allowed = job.MaxSlowdown * millis
				}
			}
		}
	}
	for x := p.lastX(); x > 0; x-- {
		for y := p.lastY(); y > 0; y-- {
			c := p.at(x, y)
			c.allowed = min(c.allowed, p.at(min(x+1, p.lastX()), y).allowed, p.at(x, min(y+1, p.lastY())).allowed)
		}
	}
}

// accumulate turns the demand and the admissible marks of each cell into running sums.
func (p *plane) accumulate() {
	for x := int32(1); x <= p.lastX(); x++ {
		for y := int32(1); y <= p.lastY(); y++ {
			i, left, down, both := p.index(x, y), p.index(x-1, y), p.index(x, y-1), p.index(x-1, y-1)
			p.admissible[i] += p.admissible[left] + p.admissible[down] - p.admissible[both]
			for s := range p.below[i] {
				p.below[i][s] += p.below[left][s] + p.below[down][s] - p.below[both][s]
			}
		}
	}
}
