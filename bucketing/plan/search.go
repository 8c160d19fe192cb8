package plan

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A layer is the buckets of one plane, in the engine's order of preference, and their score.
type layer struct {
	*plane
	points []point
	result score
}

// A layout is a set of buckets, a layer for each plane.
type layout []layer

func (l layout) clone() layout {
	clone := slices.Clone(l)
	for i := range clone {
		clone[i].points = slices.Clone(clone[i].points)
	}
	return clone
}

func (l layout) graphs() (n int) {
	for i := range l {
		n += len(l[i].points)
	}
	return n
}

func (l layout) total() (sum score) {
	for i := range l {
		result := &l[i].result
		for s := range sum.millis {
			sum.millis[s] += result.millis[s]
		}
		sum.footprint.add(result.footprint)
		sum.faults += result.faults
	}
	return sum
}

func (l layout) set() bucketing.Set {
	var buckets []bucketing.Shape
	for _, layer := range l {
		for _, b := range layer.points {
			buckets = append(buckets, layer.bucket(b.x, b.y))
		}
	}
	return bucketing.NewSet(buckets...)
}

func (l *layer) rescore(tolerated float64) {
	l.sort(l.points)
	l.score(l.points, tolerated, &l.result)
}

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

// pick chooses a bucket evenly from all layers.
func (s *search) pick(l layout) (layerIndex, pointIndex int) {
	pointIndex = s.rng.IntN(l.graphs())
	for pointIndex >= len(l[layerIndex].points) {
		pointIndex -= len(l[layerIndex].points)
		layerIndex++
	}
	return layerIndex, pointIndex
}

// stride is a distance along an axis of n cells: mostly short, now and then long.
func (s *search) stride(n int32) int32 {
	u := s.rng.Float64()
	return 1 + int32(float64(n)*u*u*u*u/3)
}

func (s *search) near(v, last int32) int32 {
	if s.rng.IntN(2) == 0 {
		return max(1, v-s.stride(last))
	}
	return min(last, v+s.stride(last))
}

// insert adds a bucket a little below an existing one, so that it splits that one's traffic.
func (s *search) insert(l layout) bool {
	i, j := s.pick(l)
	layer := s.edit(l, i)
	b := point{x: layer.points[j].x, y: layer.points[j].y}
	lower := func(v, last int32) int32 { return max(1, v-s.stride(last)-s.stride(last)) }
	switch s.rng.IntN(4) {
	case 0:
		b.x = lower(b.x, layer.lastX())
	case 1:
		b.x, b.y = lower(b.x, layer.lastX()), lower(b.y, layer.lastY())
	case 2:
		b.y = lower(b.y, layer.lastY())
	default:
		b.y = 1 + s.rng.Int32N(b.y)
	}
	layer.points = append(layer.points, b)
	return layer.at(b.x, b.y).legal
}

// change makes one random change that keeps the number of buckets, and reports whether it is legal.
func (s *search) change(l layout) bool {
	i, j := s.pick(l)
	if l[i].points[j].pinned {
		return false
	}
	layer := s.edit(l, i)
	b := &layer.points[j]
	switch move := s.rng.IntN(10); {
	case move < 2: // anywhere else, in any phase
		if !s.insert(l) {
			return false
		}
		layer.points = slices.Delete(layer.points, j, j+1)
		return true
	case move < 5: // its whole row
		from, to := b.x, s.near(b.x, layer.lastX())
		for k := range layer.points {
			if b := &layer.points[k]; b.x == from && !b.pinned {
				if b.x = to; !layer.at(b.x, b.y).legal {
					return false
				}
			}
		}
		return from != to
	case move < 6: // into the row of another
		b.x, b.y = layer.points[s.rng.IntN(len(layer.points))].x, s.near(b.y, layer.lastY())
	case move < 7:
		b.x, b.y = s.near(b.x, layer.lastX()), b.y+int32(s.rng.IntN(2))*(s.near(b.y, layer.lastY())-b.y)
	default:
		b.y = s.near(b.y, layer.lastY())
	}
	return layer.at(b.x, b.y).legal
}

// resize adds or removes a bucket or a whole row, and reports whether that is legal.
func (s *search) resize(l layout) bool {
	move := s.rng.IntN(8)
	if move < 3 {
		return s.insert(l)
	}
	i, j := s.pick(l)
	layer := s.edit(l, i)
	b := layer.points[j]
	if move < 7 {
		layer.points = slices.DeleteFunc(layer.points, func(o point) bool { return !o.pinned && o.x == b.x && (o.y == b.y || move == 6) })
		return len(layer.points) > 0
	}
	x := s.near(b.x, layer.lastX())
	for _, o := range layer.points {
		if o.x == b.x && (o.y == 1 || o.y == b.y) {
			if layer.points = append(layer.points, point{x: x, y: o.y}); !layer.at(x, o.y).legal {
				return false
			}
		}
	}
	return true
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

// A frontier holds the best layout found for each number of graphs.
type frontier map[int]rated

type rated struct {
	layout
	value float64
}

func (f frontier) offer(l layout, value float64) {
	if best, ok := f[l.graphs()]; !ok || value < best.value {
		f[l.graphs()] = rated{l.clone(), value}
	}
}

// curve lists the layouts that beat all smaller ones, from the smallest.
func (f frontier) curve() []rated {
	var curve []rated
	for _, graphs := range slices.Sorted(maps.Keys(f)) {
		if len(curve) == 0 || f[graphs].value < curve[len(curve)-1].value {
			curve = append(curve, f[graphs])
		}
	}
	return curve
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
