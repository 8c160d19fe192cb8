package plan

import (
	"fmt"
	"math"
	"sort"
)

// noSlower reports whether a candidate is forecast to be no slower than the engine's own list. That list
// itself always counts, even with its holes closed.
func (s *search) noSlower(c *candidate) bool { return c == s.ownList || c.forecast.shortfall() == 0 }

// smallestWith returns the smallest candidate that passes a test, or nil.
func (s *search) smallestWith(passes func(*candidate) bool) *candidate {
	return s.best(func(c *candidate) float64 {
		if !passes(c) {
			return unlimited
		}
		return c.size
	})
}

// seekFewest looks for the smallest set that is no slower than the own list.
func (s *search) seekFewest() {
	o := newObjective(s.demand)
	s.descend(s.noSlower, func(miss *candidate) *objective {
		o = o.stressing(miss.forecast)
		return o
	})
}

// descend looks for the smallest candidate that passes a test. It starts from the nearest miss. Each round
// makes a new curve around that, by the objective that aim gives for it, and bisects the curve for the next
// miss.
func (s *search) descend(passes func(*candidate) bool, aim func(miss *candidate) *objective) {
	miss := s.nearestMiss(passes)
	if miss == nil {
		return
	}
	price := s.priceAt(miss.size)
	for range refineRounds {
		curve := s.refine(miss, aim(miss), price)
		if len(curve) == 0 {
			break
		}
		tried := make([]*candidate, len(curve))
		first := sort.Search(len(curve), func(i int) bool {
			tried[i] = s.add(curve[i].buckets(), curve[i].choices)
			return passes(tried[i])
		})
		last := max(0, first-1)
		miss = tried[last]
		if first == 0 && miss.size <= s.candidates[0].size {
			break // no safe set is smaller
		}
		next := slope(curve, last, price)
		if first == len(curve) {
			// The whole curve is too slow, so the next must have more graphs.
			next = min(next, price*priceDecay*priceDecay)
		}
		price = max(next, lowestPrice)
	}
}

// nearestMiss is the largest candidate that fits and is smaller than all that pass a test, or nil.
func (s *search) nearestMiss(passes func(*candidate) bool) *candidate {
	var miss *candidate
	for _, c := range s.curve() {
		if passes(c) {
			break
		}
		if c.choices != nil && s.fits(c.footprint) {
			miss = c
		}
	}
	return miss
}

// knee returns the set that is no slower than the own list and past which more graphs stop paying. It
// keeps half of the gain in warmup, unless that would leave next to no room above fewest.
func (s *search) knee(fewest *candidate) *candidate {
	most := max(s.problem.size(s.problem.ownFootprint)*latencyShare, fewest.size+latencyRoom)
	rating := func(c *candidate) float64 {
		if !s.noSlower(c) || c.size > most {
			return unlimited
		}
		return c.value + kneePrice*c.size
	}
	s.polish(s.best(rating))
	return s.best(rating)
}

// fastest returns the smallest set that is as fast as any that fits. It is no slower than the own list if
// any is, and otherwise the one that comes closest.
func (s *search) fastest() *candidate {
	demanding := s.smallestWith(s.noSlower) != nil
	rating := func(c *candidate) float64 {
		if demanding && !s.noSlower(c) {
			return unlimited
		}
		return c.value + c.forecast.shortfall()
	}
	s.polish(s.best(rating))
	least := rating(s.best(rating))
	return s.smallestWith(func(c *candidate) bool { return rating(c) <= least+negligible })
}

// fewestForPadding returns the smallest set that pads the usage no more than the options ask.
func (s *search) fewestForPadding() (*candidate, error) {
	target := s.problem.options.MaxPaddingPct
	meets := func(c *candidate) bool { return c.forecast.paddingPct <= target }
	s.descend(meets, func(*candidate) *objective { return recordedObjective(s.demand) })
	if found := s.smallestWith(meets); found != nil {
		return found, nil
	}
	least := s.best(func(c *candidate) float64 { return c.forecast.paddingPct })
	return nil, fmt.Errorf("%w pads as little as %g%%: the least found is %.2f%%, with %d graphs; "+
		"a larger budget or a finer alignment may help",
		ErrNoSafeSet, target, math.Ceil(100*least.forecast.paddingPct)/100, least.footprint.graphs)
}
