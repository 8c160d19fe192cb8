package plan

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// dummyWarmup is an engine that warms a bucket by sending a dummy step through its lookup, and has a
// kernel of its own for prompts without context.
type dummyWarmup interface {
	WarmupShape(bucket bucketing.Shape) bucketing.Shape
	LongestPlainPrompt() int
}

// A plane is a part whose buckets have two dimensions. It is a grid over one kind of step. Cell (x, y)
// holds the shapes above the previous size of each axis and up to its own, and its largest shape is the
// bucket that can be placed there.
//
// Safety is a set of measures that never fall as a bucket grows: its time by each cost of the family,
// whether it is too large for a device graph, and whether it has context. Each cell has a ceiling on
// each measure, and a bucket may run the cell if it is under them all.
type plane struct {
	problem *problem
	kind    projection
	xs, ys  axis
	cells   []cell
	// measures and ceilings have measureCount entries for each cell. A cell's ceilings hold for all the
	// cells above it too, so the lowest cell of a rectangle speaks for the whole.
	measureCount       int
	measures, ceilings []float64
	// keyRows are the sizes on the x axis at which the ceilings change.
	keyRows []int
	// fullY is the y that every row must reach, or 0.
	fullY int
	// pins are the buckets that every layout has.
	pins layout
	// stepCells has the cell of each step of the demand, or -1 if it is not in this plane.
	stepCells []int32
	rng       *rand.Rand
}

type cell struct {
	// weight is that of the steps in this cell and all below it, and needed counts the cells among those
	// that need a bucket. Differences of these give the sum over any rectangle.
	weight float64
	needed int32
	// rank is the place of the cell's bucket in the engine's order of preference.
	rank int32
	// warmupY is where the dummy step that warms the bucket lands.
	warmupY int32
	// allowed means that the planner may place the bucket.
	allowed bool
	// time is the bucket's by the objective, size its share of [problem.size], and charge its
	// [problem.compileCharge].
	time, size, charge float64
}

// newPlanes returns a plane for each kind of step that needs buckets. It returns none if some shapes
// are of no known kind.
func newPlanes(p *problem, rules GridRules) ([]part, error) {
	var regions []bucketing.Region
	for _, region := range p.rules.Admissible() {
		if region.Phase == bucketing.Decode {
			regions = append(regions, region)
		} else {
			regions = slices.AppendSeq(regions, region.Split(bucketing.Cuts{Batch: []int{1}}))
		}
	}
	for _, shape := range p.outliers {
		regions = append(regions, bucketing.Box(shape, shape))
	}

	var planes []part
	placed := 0
	for _, kind := range projections {
		own := slices.DeleteFunc(slices.Clone(regions), func(r bucketing.Region) bool { return !kind.holds(r.Largest()) })
		if len(own) == 0 {
			continue
		}
		g := &plane{problem: p, kind: kind, rng: rand.New(rand.NewPCG(2, 2))}
		g.xs, g.ys, g.keyRows = layAxes(p, kind, own)
		if err := checkCells(own[0].Phase, g.xs.last(), g.ys.last()); err != nil {
			return nil, err
		}
		g.describeBuckets(rules)
		g.setCeilings(own)
		planes = append(planes, g)
		placed += len(own)
	}
	if placed < len(regions) {
		return nil, nil
	}
	return planes, nil
}

// checkCells refuses a grid that is too large to work on.
func checkCells(phase bucketing.Phase, rows, columns int) error {
	if rows*columns > maxCells {
		return fmt.Errorf("the %v buckets have too many different sizes, %d by %d; the limit is %d pairs",
			phase, rows, columns, maxCells)
	}
	return nil
}

func (g *plane) index(x, y int) int { return x*len(g.ys.sizes) + y }
func (g *plane) at(x, y int) *cell  { return &g.cells[g.index(x, y)] }

func (g *plane) bucket(x, y int) bucketing.Shape { return g.kind.shape(g.xs.sizes[x], g.ys.sizes[y]) }

func (g *plane) measuresAt(x, y int) []float64 {
	return g.measures[g.index(x, y)*g.measureCount:][:g.measureCount]
}

func (g *plane) ceilingsAt(x, y int) []float64 {
	return g.ceilings[g.index(x, y)*g.measureCount:][:g.measureCount]
}

// locate finds the cell of a shape, if the plane has one.
func (g *plane) locate(shape bucketing.Shape) (x, y int, found bool) {
	if !g.kind.holds(shape) {
		return 0, 0, false
	}
	x, y = g.kind.project(shape)
	x, y = g.xs.find(x), g.ys.find(y)
	return x, y, x <= g.xs.last() && y <= g.ys.last()
}

// The measures that follow those of the family. Each is 1 if it does not apply and 2 if it does, so a
// ceiling of 1 forbids it.
const (
	lacksGraph = iota
	hasContext
	flagMeasures
)

func flagMeasure(applies bool) float64 {
	if applies {
		return 2
	}
	return 1
}

// describeBuckets works out what each cell's bucket costs, and what the engine makes of it.
func (g *plane) describeBuckets(rules GridRules) {
	p := g.problem
	g.cells = make([]cell, len(g.xs.sizes)*len(g.ys.sizes))
	g.measureCount = len(p.family) + flagMeasures
	g.measures = make([]float64, len(g.cells)*g.measureCount)
	warmup, warmsByDummy := p.rules.(dummyWarmup)

	order := make([]point, 0, len(g.cells))
	single := make(bucketing.Set, 1)
	for x := 1; x <= g.xs.last(); x++ {
		for y := 1; y <= g.ys.last(); y++ {
			bucket := g.bucket(x, y)
			measures := g.measuresAt(x, y)
			for member, cost := range p.family {
				measures[member] = cost.StepMillis(bucket)
			}
			flags := measures[len(p.family):]
			flags[lacksGraph] = flagMeasure(!bucketing.HasGraph(p.rules, bucket))
			flags[hasContext] = flagMeasure(bucket.Blocks > 0)

			c := g.at(x, y)
			single[0] = bucket
			c.size = p.size(p.footprint(single))
			c.charge = p.compileCharge(bucket)
			c.allowed = g.xs.allowed[x] && g.ys.allowed[y] && rules.Accepts(bucket)
			c.warmupY = int32(y)
			if warmsByDummy && warmup.WarmupShape(bucket) != bucket {
				_, warmupY, _ := g.locate(warmup.WarmupShape(bucket))
				c.warmupY = int32(warmupY)
			}
			order = append(order, point{x: x, y: y})
		}
	}
	slices.SortFunc(order, func(a, b point) int { return rules.Prefer(g.bucket(a.x, a.y), g.bucket(b.x, b.y)) })
	for rank, b := range order {
		g.at(b.x, b.y).rank = int32(rank)
	}
	g.pins = g.layoutOf(p.pinned)
}

// setCeilings marks the cells of regions as needing a bucket, and bounds what may run each by what
// runs it on the engine's own list.
func (g *plane) setCeilings(regions []bucketing.Region) {
	g.ceilings = slices.Repeat([]float64{math.Inf(1)}, len(g.measures))
	for _, region := range regions {
		lowX, lowY, _ := g.locate(region.Smallest())
		highX, highY, _ := g.locate(region.Largest())
		for x := lowX; x <= highX; x++ {
			for y := lowY; y <= highY; y++ {
				g.at(x, y).needed = 1
			}
		}
		// Contiguous attention looks up the batch and the blocks apart, so each row needs the whole cache.
		if region.Phase == bucketing.Decode && g.problem.rules.Limits().ContiguousPA {
			g.fullY = max(g.fullY, highY)
		}
	}
	for x := g.xs.last(); x > 0; x-- {
		for y := g.ys.last(); y > 0; y-- {
			ceilings := g.ceilingsAt(x, y)
			if g.at(x, y).needed > 0 {
				g.boundByOwnList(x, y)
			}
			lowerTo(ceilings, g.ceilingsAt(min(x+1, g.xs.last()), y))
			lowerTo(ceilings, g.ceilingsAt(x, min(y+1, g.ys.last())))
		}
	}
	for x := 1; x <= g.xs.last(); x++ {
		for y := 1; y <= g.ys.last(); y++ {
			g.at(x, y).needed += g.at(x-1, y).needed + g.at(x, y-1).needed - g.at(x-1, y-1).needed
		}
	}
}

func (g *plane) boundByOwnList(x, y int) {
	p := g.problem
	ceilings := g.ceilingsAt(x, y)
	flags := ceilings[len(p.family):]
	shape := g.bucket(x, y)
	warmup, warmsByDummy := p.rules.(dummyWarmup)
	if warmsByDummy && g.kind.queryIsX && shape.Blocks == 0 && g.xs.sizes[x-1] < warmup.LongestPlainPrompt() {
		flags[hasContext] = flagMeasure(false)
	}

	own := p.own.Route(shape)
	if own.Missed() {
		return
	}
	if bucketing.HasGraph(p.rules, own.Bucket) {
		flags[lacksGraph] = flagMeasure(false)
	}
	for member, millis := range p.ownMillis[own.Index] {
		ceilings[member] = p.bounds[member] * millis
	}
}

// lowerTo lowers each of ceilings to its counterpart in others.
func lowerTo(ceilings, others []float64) {
	for i, other := range others {
		if other < ceilings[i] {
			ceilings[i] = other
		}
	}
}

// aim sets the weights and the times of the cells to those of an objective.
func (g *plane) aim(o *objective) {
	if g.stepCells == nil {
		for s := range o.steps {
			index := -1
			if x, y, found := g.locate(s.shape); found {
				index = g.index(x, y)
			}
			g.stepCells = append(g.stepCells, int32(index))
		}
	}
	for i := range g.cells {
		g.cells[i].weight = 0
	}
	next := 0
	for s := range o.steps {
		if index := g.stepCells[next]; index >= 0 {
			g.cells[index].weight += s.weight
		}
		next++
	}
	for x := 1; x <= g.xs.last(); x++ {
		for y := 1; y <= g.ys.last(); y++ {
			c := g.at(x, y)
			c.time = o.blend(g.measuresAt(x, y))
			c.weight += g.at(x-1, y).weight + g.at(x, y-1).weight - g.at(x-1, y-1).weight
		}
	}
}

// survey starts from the smallest cover, and anneals it at a price for each graph that falls in stages.
func (g *plane) survey(o *objective, lowest, most float64) []choice {
	current := g.smallestCover()
	if current == nil {
		return nil
	}
	g.aim(o)
	found := archive{}
	for price := highestPrice; ; price *= priceDecay {
		current = g.anneal(current, price, found)
		if price <= lowest || g.score(current, unlimited).size > most {
			return g.choices(found)
		}
	}
}

// refine anneals near at a higher price, at the given one and at a lower. It anneals the previous set too,
// since chance alone seldom finds its buckets.
func (g *plane) refine(o *objective, near choice, price float64) []choice {
	g.aim(o)
	found := archive{}
	current := g.layoutOf(near.buckets)
	for _, factor := range []float64{1 / priceDecay, 1, priceDecay} {
		current = g.anneal(current, factor*price, found)
	}
	previous := g.layoutOf(g.problem.options.Previous)
	if g.placeable(previous) {
		g.anneal(previous, price, found)
	}
	return g.choices(found)
}
