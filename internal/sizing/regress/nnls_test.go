package regress

import (
	"math"
	"math/rand/v2"
	"testing"
)

// A convex problem is solved exactly where the Karush-Kuhn-Tucker conditions hold.
func TestTheSolutionIsOptimal(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for trial := range 500 {
		n := 1 + random.IntN(20)
		columns := newMatrix(n, 1+random.IntN(30))
		for _, column := range columns {
			for i := range column {
				column[i] = random.NormFloat64() + float64(trial%3)
			}
		}
		g := newMatrix(n, n)
		c := make([]float64, n)
		x := make([]float64, n)
		for j := range n {
			for k := range n {
				g[j][k] = dot(columns[j], columns[k])
			}
			g[j][j] += 1e-3
			c[j] = random.NormFloat64()
			x[j] = max(0, random.NormFloat64())
		}

		solveNonNegative(g, c, x)
		for j := range n {
			slope := dot(g[j], x) - c[j]
			if x[j] < 0 || slope < -1e-7 || x[j] > 0 && math.Abs(slope) > 1e-7 {
				t.Fatalf("trial %d: x[%d] = %g with slope %g", trial, j, x[j], slope)
			}
		}
	}
}

func TestASingularMatrixIsNoticed(t *testing.T) {
	if x, ok := solveCholesky([][]float64{{1, 1}, {1, 1}}, []float64{1, 2}, []int{0, 1}); ok {
		t.Errorf("solved it as %v", x)
	}
}
