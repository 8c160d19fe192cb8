package plan

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A point is a bucket on a plane, as indexes into its axes.
type point struct {
	x, y   int
	pinned bool
}

// A layout is the buckets of one plane, in the engine's order of preference.
type layout []point

// layoutOf returns those of buckets that lie in the plane.
func (g *plane) layoutOf(buckets bucketing.Set) layout {
	var l layout
	for _, bucket := range buckets {
		if x, y, found := g.locate(bucket); found {
			l = append(l, point{x: x, y: y, pinned: g.problem.pinned.Contains(bucket)})
		}
	}
	slices.SortFunc(l, func(a, b point) int { return int(g.at(a.x, a.y).rank - g.at(b.x, b.y).rank) })
	return l
}

func (g *plane) setOf(l layout) bucketing.Set {
	buckets := make([]bucketing.Shape, len(l))
	for i, b := range l {
		buckets[i] = g.bucket(b.x, b.y)
	}
	return bucketing.NewSet(buckets...)
}

// sort restores the order of a layout after a move. Insertion is quickest, as few points are out of place.
func (g *plane) sort(l layout) {
	for i := 1; i < len(l); i++ {
		b := l[i]
		rank := g.at(b.x, b.y).rank
		j := i
		for ; j > 0 && rank < g.at(l[j-1].x, l[j-1].y).rank; j-- {
			l[j] = l[j-1]
		}
		l[j] = b
	}
}

// A rectangle is the cells above (x0, y0) and up to (x1, y1).
type rectangle struct{ x0, y0, x1, y1 int }

// needed is the number of cells in r that need a bucket.
func (g *plane) needed(r rectangle) int32 {
	return g.at(r.x1, r.y1).needed - g.at(r.x0, r.y1).needed - g.at(r.x1, r.y0).needed + g.at(r.x0, r.y0).needed
}

// A score is how a layout does.
type score struct {
	// value is by the objective that the plane is aimed at.
	value, size float64
	// breach is 0 for a safe layout. It grows with each ceiling that a bucket exceeds, in units of one
	// graph. It is infinite if a shape has no bucket or the engine cannot use one.
	breach float64
}

// score evaluates a layout without visiting the cells. The cells that earlier buckets took lie under a
// staircase. Each bucket takes the few rectangles between that staircase and its own corner, and the
// running sums give their weight. It gives up once the breach is over tolerated.
func (g *plane) score(l layout, tolerated float64) score {
	unusable := score{breach: unlimited}
	var total score
	var buffer [32]point
	stairs := buffer[:0] // corners, with x rising and y falling
	for i, b := range l {
		c := g.at(b.x, b.y)
		total.size += c.size
		total.value += c.charge

		// right is the first corner at or past the bucket, and floor is its height.
		right := len(stairs)
		for right > 0 && stairs[right-1].x >= b.x {
			right--
		}
		floor := 0
		if right < len(stairs) {
			floor = stairs[right].y
		}
		neverWarmed := floor >= int(c.warmupY)
		endsRowEarly := b.y < g.fullY && (i+1 == len(l) || l[i+1].x != b.x)
		if neverWarmed || endsRowEarly {
			return unusable
		}

		// left walks down the corners that the bucket rises above, and which leave the staircase.
		left := right
		taken := rectangle{x1: b.x, y0: floor, y1: b.y}
		for ; left > 0 && stairs[left-1].y < b.y; left-- {
			taken.x0 = stairs[left-1].x
			g.take(taken, b, &total)
			taken.x1, taken.y0 = stairs[left-1].x, stairs[left-1].y
		}
		taken.x0 = 0
		if left > 0 {
			taken.x0 = stairs[left-1].x
		}
		g.take(taken, b, &total)
		if total.breach > tolerated {
			return unusable
		}

		if left > 0 && stairs[left-1].y == b.y {
			left--
		}
		if right < len(stairs) && stairs[right].x == b.x {
			right++
		}
		if right == left+1 {
			stairs[left] = b
		} else {
			stairs = slices.Replace(stairs, left, right, b)
		}
	}

	x := 0
	for _, corner := range append(stairs, point{x: g.xs.last()}) {
		if g.needed(rectangle{x, corner.y, corner.x, g.ys.last()}) > 0 {
			return unusable
		}
		x = corner.x
	}
	return total
}

// take runs the cells of r in the bucket b.
func (g *plane) take(r rectangle, b point, total *score) {
	all, left, below, both := g.at(r.x1, r.y1), g.at(r.x0, r.y1), g.at(r.x1, r.y0), g.at(r.x0, r.y0)
	total.value += g.at(b.x, b.y).time * (all.weight - left.weight - below.weight + both.weight)
	if all.needed-left.needed-below.needed+both.needed == 0 {
		return
	}
	if over := excessOver(g.measuresAt(b.x, b.y), g.ceilingsAt(r.x0+1, r.y0+1)); over > 0 {
		total.breach += breachPrice + excessPrice*over
	}
}

// excessOver is the largest share by which a measure exceeds its ceiling, or 0 if none does.
func excessOver(measures, ceilings []float64) float64 {
	var worst float64
	for i, measure := range measures {
		if measure > ceilings[i] {
			worst = max(worst, measure/ceilings[i]-1)
		}
	}
	return worst
}
