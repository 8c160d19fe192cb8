package steploop

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
)

// Sampling says how tokens are drawn.
type Sampling struct {
	// Temperature 0 always takes the likeliest token.
	Temperature float64
	// TopK, if positive, keeps only that many of the likeliest tokens.
	TopK int
	// TopP then keeps the fewest whose probability adds up to it. 1 keeps all.
	TopP float64
}

func (s Sampling) validate() error {
	switch {
	case s.Temperature < 0:
		return fmt.Errorf("temperature is %g: want 0 or more", s.Temperature)
	case s.TopP <= 0 || s.TopP > 1:
		return fmt.Errorf("top_p is %g: want above 0, up to 1", s.TopP)
	}
	return nil
}

// sampler keeps its scratch space from one token to the next.
type sampler struct{ candidates []candidate }

// candidate is a token, with a weight in proportion to its probability.
type candidate struct {
	id     int32
	weight float64
}

// sample draws a token from the scores that the model gave each.
func (s *sampler) sample(logits []float32, sampling Sampling, random *rand.Rand) int32 {
	best := 0
	for id, logit := range logits {
		if logit > logits[best] {
			best = id
		}
	}
	if sampling.Temperature == 0 {
		return int32(best)
	}

	s.candidates = s.candidates[:0]
	for id, logit := range logits {
		// Subtracting the best score keeps the exponential from overflowing.
		weight := math.Exp(float64(logit-logits[best]) / sampling.Temperature)
		s.candidates = append(s.candidates, candidate{id: int32(id), weight: weight})
	}
	kept := likeliest(s.candidates, sampling)
	return kept[quantile(kept, 1-random.Float64())].id
}

// likeliest returns the candidates that TopK and TopP keep. It may reorder its argument.
func likeliest(candidates []candidate, sampling Sampling) []candidate {
	if sampling.TopK <= 0 && sampling.TopP == 1 {
		return candidates
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(a.id, b.id))
	})
	if sampling.TopK > 0 {
		candidates = candidates[:min(sampling.TopK, len(candidates))]
	}
	return candidates[:quantile(candidates, sampling.TopP)+1]
}

// quantile is the index at which the weights first add up to share of their total.
func quantile(candidates []candidate, share float64) int {
	var total float64
	for _, c := range candidates {
		total += c.weight
	}
	var sum float64
	for i, c := range candidates {
		sum += c.weight
		if sum >= share*total {
			return i
		}
	}
	return len(candidates) - 1
}
