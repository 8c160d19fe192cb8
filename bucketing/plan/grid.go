package plan

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// GridRules are the rules of an engine whose lookup is [bucketing.FirstFit] in the order of
// Prefer. The planner can plan for any such rules.
type GridRules interface {
	bucketing.Rules
	// Prefer orders buckets. One that fits inside another comes before it.
	Prefer(a, b bucketing.Shape) int
	// Accepts reports whether the engine would load and warm a bucket unchanged.
	Accepts(bucket bucketing.Shape) bool
}

// dummyWarmup is an engine that warms buckets by sending dummy requests through its lookup, and has
// a kernel of its own for prompts without context.
type dummyWarmup interface {
	WarmupShape(bucket bucketing.Shape) bucketing.Shape
	LongestPlainPrompt() int
}

// How hard the search tries. Ten times the steps hardly ever save a graph. Heat is in units of
// what one graph is worth.
const (
	repairSteps = 5_000
	growTries   = 300
	branchTries = 6
	roughSteps  = 3_000
	roughHeat   = 0.1
	fineRounds  = 4
	fineSteps   = 70_000
	fineHeat    = 0.5
)

// manyGraphs is where a plan stops growing unless it is asked for more, and where a completion is
// no longer worth refining. Every step of the search takes time in proportion to the graphs.
const manyGraphs = 512

// A grid plans for an engine whose buckets have two dimensions.
type grid struct {
	*job
	*search
	planes []*plane
	shapes []bucketing.Shape // of the usage, in order
	// baseline is the time of each scenario on the default set, and unpadded that of the usage.
	baseline demand
	unpadded float64
	// finest is the time of the usage if every cell had a bucket.
	finest float64
	// gain is how many times over a change in a scenario's time shows in its latency.
	gain demand
}

func newGrid(job *job) *grid {
	g := &grid{job: job, search: newSearch(), shapes: job.usage.Shapes()}
	for _, kind := range projections {
		if p := newPlane(kind, job); p != nil {
			g.planes = append(g.planes, p)
		}
	}
	return g
}

// add gives a shape weight in a scenario, if it is admissible.
func (g *grid) add(shape bucketing.Shape, s scenario, weight float64) {
	if p := g.planeOf(shape); p != nil {
		if i := p.index(p.locate(shape)); p.admissible[i] > 0 {
			p.below[i][s] += weight
			if s == recorded {
				g.unpadded += weight * g.Cost.StepMillis(shape)
			}
		}
	}
}

// weigh adds the scenarios that need no forecast, and readies the planes for scoring.
func (g *grid) weigh() {
	for _, shape := range g.shapes {
		g.add(shape, recorded, float64(g.usage[shape]))
	}
	for _, p := range g.planes {
		for x := int32(1); x <= p.lastX(); x++ {
			for y := int32(1); y <= p.lastY(); y++ {
				if i := p.index(x, y); p.admissible[i] > 0 {
					millis, _ := g.defaultMillis(p.bucket(x, y))
					p.below[i][anywhere] = logWidth(p.xs, x) * logWidth(p.ys, y) / millis
					g.finest += p.below[i][recorded] * p.cells[i].millis
					for s, weight := range p.below[i] {
						g.baseline[s] += weight * millis
					}
				}
			}
		}
		p.accumulate()
	}
}

func logWidth(axis []int, i int32) float64 {
	return math.Log(float64(axis[i]+2) / float64(axis[i-1]+2))
}

func (g *grid) planeOf(shape bucketing.Shape) *plane {
	for _, p := range g.planes {
		if p.holds(shape) {
			return p
		}
	}
	return nil
}

// smallest returns the safe layout with the fewest graphs that the search can find.
func (g *grid) smallest() (layout, error) {
	var all layout
	for _, p := range g.planes {
		l, err := g.safeStart(p)
		if err != nil {
			return nil, err
		}
		for {
			fewer, ok := g.shrink(l, faults)
			if !ok || !g.repair(fewer, effort(repairSteps, l)) {
				break
			}
			l = fewer
		}
		all = append(all, l[0])
	}
	return all, nil
}

// safeStart returns some safe layout of one plane. Close to the length limit, pinned buckets can
// leave the engine no way to warm a cover; it then gives up their rows, the longest first.
func (g *grid) safeStart(p *plane) (layout, error) {
	var pins []point
	for _, bucket := range g.pinned {
		if p.holds(bucket) {
			x, y := p.locate(bucket)
			pins = append(pins, point{x, y, true})
		}
	}
	for {
		// The cover assumes first fit. Under another order it can need mending.
		l := layout{{plane: p, points: p.cover(pins)}}
		if l[0].rescore(math.Inf(1)); g.repair(l, effort(repairSteps, l)) {
			return l, nil
		}
		if len(pins) == 0 {
			return nil, fmt.Errorf("%w runs every %v within %g times its default cost, with query lengths on multiples of %d; allow more slowdown or a finer alignment",
				ErrNoSafeSet, p.bucket(1, 1).Phase, g.MaxSlowdown, g.Align)
		}
		longest := pins[len(pins)-1].x
		pins = slices.DeleteFunc(pins, func(b point) bool { return b.x == longest })
	}
}

// effort scales steps down for a large layout, where each takes longer.
func effort(steps int, l layout) int { return steps * 64 / max(64, l.graphs()) }

// ratio is the time of a scenario over that on the default set, less one.
func (g *grid) ratio(total *score, s scenario) float64 {
	if g.baseline[s] == 0 {
		return 0
	}
	return total.millis[s]/g.baseline[s] - 1
}

func (g *grid) paddingPct(total *score) float64 { return 100 * (total.millis[recorded]/g.unpadded - 1) }

// shortfall is how far a layout is from doing what was asked with margin to spare, or 0.
func (g *grid) shortfall(total *score, margin float64) (sum float64) {
	if g.MaxPaddingPct > 0 {
		return max(0, (g.paddingPct(total)-g.MaxPaddingPct)/100+margin)
	}
	for s, load := range loads {
		sum += max(0, g.gain[s]*g.ratio(total, scenario(s))-load.tolerance+margin)
	}
	return sum
}

// slowness is what the search minimises: first the shortfall, then time everywhere.
func (g *grid) slowness(total *score) float64 {
	if total.footprint.exceeds(g.budget()) {
		return math.Inf(1)
	}
	sum := 6 * g.shortfall(total, 5e-4)
	for s, load := range loads {
		sum += load.weight * g.ratio(total, scenario(s))
	}
	return sum
}

func (g *grid) complete() (bucketing.Set, error) {
	g.weigh()
	l, err := g.smallest()
	if err != nil {
		return nil, err
	}
	if l.graphs() > manyGraphs {
		return l.set(), nil
	}
	goal := func(total *score) float64 { return g.ratio(total, recorded) + g.ratio(total, anywhere) }
	return g.settle(g.polish(l, goal, 0.002, effort(roughSteps, l)), goal).set(), nil
}

// plan starts from the smallest safe layout and adds the best bucket again and again, which gives
// the whole curve. It then works harder at the size that matters.
func (g *grid) plan() (bucketing.Set, []Point, error) {
	g.gain = forecast(g.job, g.shapes, g.add)
	g.weigh()
	if least := 100 * (g.finest/g.unpadded - 1); g.MaxPaddingPct > 0 && least > g.MaxPaddingPct {
		return nil, nil, fmt.Errorf("%w pads as little as %g%%: with query lengths on multiples of %d, any number of graphs pads %.1f%% or more",
			ErrNoSafeSet, g.MaxPaddingPct, g.Align, math.Floor(10*least)/10)
	}
	l, err := g.smallest()
	if err != nil {
		return nil, nil, err
	}
	if budget := g.budget(); budget != (footprint{}) {
		l = g.lightest(l, budget)
	}
	if err := g.admit(l.graphs(), l.total().footprint); err != nil {
		return nil, nil, err
	}

	found := g.ascend(g.polish(l, g.slowness, 0.02, 3*roughSteps))
	for round := range fineRounds {
		g.refine(found, fineHeat*math.Pow(0.7, float64(round)))
	}
	curve := found.curve()
	chosen := &curve[g.choose(curve)]
	chosen.layout = g.settle(chosen.layout, g.slowness)
	if g.shortfall(new(chosen.total()), 0) > 0 && g.MaxPaddingPct == 0 {
		g.doubts = append(g.doubts, "this plan is forecast to be slower than the default set at some load; a larger budget or a finer alignment would help")
	}

	points := make([]Point, len(curve))
	for i, l := range curve {
		points[i] = Point{Graphs: l.graphs(), PaddingPct: g.paddingPct(new(l.total()))}
	}
	return chosen.set(), points, nil
}

// choose picks the first layout of a curve that is good enough, or else the best.
func (g *grid) choose(curve []rated) int {
	if i := slices.IndexFunc(curve, func(r rated) bool { return g.enough(r.layout) }); i >= 0 {
		return i
	}
	return len(curve) - 1
}

func (g *grid) enough(l layout) bool { return !g.spendsBudget() && g.shortfall(new(l.total()), 0) == 0 }

// lightest moves the buckets of l to where they take the least of what is budgeted.
func (g *grid) lightest(l layout, budget footprint) layout {
	start := l.total().footprint
	goal := func(total *score) (sum float64) {
		if budget.seconds > 0 {
			sum += total.footprint.seconds / start.seconds
		}
		if budget.bytes > 0 {
			sum += total.footprint.bytes / start.bytes
		}
		return sum
	}
	return g.polish(l, goal, 0.005, 5*roughSteps)
}

// ascend grows l until the budget is spent or more graphs stop helping. With no budget to spend,
// it goes a little past the first layout that is good enough, to show what more would buy.
func (g *grid) ascend(l layout) frontier {
	found := frontier{}
	value := g.slowness(new(l.total()))
	found.offer(l, value)
	for last := cmp.Or(g.MaxGraphs, manyGraphs); ; {
		if g.enough(l) {
			last = min(last, l.graphs()+l.graphs()/4)
		}
		before := l.graphs()
		worthOf := func(next layout) float64 {
			return (value - g.slowness(new(next.total()))) / float64(max(1, next.graphs()-before))
		}
		start := l
		for grown := true; grown && l.graphs() < min(last, before+1+before/64); {
			l, grown = g.grow(l, g.slowness, growTries)
		}
		for range branchTries {
			if next, ok := g.branch(start, g.slowness); ok && next.graphs() <= last && worthOf(next) > worthOf(l) {
				l = next
			}
		}
		worth := worthOf(l)
		if worth < negligible {
			return found
		}
		g.anneal(l, g.slowness, schedule{steps: effort(roughSteps, l), heat: roughHeat * worth}, found)
		l, value = found[l.graphs()].layout, found[l.graphs()].value
	}
}

// negligible is a share of the time that is not worth a graph.
const negligible = 2e-5

// refine searches hard around the size that matters: the budget, or one graph fewer than is now
// enough. It lets the size vary at what a graph is worth there, so that whole rows can come and go.
func (g *grid) refine(found frontier, heat float64) {
	curve := found.curve()
	i := g.choose(curve)
	target := curve[i].graphs()
	if g.enough(curve[i].layout) && i > 0 {
		target--
	}
	from, to := curve[max(0, i-2)], curve[min(len(curve)-1, i+1)]
	worth := max((from.value-to.value)/float64(max(1, to.graphs()-from.graphs())), negligible)
	price := func(n int) float64 {
		off := float64(n - target)
		return worth * (off + 0.15*off*off)
	}
	g.anneal(curve[i].layout, g.slowness, schedule{effort(fineSteps, curve[i].layout), heat * worth, price}, found)
	maps.DeleteFunc(found, func(graphs int, _ rated) bool { return g.MaxGraphs > 0 && graphs > g.MaxGraphs })
}
