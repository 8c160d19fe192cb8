package plan

import (
	"slices"
	"sort"
)

// A move changes a layout in place, at or near its bucket i. It returns the layout, in any order, or
// an empty one if it does not apply. No move changes a pinned bucket.
type move func(g *plane, l layout, i int) layout

// moves are drawn evenly. Those that are listed twice are the ones that succeed most often.
var moves = []move{
	(*plane).shiftY, (*plane).shiftY, (*plane).shiftRow, (*plane).shiftRow,
	(*plane).shiftBoth, (*plane).changeRow, (*plane).relocate,
	(*plane).add, (*plane).remove, (*plane).copyRow, (*plane).addRow, (*plane).removeRow,
}

// move makes one random move.
func (g *plane) move(l layout) layout {
	return moves[g.rng.IntN(len(moves))](g, l, g.rng.IntN(len(l)))
}

// stride is a distance along an axis: mostly a cell or two, and now and then up to a third of it.
func (g *plane) stride(a axis) int {
	u := g.rng.Float64()
	return 1 + int(float64(a.last())*u*u*u*u/3)
}

// near is a random index on an axis, close to from.
func (g *plane) near(from int, a axis) int {
	if g.rng.IntN(2) == 0 {
		return max(1, from-g.stride(a))
	}
	return min(a.last(), from+g.stride(a))
}

// place puts bucket i at another cell.
func place(l layout, i, x, y int) layout {
	if l[i].pinned || l[i].x == x && l[i].y == y {
		return l[:0]
	}
	l[i] = point{x: x, y: y}
	return l
}

func (g *plane) shiftY(l layout, i int) layout {
	return place(l, i, l[i].x, g.near(l[i].y, g.ys))
}

func (g *plane) shiftBoth(l layout, i int) layout {
	y := l[i].y
	if g.rng.IntN(2) == 0 {
		y = g.near(y, g.ys)
	}
	return place(l, i, g.near(l[i].x, g.xs), y)
}

// changeRow moves a bucket into the row of another.
func (g *plane) changeRow(l layout, i int) layout {
	return place(l, i, l[g.rng.IntN(len(l))].x, g.near(l[i].y, g.ys))
}

// shiftRow moves a whole row.
func (g *plane) shiftRow(l layout, i int) layout {
	from := l[i].x
	to := g.near(from, g.xs)
	for j, b := range l {
		if b.x == from && !b.pinned {
			l[j].x = to
		}
	}
	return l
}

// add puts a new bucket somewhat below bucket i, so that it takes some of that one's traffic.
func (g *plane) add(l layout, i int) layout {
	b := point{x: l[i].x, y: l[i].y}
	lower := func(from int, a axis) int { return max(1, from-g.stride(a)-g.stride(a)) }
	switch g.rng.IntN(4) {
	case 0:
		b.x = lower(b.x, g.xs)
	case 1:
		b.y = lower(b.y, g.ys)
	case 2:
		b.x = lower(b.x, g.xs)
		b.y = lower(b.y, g.ys)
	default:
		b.y = 1 + g.rng.IntN(b.y)
	}
	return append(l, b)
}

func (g *plane) remove(l layout, i int) layout {
	if l[i].pinned {
		return l[:0]
	}
	return slices.Delete(l, i, i+1)
}

// relocate takes a bucket to wherever add would put one.
func (g *plane) relocate(l layout, i int) layout {
	return g.remove(g.add(l, g.rng.IntN(len(l))), i)
}

// copyRow copies the row of bucket i to a lower x, as far up as the new row must reach.
func (g *plane) copyRow(l layout, i int) layout {
	x := 1 + g.rng.IntN(l[i].x)
	top := max(l[i].y, g.fullY)
	for _, b := range l {
		if b.x == l[i].x && b.y <= top {
			l = append(l, point{x: x, y: b.y})
		}
	}
	return l
}

// addRow starts a row before bucket i, and as high. Such a row takes all the lower cells too, so it is safe
// only with a whole ladder, which no series of small moves would build.
func (g *plane) addRow(l layout, i int) layout {
	top := max(l[i].y, g.fullY)
	left := 0
	for _, b := range l {
		if b.x < l[i].x && b.y >= top {
			left = max(left, b.x)
		}
	}
	x := left + 1 + g.rng.IntN(l[i].x-left)
	for y := 1; y <= top; y++ {
		ceilings := g.ceilingsAt(left+1, y)
		y += sort.Search(top-y, func(above int) bool { return excessOver(g.measuresAt(x, y+above+1), ceilings) > 0 })
		l = append(l, point{x: x, y: y})
	}
	return l
}

func (g *plane) removeRow(l layout, i int) layout {
	x := l[i].x
	return slices.DeleteFunc(l, func(b point) bool { return b.x == x && !b.pinned })
}
