package plan

import (
	"maps"
	"math"
	"slices"
)

// energy is what annealing minimises, in units of one graph, where a graph must save price.
func (sc score) energy(price float64) float64 { return sc.value/price + sc.size + sc.breach }

// An archive holds the best safe layout that was seen in each [sizeClass].
type archive map[int]scoredLayout

type scoredLayout struct {
	layout layout
	score  score
}

func (a archive) offer(l layout, sc score) {
	if sc.breach > 0 {
		return
	}
	best, known := a[sizeClass(sc.size)]
	if !known || sc.value < best.score.value {
		a[sizeClass(sc.size)] = scoredLayout{append(best.layout[:0], l...), sc}
	}
}

// anneal walks from start by random moves, and offers each layout on its way to found. It takes a move
// for the worse now and then, ever more seldom, and so gets out of local optima. It returns the safe
// layout with the least energy, or start if it met none.
func (g *plane) anneal(start layout, price float64, found archive) layout {
	current := slices.Clone(start)
	now := g.score(current, unlimited)
	if math.IsInf(now.breach, 1) {
		return start
	}
	found.offer(current, now)
	best, leastEnergy := slices.Clone(start), unlimited
	if now.breach == 0 {
		leastEnergy = now.energy(price)
	}

	length := annealMoves * usualBuckets / max(usualBuckets, len(start))
	heat := startHeat
	cooling := math.Pow(endHeat/startHeat, 1/float64(length))
	var proposal layout
	for range length {
		heat *= cooling
		proposal = g.move(append(proposal[:0], current...))
		if !g.placeable(proposal) {
			continue
		}
		g.sort(proposal)
		// A move that breaks several more ceilings seldom pays, so its score is not worth finishing.
		next := g.score(proposal, now.breach+2*breachPrice)
		if next.energy(price) > now.energy(price)+heat*g.rng.ExpFloat64() {
			continue
		}
		current, proposal = proposal, current
		now = next
		found.offer(current, now)
		if now.breach == 0 && now.energy(price) < leastEnergy {
			best = append(best[:0], current...)
			leastEnergy = now.energy(price)
		}
	}
	return best
}

// placeable reports whether l has buckets, and the planner may place them all.
func (g *plane) placeable(l layout) bool {
	for _, b := range l {
		if !b.pinned && !g.at(b.x, b.y).allowed {
			return false
		}
	}
	return len(l) > 0
}

// choices returns the layouts of an archive that beat all smaller ones.
func (g *plane) choices(found archive) []choice {
	var layouts []scoredLayout
	for _, class := range slices.Sorted(maps.Keys(found)) {
		layouts = append(layouts, found[class])
	}
	var choices []choice
	for _, each := range improving(layouts, func(each scoredLayout) float64 { return each.score.value }) {
		l, sc := each.layout, each.score
		if len(l) <= maxTightened {
			l, sc = g.tighten(l)
		}
		choices = append(choices, choice{g.setOf(l), sc.size, sc.value})
	}
	return improving(choices, func(c choice) float64 { return c.value })
}

// tighten lowers each bucket of a safe layout for as long as that does no harm, so that none is larger
// than its job needs.
func (g *plane) tighten(l layout) (layout, score) {
	now := g.score(l, 0)
	var proposal layout
	for lowered := true; lowered; {
		lowered = false
		for i := range l {
			for _, by := range []point{{y: 1}, {x: 1}} {
				for !l[i].pinned && g.at(l[i].x-by.x, l[i].y-by.y).allowed {
					proposal = append(proposal[:0], l...)
					proposal[i].x -= by.x
					proposal[i].y -= by.y
					g.sort(proposal)
					next := g.score(proposal, 0)
					if next.breach > 0 || next.value > now.value || next.size > now.size {
						break
					}
					l, proposal = proposal, l
					now = next
					lowered = true
				}
			}
		}
	}
	return l, now
}
