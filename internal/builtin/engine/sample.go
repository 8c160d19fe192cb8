package engine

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

type candidate struct {
	id     int32
	weight float64
}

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
		s.candidates = append(s.candidates, candidate{int32(id), math.Exp(float64(logit-logits[best]) / sampling.Temperature)})
	}
	kept := s.candidates
	if sampling.TopK > 0 || sampling.TopP < 1 {
		slices.SortFunc(kept, func(a, b candidate) int { return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(a.id, b.id)) })
		if sampling.TopK > 0 {
			kept = kept[:min(sampling.TopK, len(kept))]
		}
		kept = kept[:quantile(kept, sampling.TopP)+1]
	}
	return kept[quantile(kept, 1-random.Float64())].id
}

// quantile is the index at which the weights first add up to share of their total.
func quantile(candidates []candidate, share float64) int {
	var total float64
	for _, c := range candidates {
		total += c.weight
	}
	var sum float64
	for i, c := range candidates {
		if sum += c.weight; sum >= share*total {
			return i
		}
	}
	return len(candidates) - 1
}
