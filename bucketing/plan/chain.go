package plan

import (
	"math"
	"slices"
)

// A chain is the problem of choosing one list from rising candidates, where a step runs in the
// smallest chosen candidate that holds it. Candidate 0 stands for "none yet".
type chain struct {
	// link is the value of the steps above candidate i and up to candidate j, run in j. It has the
	// quadrangle property, as any sum of weights times a rising cost does.
	link func(i, j int) float64
	// tail is the value of the steps above candidate j, which have no graph. It is infinite if the list
	// may not end at j.
	tail func(j int) float64
	// from[j] is the lowest candidate that may come directly before j. It never falls.
	from []int
}

// A path is a solution of a chain: the chosen candidates, in order, and their value.
type path struct {
	candidates []int
	value      float64
}

// solve returns the exact best path of each length up to most, or the shortest that works if that is
// longer. Lengths that cannot work are left out.
func (c chain) solve(most int) []path {
	var paths []path
	// best[j] is the least value of a path of the current length that ends at j, for j from first to
	// last. before[n][j] is the candidate before j on such a path of length n+1.
	best := make([]float64, len(c.from))
	var before [][]int32
	first, last := 0, 0
	for {
		end, lowest := -1, math.Inf(1)
		for j := first; j <= last; j++ {
			if value := best[j] + c.tail(j); value < lowest {
				end, lowest = j, value
			}
		}
		if end >= 0 {
			paths = append(paths, path{trace(before, end), lowest})
		}

		reach := first
		for reach+1 < len(c.from) && c.from[reach+1] <= min(last, reach) {
			reach++
		}
		if reach == first || len(paths) > 0 && len(before) >= most {
			return paths
		}
		next := layer{c, best, make([]float64, len(best)), make([]int32, len(best))}
		next.fill(first+1, reach, first, last)
		best = next.best
		before = append(before, next.before)
		first, last = first+1, reach
	}
}

// trace lists the candidates of the path that ends at end.
func trace(before [][]int32, end int) []int {
	candidates := make([]int, len(before))
	for n, previous := range slices.Backward(before) {
		candidates[n] = end
		end = int(previous[end])
	}
	return candidates
}

// A layer has the best paths of one length, made from those that are one shorter.
type layer struct {
	chain         chain
	shorter, best []float64
	before        []int32
}

// fill finds the paths that end from jLow to jHigh, given that the candidate before lies from iLow to
// iHigh. The best candidate before j never falls as j rises, so each half needs only its own side.
func (l *layer) fill(jLow, jHigh, iLow, iHigh int) {
	if jLow > jHigh {
		return
	}
	j := (jLow + jHigh) / 2
	l.best[j] = math.Inf(1)
	for i := max(iLow, l.chain.from[j]); i <= min(iHigh, j-1); i++ {
		if value := l.shorter[i] + l.chain.link(i, j); value < l.best[j] {
			l.best[j] = value
			l.before[j] = int32(i)
		}
	}
	l.fill(jLow, j-1, iLow, int(l.before[j]))
	l.fill(j+1, jHigh, int(l.before[j]), iHigh)
}
