package plan

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"testing"
)

func TestChainEqualsBruteForce(t *testing.T) {
	for seed := range uint64(500) {
		rng := rand.New(rand.NewPCG(seed, 0))
		n := 2 + rng.IntN(10)
		c := chain{from: make([]int, n)}
		price, upTo := make([]float64, n), make([]float64, n)
		for j := 1; j < n; j++ {
			c.from[j] = min(j-1, c.from[j-1]+rng.IntN(3)*rng.IntN(2))
			price[j], upTo[j] = price[j-1]+rng.Float64(), upTo[j-1]+float64(rng.IntN(3))*rng.Float64()
		}
		required := rng.IntN(n)
		c.link = func(i, j int) float64 { return (upTo[j] - upTo[i]) * price[j] }
		c.tail = func(j int) float64 {
			if j < required {
				return math.Inf(1)
			}
			return (upTo[n-1] - upTo[j]) * (price[n-1] + 1)
		}
		timeOf := func(chosen uint) float64 {
			millis, i := 0.0, 0
			for j := 1; j < n; j++ {
				if chosen>>j&1 == 1 {
					if i < c.from[j] {
						return math.Inf(1)
					}
					millis, i = millis+c.link(i, j), j
				}
			}
			return millis + c.tail(i)
		}

		want := map[int]float64{}
		for chosen := uint(0); chosen < 1<<n; chosen += 2 {
			millis, length := timeOf(chosen), bits.OnesCount(chosen)
			if best, ok := want[length]; !math.IsInf(millis, 1) && (!ok || millis < best) {
				want[length] = millis
			}
		}
		choices := c.solve(n)
		if len(choices) != len(want) {
			t.Fatalf("seed %d: got %v, want the lengths of %v", seed, choices, want)
		}
		for _, got := range choices {
			var chosen uint
			for _, size := range got.candidates {
				chosen |= 1 << size
			}
			if best := want[len(got.candidates)]; math.Abs(got.value-best) > 1e-9 || math.Abs(timeOf(chosen)-best) > 1e-9 {
				t.Fatalf("seed %d: got %v, want %v ms", seed, got, best)
			}
		}
	}
}
