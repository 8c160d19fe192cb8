package plan

import (
	"cmp"
	"slices"
)

// smallestCover returns the fewest buckets that include the pins and run every needed cell safely
// under first fit, or nil if there are none.
//
// Close to the length limit, a row can warm only one bucket with long context. If a given bucket takes
// that place and leaves no way to a cover, it is given up, the longest row first.
func (g *plane) smallestCover() layout {
	pins := slices.Clone(g.pins)
	slices.SortFunc(pins, func(a, b point) int { return cmp.Or(a.x-b.x, a.y-b.y) })
	closesRow := func(b point) bool { return b.y >= g.closingY(b.x) && b.y < g.ys.last() }
	for {
		if cover := g.cover(pins); cover != nil {
			g.sort(cover)
			return cover
		}
		blocking := len(pins) - 1
		for blocking >= 0 && !closesRow(pins[blocking]) {
			blocking--
		}
		if blocking < 0 {
			return nil
		}
		pins = slices.Delete(pins, blocking, blocking+1)
	}
}

// closingY is the height of a row from which on all buckets have the same warmup step. The engine can
// warm only one of them, so it is the last of its row.
func (g *plane) closingY(x int) int { return int(g.at(x, g.ys.last()).warmupY) }

// A partialCover is a way to run the cells of a plane with the rows up to some x. The cells between
// two neighbouring candidate rows are a strip.
type partialCover struct {
	points layout
	// heights has, for the strip below each candidate row, the y up to which it has buckets.
	heights []int
	area    int // their sum
	// done is how many strips, from the first on, need nothing more. reached is the last with any bucket.
	done, reached int
}

// dominates reports whether c has no more buckets than other, and leaves no more to do.
func (c *partialCover) dominates(other *partialCover) bool {
	for strip := c.done + 1; strip <= other.reached; strip++ {
		if c.heights[strip] < other.heights[strip] {
			return false
		}
	}
	return len(c.points) <= len(other.points)
}

// cover is a dynamic program over rows. What later rows must do depends only on the heights that
// earlier ones reach, so only the partial covers that no other dominates are carried along.
func (g *plane) cover(pins layout) layout {
	rows := g.candidateRows(pins)
	open := []*partialCover{{heights: make([]int, len(rows))}}
	for r := 1; r < len(rows); r++ {
		inRow := 0
		for inRow < len(pins) && pins[inRow].x == rows[r] {
			inRow++
		}
		open = slices.DeleteFunc(open, func(c *partialCover) bool { return !g.canWait(c, rows[:r+1]) })
		var next []*partialCover
		if inRow == 0 {
			next = slices.Clone(open) // the row may be skipped
		}
		for _, c := range open {
			next = append(next, g.climb(c, rows[:r+1], pins[:inRow])...)
		}
		open = undominated(next)
		pins = pins[inRow:]
	}
	for _, c := range open {
		if g.needed(rectangle{rows[c.done], 0, g.xs.last(), g.ys.last()}) == 0 {
			return c.points
		}
	}
	return nil
}

// candidateRows lists 0 and the rows worth trying. Ceilings change only at a key row, so no row between
// two of them is a better choice. A row just before a pinned one can do what the pins stand in the way of.
func (g *plane) candidateRows(pins layout) []int {
	pinned := make([]bool, len(g.xs.sizes)+1)
	for _, b := range pins {
		pinned[b.x] = true
	}
	rows := []int{0}
	wanted := false
	for x := 1; x <= g.xs.last(); x++ {
		_, isKey := slices.BinarySearch(g.keyRows, g.xs.sizes[x])
		wanted = wanted || isKey || pinned[x+1]
		usable := slices.ContainsFunc(g.cells[g.index(x, 0):g.index(x+1, 0)], func(c cell) bool { return c.allowed })
		if wanted && usable || pinned[x] {
			rows = append(rows, x)
			wanted = false
		}
	}
	return rows
}

// canWait reports whether the last of rows is still cheap enough for all that c left to do before it.
func (g *plane) canWait(c *partialCover, rows []int) bool {
	x := rows[len(rows)-1]
	for strip := c.done + 1; strip < len(rows)-1; strip++ {
		y := c.heights[strip] + 1
		if y <= g.ys.last() && excessOver(g.measuresAt(x, y), g.ceilingsAt(rows[strip-1]+1, y)) > 0 {
			return false
		}
	}
	return true
}

// climb extends c by the last of rows, which has the given pins. Each bucket goes as high as is safe,
// and each height at which the row may stop gives a partial cover.
func (g *plane) climb(c *partialCover, rows []int, pins layout) []*partialCover {
	x := rows[len(rows)-1]
	points := slices.Clone(c.points)
	var covers []*partialCover
	stopAt := func(b point) {
		if b.y >= g.fullY {
			covers = append(covers, g.extend(c, rows, append(slices.Clip(points), b)))
		}
	}
	for y := 0; y < g.closingY(x); {
		limit := g.ys.last()
		if len(pins) > 0 {
			limit = pins[0].y
		}
		highest, highestOpen := g.reach(c, rows, y, limit, len(pins) > 0)
		next := point{x: x, y: highestOpen}
		switch {
		case len(pins) > 0 && highest == limit:
			next = pins[0]
			pins = pins[1:]
		case len(pins) == 0 && highest > highestOpen:
			stopAt(point{x: x, y: highest})
		}
		if next.y == 0 {
			break
		}
		if len(pins) == 0 {
			stopAt(next)
		}
		points = append(points, next)
		y = next.y
	}
	return covers
}

// reach finds the highest bucket up to limit that can safely follow one at y in the last of rows, and
// the highest of those that do not close the row. Each is 0 if there is none. pinned means that a
// bucket stands at limit.
func (g *plane) reach(c *partialCover, rows []int, y, limit int, pinned bool) (highest, highestOpen int) {
	x := rows[len(rows)-1]
	ceilings := slices.Repeat([]float64{unlimited}, g.measureCount)
	for y++; y <= limit; y++ {
		// The bucket takes this height from the first strip that has none that high.
		strip := c.done + 1
		for c.heights[strip] >= y {
			strip++
		}
		if left := rows[strip-1]; g.needed(rectangle{left, y - 1, x, y}) > 0 {
			lowerTo(ceilings, g.ceilingsAt(left+1, y))
		}
		if excessOver(g.measuresAt(x, y), ceilings) > 0 {
			break
		}
		if g.at(x, y).allowed || pinned && y == limit {
			highest = y
			if y < g.closingY(x) {
				highestOpen = y
			}
		}
	}
	return highest, highestOpen
}

// extend is c with a further row, whose highest bucket is the last of points. A strip with nothing
// needed above its height counts as done to the top.
func (g *plane) extend(c *partialCover, rows []int, points layout) *partialCover {
	top := g.ys.last()
	next := &partialCover{
		points:  points,
		heights: slices.Clone(c.heights),
		area:    c.done * top,
		done:    c.done,
		reached: len(rows) - 1,
	}
	for strip := c.done + 1; strip < len(rows); strip++ {
		height := max(c.heights[strip], points[len(points)-1].y)
		if g.needed(rectangle{rows[strip-1], height, rows[strip], top}) == 0 {
			height = top
		}
		next.heights[strip] = height
		next.area += height
		if height == top && next.done == strip-1 {
			next.done = strip
		}
	}
	return next
}

// undominated drops the covers that another beats, and returns the rest with the fewest buckets first.
func undominated(covers []*partialCover) []*partialCover {
	slices.SortStableFunc(covers, func(a, b *partialCover) int {
		return cmp.Or(len(a.points)-len(b.points), b.area-a.area)
	})
	var kept []*partialCover
	for _, c := range covers {
		crowded := len(kept) >= coversPerCount && len(kept[len(kept)-coversPerCount].points) == len(c.points)
		if !crowded && !slices.ContainsFunc(kept, func(other *partialCover) bool { return other.dominates(c) }) {
			kept = append(kept, c)
		}
	}
	return kept
}
