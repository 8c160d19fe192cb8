package plan

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A candidate is a set that the search has found and forecast.
type candidate struct {
	buckets   bucketing.Set
	footprint footprint
	size      float64
	forecast  forecast
	// choices has its share of each part. It is nil for a set that did not come from the parts.
	choices []choice
	// value is its overall forecast, with the charge for the buckets that are not compiled yet.
	value float64
	// verified means that it has passed [bucketing.Assess].
	verified bool
}

// A search holds the candidates for one plan.
type search struct {
	problem *problem
	demand  *demand
	parts   []part
	// candidates are in order of size.
	candidates []*candidate
	// surveyed is the lowest price that the candidates reach, or 0 before the first survey.
	surveyed float64
	// ceiling is the most that a plan may take, besides any budget: as a rule, what the own list does.
	ceiling footprint
	// ownList is the engine's own list with its holes closed, once that has been needed.
	ownList *candidate
}

// newSearch surveys the space, from the smallest safe set to the largest that the options could want.
func newSearch(p *problem) (*search, error) {
	parts, err := partsOf(p)
	if err != nil {
		return nil, err
	}
	s := &search{problem: p, demand: newDemand(p), parts: parts, ceiling: p.ownFootprint}
	if p.options.MaxPaddingPct > 0 {
		s.ceiling = footprint{graphs: max(maxPlanned, p.options.MaxGraphs)}
	}
	if s.parts != nil {
		s.surveyTo(p.lowestWanted())
	}
	if len(s.candidates) == 0 && s.parts != nil && p.options.Align > 0 {
		return nil, fmt.Errorf("%w runs every shape within %g times its cost on the default set, with query lengths "+
			"on multiples of %d; allow more slowdown or a finer alignment",
			ErrNoSafeSet, p.options.Criteria.MaxSlowdown, p.options.Align)
	}
	if len(s.candidates) > 0 && s.verify(s.candidates[0]) {
		return s, nil
	}

	// The parts do not describe these rules, or leave no way to a safe set.
	s.candidates = nil
	if err := s.admitOwnList(); err != nil {
		return nil, err
	}
	s.parts = []part{subset{p, s.ownList.buckets}}
	s.surveyed = 0
	s.surveyTo(lowestPrice)
	return s, nil
}

// lowestWanted is the lowest price of a graph that the options are likely to want.
func (p *problem) lowestWanted() float64 {
	if p.options.hasBudget() || p.options.MaxPaddingPct > 0 || !bucketing.CompilesMisses(p.rules) {
		return lowestPrice
	}
	return kneePrice * priceDecay
}

// surveyTo adds candidates up to where a graph saves less than lowest, unless that was done before.
func (s *search) surveyTo(lowest float64) {
	if s.surveyed != 0 && s.surveyed <= lowest {
		return
	}
	s.surveyed = lowest
	p := s.problem
	curve := surveyParts(s.parts, newObjective(s.demand), lowest, float64(s.ceiling.graphs))

	// Forecasts take time, so they thin out as sets grow. The last set that fits is always among them.
	fits := func(i int) bool { return i < len(curve) && s.fits(p.footprint(curve[i].buckets())) }
	var last float64
	for i, each := range curve {
		if i == 0 || fits(i) && (each.size >= last*curveGrowth || !fits(i+1)) {
			s.add(each.buckets(), each.choices)
			last = each.size
		}
	}
}

// surveyParts combines the surveys of all parts. The curve is empty if a part has no safe choice.
func surveyParts(parts []part, o *objective, lowest, most float64) []combination {
	offers := make([][]choice, len(parts))
	for i, part := range parts {
		offers[i] = part.survey(o, lowest, most)
	}
	return combine(offers)
}

// refine searches harder around a candidate, where a graph is worth price. It returns the part of the new
// curve that fits.
func (s *search) refine(near *candidate, o *objective, price float64) []combination {
	offers := make([][]choice, len(s.parts))
	for i, part := range s.parts {
		offers[i] = part.refine(o, near.choices[i], price)
	}
	tooLarge := func(c combination) bool { return !s.fits(s.problem.footprint(c.buckets())) }
	return slices.DeleteFunc(combine(offers), tooLarge)
}

// polish refines a candidate for overall latency, and adds what it finds of about that size.
func (s *search) polish(c *candidate) {
	if c.choices == nil {
		return
	}
	for _, each := range s.refine(c, newObjective(s.demand), s.priceAt(c.size)) {
		if math.Abs(each.size-c.size) <= nearby {
			s.add(each.buckets(), each.choices)
		}
	}
}

// priceAt is what one more graph saves at some size, by the candidates around it.
func (s *search) priceAt(size float64) float64 {
	var curve []combination
	at := 0
	for i, c := range s.curve() {
		curve = append(curve, combination{size: c.size, value: c.value})
		if c.size <= size {
			at = i
		}
	}
	return slope(curve, at, kneePrice)
}

// slope is what one more graph saves around point i of a curve, or otherwise if it has only one point.
func slope(curve []combination, i int, otherwise float64) float64 {
	from := curve[max(0, i-nearby)]
	to := curve[min(len(curve)-1, i+nearby)]
	if to.size == from.size {
		return otherwise
	}
	return max(lowestPrice, (from.value-to.value)/(to.size-from.size))
}

// curve lists the candidates that beat all others of their size or less.
func (s *search) curve() []*candidate {
	return improving(s.candidates, func(c *candidate) float64 { return c.value })
}

// evaluate forecasts the set that the engine loads from buckets.
func (s *search) evaluate(buckets bucketing.Set) *candidate {
	p := s.problem
	loaded, _ := p.rules.Load(buckets)
	c := &candidate{buckets: loaded, footprint: p.footprint(loaded), forecast: s.demand.forecast(loaded)}
	c.size = p.size(c.footprint)
	c.value = c.forecast.overall
	for _, bucket := range loaded {
		c.value += p.compileCharge(bucket)
	}
	return c
}

func (s *search) add(buckets bucketing.Set, choices []choice) *candidate {
	c := s.evaluate(buckets)
	c.choices = choices
	s.candidates = append(s.candidates, c)
	slices.SortStableFunc(s.candidates, func(a, b *candidate) int {
		return cmp.Or(cmp.Compare(a.size, b.size), cmp.Compare(a.value, b.value))
	})
	return c
}

// admitOwnList makes a candidate of the engine's own list with its holes closed. That is the plan of
// last resort, so from now on any plan may take as much as it does.
func (s *search) admitOwnList() error {
	if s.ownList != nil {
		return nil
	}
	p := s.problem
	closed, err := p.complete(p.rules.Default())
	if err != nil {
		return err
	}
	s.ownList = s.add(closed, nil)
	if !s.ownList.footprint.within(s.ceiling) {
		s.ceiling = s.ownList.footprint
	}
	return nil
}

func (s *search) fits(f footprint) bool {
	return f.within(s.ceiling) && f.within(s.problem.options.budget())
}

// fitsAny reports whether some safe candidate fits.
func (s *search) fitsAny() bool {
	return s.smallestWith(func(*candidate) bool { return true }) != nil
}

// verify reports whether a candidate is safe. The parts find only safe sets, as far as they know the
// engine's rules, but the verdict is not theirs to give.
func (s *search) verify(c *candidate) bool {
	c.verified = c.verified || s.problem.assess(c.buckets).Safe
	return c.verified
}

// best returns the safe candidate that fits and has the lowest rating, the smaller of equals. It returns
// nil if every rating is infinite.
func (s *search) best(rating func(*candidate) float64) *candidate {
	for {
		var best *candidate
		lowest := unlimited
		for _, c := range s.candidates {
			if s.fits(c.footprint) && rating(c) < lowest {
				best, lowest = c, rating(c)
			}
		}
		if best == nil || s.verify(best) {
			return best
		}
		s.candidates = slices.DeleteFunc(s.candidates, func(c *candidate) bool { return c == best })
	}
}
