package plan

import (
	"math"
	"slices"
)

// A chain is the choice of one list of sizes from rising candidates, where a step runs in the
// smallest chosen size that holds it. Candidate 0 stands for "none yet".
type chain struct {
	sizes []int
	// millis prices the steps above candidate i and up to candidate j, run in j. It has the
	// quadrangle property, as any sum of weight times a rising cost does.
	millis func(i, j int) float64
	// tail prices the steps above candidate j, which have no graph. It is infinite if the list may
	// not end at j.
	tail func(j int) float64
	// from[j] is the lowest candidate that may come directly before j. It never falls.
	from []int
}

// A choice is a list of sizes and the time of the steps on it.
type choice struct {
	sizes  []int
	millis float64
}

// solve returns the exact best choice of each length up to most, or up to the shortest that
// works if that is longer. Lengths that cannot work are left out.
func (c chain) solve(most int) []choice {
	var choices []choice
	var before [][]int32 // for each length and last candidate, the candidate before that
	best := make([]float64, len(c.sizes))
	first, last := 0, 0 // the candidates that a list of this length can end at
	for {
		end, lowest := -1, math.Inf(1)
		for j := first; j <= last; j++ {
			if millis := best[j] + c.tail(j); millis < lowest {
				end, lowest = j, millis
			}
		}
		if end >= 0 {
			sizes := make([]int, len(before))
			for n, previous := range slices.Backward(before) {
				sizes[n], end = c.sizes[end], int(previous[end])
			}
			choices = append(choices, choice{sizes, lowest})
		}

		reach := first
		for reach+1 < len(c.sizes) && c.from[reach+1] <= min(last, reach) {
			reach++
		}
		if reach == first || len(choices) > 0 && len(before) >= most {
			return choices
		}
		next, previous := make([]float64, len(c.sizes)), make([]int32, len(c.sizes))
		// The best candidate before j never falls as j rises, so each half needs only its own side.
		var fill func(jLow, jHigh, iLow, iHigh int)
		fill = func(jLow, jHigh, iLow, iHigh int) {
			if jLow > jHigh {
				return
			}
			j := (jLow + jHigh) / 2
			next[j] = math.Inf(1)
			for i := max(iLow, c.from[j]); i <= min(iHigh, j-1); i++ {
				if millis := best[i] + c.millis(i, j); millis < next[j] {
					next[j], previous[j] = millis, int32(i)
				}
			}
			fill(jLow, j-1, iLow, int(previous[j]))
			fill(j+1, jHigh, int(previous[j]), iHigh)
		}
		fill(first+1, reach, first, last)
		best, before, first, last = next, append(before, previous), first+1, reach
	}
}
