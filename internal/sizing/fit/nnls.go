package fit

import (
	"slices"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"
)

// nnls minimises x'Gx/2 - c'x over x >= 0, for a positive definite G. With G = A'A and c = A'b,
// that is the non-negative least squares solution of Ax = b. It is Lawson and Hanson's active-set
// method, started from the feasible point x, which it overwrites.
func nnls(g *mat.SymDense, c, x []float64) {
	var free []int
	for j := range x {
		if x[j] > 0 {
			free = append(free, j)
		}
	}
	tolerance := 1e-11 * floats.Norm(c, 2)
	// Each round lowers the objective, so only rounding could make one repeat.
	for range 10 * len(x) {
		free = descend(g, c, x, free)
		steepest, slope := -1, tolerance
		for j := range x {
			if x[j] > 0 {
				continue
			}
			gain := c[j]
			for _, k := range free {
				gain -= g.At(j, k) * x[k]
			}
			if gain > slope {
				steepest, slope = j, gain
			}
		}
		if steepest < 0 {
			return
		}
		free = append(free, steepest)
	}
}

// descend moves x towards the unconstrained minimum over the free variables, fixing at zero each
// one that gets there first. It returns those that stay free.
func descend(g *mat.SymDense, c, x []float64, free []int) []int {
	for len(free) > 0 {
		var (
			sub      mat.SymDense
			cholesky mat.Cholesky
		)
		sub.SubsetSym(g, free)
		target := mat.NewVecDense(len(free), nil)
		for i, j := range free {
			target.SetVec(i, c[j])
		}
		if !cholesky.Factorize(&sub) || cholesky.SolveVecTo(target, target) != nil {
			break // singular to rounding: x is feasible, and as good as can be told
		}
		step, blocking := 1.0, -1
		for i, j := range free {
			if z := target.AtVec(i); z < 0 && x[j]/(x[j]-z) < step {
				step, blocking = x[j]/(x[j]-z), i
			}
		}
		for i, j := range free {
			x[j] = max(0, x[j]+step*(target.AtVec(i)-x[j]))
		}
		if blocking < 0 {
			break
		}
		x[free[blocking]] = 0
		free = slices.Delete(free, blocking, blocking+1)
	}
	return free
}
