package steploop

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSamplingFollowsTheDistribution(t *testing.T) {
	var logits []float32
	for _, probability := range []float64{0.1, 0.4, 0.2, 0.3} {
		logits = append(logits, float32(math.Log(probability)))
	}
	for sampling, want := range map[Sampling][]float64{
		{Temperature: 0, TopP: 1}:             {0, 1, 0, 0},
		{Temperature: 1, TopP: 1}:             {0.1, 0.4, 0.2, 0.3},
		{Temperature: 0.5, TopK: -1, TopP: 1}: {1. / 30, 16. / 30, 4. / 30, 9. / 30},
		{Temperature: 1, TopK: 3, TopP: 1}:    {0, 4. / 9, 2. / 9, 3. / 9},
		{Temperature: 1, TopP: 0.6}:           {0, 4. / 7, 0, 3. / 7},
	} {
		const draws = 20000
		var s sampler
		random := rand.New(rand.NewPCG(3, 4))
		got := make([]float64, len(logits))
		for range draws {
			got[s.sample(logits, sampling, random)] += 1.0 / draws
		}
		if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) <= 0.06*b }) {
			t.Errorf("%+v drew %.3f, want %.3f", sampling, got, want)
		}
	}
}
