package fit

import (
	"math"
	"math/rand/v2"
	"testing"

	"gonum.org/v1/gonum/mat"
)

// A convex problem is solved exactly where the Karush-Kuhn-Tucker conditions hold.
func TestNNLSIsOptimal(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for trial := range 500 {
		n := 1 + random.IntN(20)
		a, c, x := mat.NewDense(n, 1+random.IntN(30), nil), make([]float64, n), make([]float64, n)
		a.Apply(func(_, _ int, _ float64) float64 { return random.NormFloat64() + float64(trial%3) }, a)
		var g mat.SymDense
		g.SymOuterK(1, a)
		for j := range n {
			g.SetSym(j, j, g.At(j, j)+1e-3)
			c[j], x[j] = random.NormFloat64(), max(0, random.NormFloat64())
		}
		nnls(&g, c, x)
		var gradient mat.VecDense
		gradient.MulVec(&g, mat.NewVecDense(n, x))
		for j := range n {
			if slope := gradient.AtVec(j) - c[j]; x[j] < 0 || slope < -1e-7 || x[j] > 0 && math.Abs(slope) > 1e-7 {
				t.Fatalf("trial %d: x[%d] = %g with slope %g", trial, j, x[j], slope)
			}
		}
	}
}
