package plan

import (
	"cmp"
	"math"
	"slices"
)

// A front is a way to serve the cells of a plane up to some row.
type front struct {
	points []point
	// price is the number of buckets, and much more for each pinned one that had to be widened.
	price int
	// heights has, for the strip below each row, the y up to which it is served.
	heights []int32
	area    int // their sum
	// served is how many strips from the first on are served to the top.
	served int
	rows   int // the last strip that is served at all
}

const (
	widenPrice = 1000
	// frontsPerPrice bounds the fronts that a row keeps. More seldom exist, and then hardly differ.
	frontsPerPrice = 8
)

func (f *front) dominates(other *front) bool {
	for i := f.served + 1; i <= other.rows; i++ {
		if f.heights[i] < other.heights[i] {
			return false
		}
	}
	return f.price <= other.price
}

// cover returns the fewest buckets that include pins and serve every cell safely under first fit,
// or nil if there are none.
//
// It is a dynamic program over rows. What later rows must do depends only on the heights that
// earlier ones reach, and a cell's allowance changes only at a row of the default set, so no other
// row is ever a better choice.
func (p *plane) cover(pins []point) []point {
	rows := p.coverRows(pins)
	open := []*front{{heights: make([]int32, len(rows))}}
	for r := 1; r < len(rows); r++ {
		own := slices.DeleteFunc(slices.Clone(pins), func(b point) bool { return b.x != rows[r] })
		var made []*front
		open = slices.DeleteFunc(open, func(f *front) bool { return !p.canWait(f, rows, r) })
		for _, f := range open {
			p.climb(f, rows[:r+1], own, func(next *front) { made = append(made, next) })
		}
		if len(own) > 0 {
			open = nil // this row cannot be skipped
		}
		open = best(append(open, made...))
	}
	for _, f := range open {
		if p.count(patch{rows[f.served], 0, p.lastX(), p.lastY()}) == 0 {
			return f.points
		}
	}
	return nil
}

// coverRows lists 0 and the rows worth trying.
func (p *plane) coverRows(pins []point) []int32 {
	rows := []int32{0}
	wanted := false
	for x := int32(1); x <= p.lastX(); x++ {
		pinned := func(b point) bool { return b.x == x }
		beside := func(b point) bool { return b.x == x || b.x == x+1 }
		wanted = wanted || p.keyRows[p.xs[x]] || slices.ContainsFunc(pins, beside)
		legal := slices.ContainsFunc(p.cells[p.index(x, 0):p.index(x+1, 0)], func(c cell) bool { return c.legal })
		if wanted && legal || slices.ContainsFunc(pins, pinned) {
			rows, wanted = append(rows, x), false
		}
	}
	return rows
}

// canWait reports whether row r is still cheap enough for all that f left unserved before it.
func (p *plane) canWait(f *front, rows []int32, r int) bool {
	for i := f.served + 1; i < r; i++ {
		if y := f.heights[i] + 1; y <= p.lastY() && p.at(rows[r], y).millis > p.at(rows[i-1]+1, y).allowed {
			return false
		}
	}
	return true
}

// climb extends f by the last of rows. Each bucket reaches as high as is safe, and each height at
// which the row may stop gives a front.
func (p *plane) climb(f *front, rows []int32, pins []point, emit func(*front)) {
	x := rows[len(rows)-1]
	closing := p.at(x, p.lastY()).probe // no bucket can be warmed after one this high
	points := slices.Clip(f.points)
	price := f.price
	finish := func(b point, price int) {
		if b.y >= p.fullY {
			emit(p.extend(f, rows, append(slices.Clip(points), b), price))
		}
	}
	for y := int32(0); ; {
		limit := p.lastY()
		if len(pins) > 0 {
			limit = pins[0].y
		}
		highest, highestOpen := p.reach(f, rows, y, limit, closing, len(pins) > 0)
		next := point{x: x, y: highestOpen}
		switch {
		case len(pins) > 0 && highest == limit:
			next, pins = pins[0], pins[1:]
			if next.y >= closing {
				if wider, _ := p.reach(f, rows, y, p.lastY(), closing, false); wider > next.y {
					finish(point{x: x, y: wider}, price+widenPrice)
				}
			}
		case len(pins) == 0 && highest > highestOpen:
			finish(point{x: x, y: highest}, price+1)
		}
		if next.y == 0 {
			return
		}
		if price++; len(pins) == 0 {
			finish(next, price)
		}
		if points, y = append(points, next), next.y; y >= closing {
			return
		}
	}
}

// reach finds the highest bucket up to limit that can safely follow one at y, and the highest of
// those below closing. Each is 0 if there is none. pinned means that a bucket stands at limit.
func (p *plane) reach(f *front, rows []int32, y, limit, closing int32, pinned bool) (highest, highestOpen int32) {
	x := rows[len(rows)-1]
	allowed, plain := math.Inf(1), false
	for y++; y <= limit && !plain; y++ {
		// The bucket takes this height from the first strip that is not served that far.
		left := rows[f.served+slices.IndexFunc(f.heights[f.served+1:], func(height int32) bool { return height < y })]
		if p.count(patch{left, y - 1, x, y}) > 0 {
			corner := p.at(left+1, y)
			allowed, plain = min(allowed, corner.allowed), corner.plain
		}
		c := p.at(x, y)
		if c.millis > allowed {
			break
		}
		if c.legal || pinned && y == limit {
			if highest = y; y < closing {
				highestOpen = y
			}
		}
	}
	return highest, highestOpen
}

// extend is f with a row whose last bucket is the last of points. A strip with nothing admissible
// left above it counts as served to the top.
func (p *plane) extend(f *front, rows []int32, points []point, price int) *front {
	next := &front{points: points, price: price, heights: slices.Clone(f.heights), served: f.served, rows: len(rows) - 1}
	next.area = f.served * int(p.lastY())
	for i := f.served + 1; i < len(rows); i++ {
		height := max(f.heights[i], points[len(points)-1].y)
		if p.count(patch{rows[i-1], height, rows[i], p.lastY()}) == 0 {
			height = p.lastY()
		}
		next.heights[i] = height
		next.area += int(height)
		if height == p.lastY() && next.served == i-1 {
			next.served = i
		}
	}
	return next
}

// best drops the fronts that another beats, and returns the rest from the cheapest.
func best(fronts []*front) []*front {
	slices.SortStableFunc(fronts, func(a, b *front) int { return cmp.Or(a.price-b.price, b.area-a.area) })
	var kept []*front
	for _, f := range fronts {
		crowded := len(kept) >= frontsPerPrice && kept[len(kept)-frontsPerPrice].price == f.price
		if !crowded && !slices.ContainsFunc(kept, func(k *front) bool { return k.dominates(f) }) {
			kept = append(kept, f)
		}
	}
	return kept
}
