package plan

import (
	"math"
	"math/rand/v2"
	"slices"
)

// An objective rates a layout by its total score. Lower is better, and infinity is never chosen.
type objective func(*score) float64

func faults(s *score) float64 { return s.faults }

// A search changes layouts by seeded simulated annealing, so its results repeat.
type search struct {
	rng *rand.Rand
	// undo holds the layers as they were before the change being tried.
	undo    layout
	touched []int
}

func newSearch() *search { return &search{rng: rand.New(rand.NewPCG(1, 2))} }

// edit returns layer i of l for changing, after noting how to undo that.
func (s *search) edit(l layout, i int) *layer {
	if !slices.Contains(s.touched, i) {
		s.touched = append(s.touched, i)
		s.undo = append(s.undo, make(layout, max(0, len(l)-len(s.undo)))...)
		s.undo[i].points, s.undo[i].result = append(s.undo[i].points[:0], l[i].points...), l[i].result
	}
	return &l[i]
}

// rate scores the edited layers. Faults beyond tolerated rate as infinity.
func (s *search) rate(l layout, goal objective, tolerated float64) float64 {
	for _, i := range s.touched {
		if l[i].rescore(tolerated); l[i].result.faults > tolerated {
			return math.Inf(1)
		}
	}
	total := l.total()
	return goal(&total)
}

func (s *search) keep() { s.touched = s.touched[:0] }

func (s *search) revert(l layout) {
	for _, i := range s.touched {
		l[i].points, s.undo[i].points = s.undo[i].points, l[i].points
		l[i].result = s.undo[i].result
	}
	s.keep()
}

// A schedule steers one run of annealing.
type schedule struct {
	steps int
	// A change that is worse by heat is taken fairly often at first, and by the end hardly ever.
	heat float64
	// price, if set, lets the number of graphs vary, and is what n of them cost.
	price func(n int) float64
}

// anneal walks through safe layouts from start, and offers each to found.
func (s *search) anneal(start layout, goal objective, plan schedule, found frontier) {
	l := start.clone()
	value := goal(new(l.total()))
	found.offer(l, value)
	cooling := math.Pow(0.03, 1/float64(plan.steps))
	for range plan.steps {
		plan.heat *= cooling
		bar := value + plan.heat*s.rng.ExpFloat64()
		var legal bool
		if plan.price != nil && s.rng.IntN(5) == 0 {
			bar += plan.price(l.graphs())
			legal = s.resize(l)
			bar -= plan.price(l.graphs())
		} else {
			legal = s.change(l)
		}
		if legal {
			if next := s.rate(l, goal, 0); next <= bar && !math.IsInf(next, 1) {
				s.keep()
				value = next
				found.offer(l, value)
			}
		}
		s.revert(l)
	}
}

// polish anneals a layout without changing its number of graphs, and returns the best it saw.
func (s *search) polish(start layout, goal objective, heat float64, steps int) layout {
	found := frontier{}
	s.anneal(start, goal, schedule{steps: steps, heat: heat}, found)
	return found[start.graphs()].layout
}

// repair changes l until it has no faults, and reports whether it got there within steps.
func (s *search) repair(l layout, steps int) bool {
	const heat = 0.02
	now := l.total().faults
	for ; steps > 0 && now > 0 && l.graphs() > 0; steps-- {
		if s.change(l) {
			tolerated := now + heat*s.rng.ExpFloat64()
			if next := s.rate(l, faults, tolerated); next <= tolerated {
				now = next
				s.keep()
			}
		}
		s.revert(l)
	}
	return now == 0
}

// grow adds the best of tries random buckets to a safe layout, if any of them is an improvement.
func (s *search) grow(start layout, goal objective, tries int) (layout, bool) {
	l, best := start.clone(), start
	total := l.total()
	lowest := goal(&total)
	for range tries {
		if s.insert(l) {
			if next := s.rate(l, goal, 0); next < lowest {
				lowest, best = next, l.clone()
			}
		}
		s.revert(l)
	}
	return best, best.graphs() > start.graphs()
}

// branch grows a layout through a new row, for an engine on which a row is safe only
// with its whole ladder. It copies a row to a lower x, and then drops the buckets that are missed least.
func (s *search) branch(start layout, goal objective) (layout, bool) {
	l := start.clone()
	i := slices.IndexFunc(l, func(each layer) bool { return each.fullY > 0 })
	if i < 0 {
		return start, false
	}
	from := l[i].points[s.rng.IntN(len(l[i].points))].x
	x := 1 + s.rng.Int32N(from)
	for _, b := range start[i].points {
		if b.x == from && l[i].at(x, b.y).legal {
			l[i].points = append(l[i].points, point{x: x, y: b.y})
		}
	}
	l[i].rescore(0)
	safe := func(total *score) float64 {
		if total.faults > 0 {
			return math.Inf(1)
		}
		return goal(total)
	}
	if l[i].result.faults > 0 {
		return start, false
	}
	for fewer := true; fewer && l.graphs() > start.graphs()+1; {
		l, fewer = s.shrink(l, safe)
	}
	return l, true
}

// shrink removes the unpinned bucket that goal misses least.
func (s *search) shrink(start layout, goal objective) (layout, bool) {
	l, best := start.clone(), start
	lowest := math.Inf(1)
	for i := range start {
		for j, b := range start[i].points {
			if b.pinned {
				continue
			}
			layer := s.edit(l, i)
			layer.points = slices.Delete(layer.points, j, j+1)
			if next := s.rate(l, goal, math.Inf(1)); next < lowest {
				lowest, best = next, l.clone()
			}
			s.revert(l)
		}
	}
	return best, best.graphs() < start.graphs()
}

// settle lowers each unpinned bucket for as long as that does no harm, so that none is larger
// than its job needs.
func (s *search) settle(start layout, goal objective) layout {
	l := start.clone()
	total := l.total()
	now := goal(&total)
	lowered := func(i, j int, dx, dy int32) bool {
		layer := s.edit(l, i)
		defer s.revert(l)
		b := &layer.points[j]
		b.x, b.y = b.x-dx, b.y-dy
		if b.pinned || !layer.at(b.x, b.y).legal {
			return false
		}
		next := s.rate(l, goal, 0)
		if next > now {
			return false
		}
		now = next
		s.keep()
		return true
	}
	for moved := true; moved; {
		moved = false
		for i := range l {
			for j := range l[i].points {
				for lowered(i, j, 0, 1) || lowered(i, j, 1, 0) {
					moved = true
				}
			}
		}
	}
	return l
}
