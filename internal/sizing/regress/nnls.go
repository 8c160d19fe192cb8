package regress

import (
	"math"
	"slices"
)

// solveNonNegative minimises x'Gx/2 - c'x over x >= 0, for a positive definite G. With G = A'A and
// c = A'b, that is the non-negative least squares solution of Ax = b.
//
// This is Lawson and Hanson's active-set method. It starts from x, which must not be negative, and
// leaves the solution there.
func solveNonNegative(g [][]float64, c, x []float64) {
	var free []int // the variables that are not held at zero
	for j := range x {
		if x[j] > 0 {
			free = append(free, j)
		}
	}
	tolerance := 1e-11 * math.Sqrt(dot(c, c))

	// Each round lowers the objective, so only rounding could make one repeat.
	for range 10 * len(x) {
		free = descend(g, c, x, free)
		steepest, steepestSlope := -1, tolerance
		for j := range x {
			if x[j] > 0 {
				continue
			}
			slope := c[j] - dot(g[j], x)
			if slope > steepestSlope {
				steepest, steepestSlope = j, slope
			}
		}
		if steepest < 0 {
			return
		}
		free = append(free, steepest)
	}
}

// descend moves x towards the unconstrained minimum over the free variables. A variable that
// reaches zero on the way is held there. It returns those that stay free.
func descend(g [][]float64, c, x []float64, free []int) []int {
	for len(free) > 0 {
		target, ok := solveCholesky(g, c, free)
		if !ok {
			break // G is singular to rounding, so x is as good as can be told
		}
		step, blocking := 1.0, -1
		for i, j := range free {
			if target[i] >= 0 {
				continue
			}
			stepToZero := x[j] / (x[j] - target[i])
			if stepToZero < step {
				step, blocking = stepToZero, i
			}
		}
		for i, j := range free {
			x[j] = max(0, x[j]+step*(target[i]-x[j]))
		}
		if blocking < 0 {
			break
		}
		x[free[blocking]] = 0
		free = slices.Delete(free, blocking, blocking+1)
	}
	return free
}

// solveCholesky solves Gx = c, using only the given rows and columns. It reports false if that part
// of G is not positive definite.
func solveCholesky(g [][]float64, c []float64, indices []int) (x []float64, ok bool) {
	n := len(indices)

	// Factor G as LL', where L is lower triangular.
	lower := newMatrix(n, n)
	for i := range n {
		for j := range i {
			rest := g[indices[i]][indices[j]] - dot(lower[i][:j], lower[j][:j])
			lower[i][j] = rest / lower[j][j]
		}
		pivot := g[indices[i]][indices[i]] - dot(lower[i][:i], lower[i][:i])
		if pivot <= 0 || math.IsNaN(pivot) {
			return nil, false
		}
		lower[i][i] = math.Sqrt(pivot)
	}

	// Solve Ly = c, and then L'x = y.
	x = make([]float64, n)
	for i := range n {
		x[i] = (c[indices[i]] - dot(lower[i][:i], x[:i])) / lower[i][i]
	}
	for i := n - 1; i >= 0; i-- {
		for j := i + 1; j < n; j++ {
			x[i] -= lower[j][i] * x[j]
		}
		x[i] /= lower[i][i]
	}
	return x, true
}

// newMatrix returns a matrix of zeros, as a slice of rows.
func newMatrix(rows, columns int) [][]float64 {
	cells := make([]float64, rows*columns)
	return slices.AppendSeq(make([][]float64, 0, rows), slices.Chunk(cells, columns))
}

func dot(a, b []float64) float64 {
	var sum float64
	for i, value := range a {
		sum += value * b[i]
	}
	return sum
}
