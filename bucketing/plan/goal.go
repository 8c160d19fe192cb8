package plan

import (
	"fmt"
	"math"
)

// noSlower reports whether a candidate is forecast to be no slower than the engine's own list. That list
// itself always is, even with a few buckets added to close its holes.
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

// fewestNoSlower returns the smallest set that is no slower than the own list, or nil if none fits.
func (s *search) fewestNoSlower() *candidate {
	o := newObjective(s.demand)
	return s.descend(s.noSlower, func(miss *candidate) *objective {
		o = o.stressing(miss.forecast)
		return o
	})
}

// descend returns the smallest candidate that passes a test, or nil. Each round refines one that is smaller
// and fails, by the objective that aim gives for it. It reaches less far down after a round in vain.
func (s *search) descend(passes func(*candidate) bool, aim func(miss *candidate) *objective) *candidate {
	found := s.smallestWith(passes)
	reach := firstReach
	for range refineRounds {
		most := unlimited
		if found != nil {
			most = found.size - max(1.0/sizeSteps, reach*(found.size-s.candidates[0].size))
		}
		miss := s.nearestMiss(most)
		if miss == nil {
			break
		}
		s.refine(miss, aim(miss))
		if smaller := s.smallestWith(passes); smaller != found {
			found = smaller
		} else {
			reach *= reachDecay
		}
	}
	return found
}

// nearestMiss is the least slow of the largest candidates that fit and have at most some size, or nil.
func (s *search) nearestMiss(most float64) *candidate {
	var miss *candidate
	for _, c := range s.candidates {
		if c.choices == nil || !s.fits(c.footprint) || c.size > most {
			continue
		}
		if miss == nil || c.size > miss.size || c.forecast.shortfall() < miss.forecast.shortfall() {
			miss = c
		}
	}
	return miss
}

// knee returns the set that is no slower than the own list and past which more graphs stop paying.
func (s *search) knee() *candidate {
	rating := func(c *candidate) float64 {
		if !s.noSlower(c) {
			return unlimited
		}
		return c.value + kneePrice*c.size
	}
	s.refine(s.best(rating), newObjective(s.demand))
	return s.best(rating)
}

// fastest returns the smallest set that is as fast as any that fits. It is no slower than the own list if
// any is, and otherwise the one that comes closest.
func (s *search) fastest() *candidate {
	rating := func(c *candidate) float64 { return c.value + c.forecast.shortfall() }
	eligible := func(*candidate) bool { return true }
	if s.smallestWith(s.noSlower) != nil {
		eligible = s.noSlower
	}
	best := func() *candidate {
		return s.best(func(c *candidate) float64 {
			if !eligible(c) {
				return unlimited
			}
			return rating(c)
		})
	}
	s.refine(best(), newObjective(s.demand))
	least := rating(best())
	return s.smallestWith(func(c *candidate) bool { return eligible(c) && rating(c) <= least+negligible })
}

// fewestForPadding returns the smallest set that pads the usage no more than the options ask.
func (s *search) fewestForPadding() (*candidate, error) {
	target := s.problem.options.MaxPaddingPct
	meets := func(c *candidate) bool { return c.forecast.paddingPct <= target }
	aim := func(*candidate) *objective { return recordedObjective(s.demand) }
	if found := s.descend(meets, aim); found != nil {
		return found, nil
	}
	least := s.best(func(c *candidate) float64 { return c.forecast.paddingPct })
	return nil, fmt.Errorf("%w pads as little as %g%%: the least found is %.2f%%, with %d graphs; "+
		"a larger budget or a finer alignment may help",
		ErrNoSafeSet, target, math.Ceil(100*least.forecast.paddingPct)/100, least.footprint.graphs)
}
