package plan

import "slices"

// A point is a bucket on a plane.
type point struct {
	x, y   int32
	pinned bool
}

// A patch is the cells above (x0, y0) and up to (x1, y1).
type patch struct{ x0, y0, x1, y1 int32 }

// A score is how the buckets of one plane do.
type score struct {
	millis    demand // the time of each scenario
	footprint footprint
	// faults is zero for safe buckets, and grows with how far from safe they are.
	faults float64
}

// What faults weigh, on the scale of a bucket's relative excess over its allowed cost.
const (
	anyFault       = 0.05
	structureFault = 0.5
)

// sort puts points in the engine's order of preference. They are nearly in it already.
func (p *plane) sort(points []point) {
	for i := 1; i < len(points); i++ {
		for j := i; j > 0 && p.at(points[j].x, points[j].y).rank < p.at(points[j-1].x, points[j-1].y).rank; j-- {
			points[j], points[j-1] = points[j-1], points[j]
		}
	}
}

// score evaluates sorted points without visiting the cells. The cells that earlier buckets took
// lie under a staircase; each bucket takes the few patches between that staircase and its own
// corner, and running sums give their demand. It gives up once the faults exceed tolerated.
func (p *plane) score(points []point, tolerated float64, s *score) {
	*s = score{}
	var buffer [32]point
	stairs := buffer[:0] // corners, with x rising and y falling
	for n, b := range points {
		c := p.at(b.x, b.y)
		s.footprint.add(c.footprint)

		right := len(stairs) // the first corner at or past b.x
		for right > 0 && stairs[right-1].x >= b.x {
			right--
		}
		floor := int32(0)
		if right < len(stairs) {
			floor = stairs[right].y
		}
		if floor >= c.probe { // an earlier bucket would take its warmup step
			s.faults += structureFault
			continue
		}
		if b.y < p.fullY && (n+1 == len(points) || points[n+1].x != b.x) {
			s.faults += structureFault
		}

		left, x := right, b.x
		for ; left > 0; left-- {
			corner := stairs[left-1]
			p.take(patch{corner.x, floor, x, b.y}, b, c.millis, s)
			if corner.y >= b.y {
				break
			}
			x, floor = corner.x, corner.y
		}
		if left == 0 {
			p.take(patch{0, floor, x, b.y}, b, c.millis, s)
		}
		if s.faults > tolerated {
			return
		}
		if left > 0 && stairs[left-1].y == b.y {
			left--
		}
		if right < len(stairs) && stairs[right].x == b.x {
			right++
		}
		stairs = slices.Replace(stairs, left, right, b)
	}

	x := int32(0)
	for _, corner := range append(stairs, point{x: p.lastX()}) {
		if cells := p.count(patch{x, corner.y, corner.x, p.lastY()}); cells > 0 {
			s.faults += structureFault + float64(cells)/float64(len(p.cells))
		}
		x = corner.x
	}
}

// take runs a patch in the bucket b, which costs millis.
func (p *plane) take(area patch, b point, millis float64, s *score) {
	if p.count(area) == 0 {
		return
	}
	all, left, down, both := &p.below[p.index(area.x1, area.y1)], &p.below[p.index(area.x0, area.y1)],
		&p.below[p.index(area.x1, area.y0)], &p.below[p.index(area.x0, area.y0)]
	for i := range s.millis {
		s.millis[i] += millis * (all[i] - left[i] - down[i] + both[i])
	}
	first := p.at(area.x0+1, area.y0+1)
	if first.plain && b.y > 1 {
		s.faults += structureFault
	}
	if millis > first.allowed {
		s.faults += anyFault + 1 - first.allowed/millis
	}
}

// count is the number of admissible cells in a patch.
func (p *plane) count(area patch) int32 {
	return p.admissible[p.index(area.x1, area.y1)] - p.admissible[p.index(area.x0, area.y1)] -
		p.admissible[p.index(area.x1, area.y0)] + p.admissible[p.index(area.x0, area.y0)]
}
