package cpu

import (
	"math"
	"testing"
)

func TestExpIsAccurate(t *testing.T) {
	for x := float32(-80); x <= 80; x += 0.003 {
		// The argument's own rounding is magnified by its size.
		off := math.Abs(float64(exp(x))/math.Exp(float64(x)) - 1)
		if off > 5e-7+1e-7*math.Abs(float64(x)) {
			t.Fatalf("exp(%g) is off by %g", x, off)
		}
	}
	if exp(-1e30) != 0 || exp(1e30) != exp(80) {
		t.Error("exp does not saturate")
	}
}
