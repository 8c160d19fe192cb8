package plan

import (
	"cmp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Plan chooses a safe set for usage. With a budget, usage may be empty, and the buckets are then spread
// over all the shapes that the engine can meet.
func Plan(rules bucketing.Rules, usage bucketing.Usage, options Options) (Result, error) {
	p, err := newProblem(rules, usage, options)
	if err != nil {
		return Result{}, err
	}
	if err := p.checkUsage(); err != nil {
		return Result{}, err
	}
	p.leaveMargin()
	s, err := newSearch(p)
	if err != nil {
		return Result{}, err
	}
	offer, err := s.offer()
	if err != nil {
		return Result{}, err
	}

	// A padding target takes the place of the promise to be no slower.
	slower := options.MaxPaddingPct == 0 && !s.noSlower(offer.wanted)
	var replays *replayer
	if options.Replay != nil && options.MaxPaddingPct == 0 {
		replays, err = newReplayer(s)
		if err != nil {
			return Result{}, err
		}
		var grown *candidate
		grown, slower, err = replays.grow(offer.wanted)
		if err != nil {
			return Result{}, err
		}
		offer.growTo(grown)
	}
	chosen, err := s.previousOr(offer.wanted, replays)
	if err != nil {
		return Result{}, err
	}

	result := Result{
		Buckets:      chosen.buckets,
		Chosen:       chosen.point(),
		ForStart:     offer.forStart.point(),
		ForLatency:   offer.forLatency.point(),
		Own:          s.evaluate(rules.Default()).point(),
		Curve:        s.points(offer.wanted),
		KeptPrevious: chosen != offer.wanted,
		Warnings:     p.warnings(),
	}
	if slower {
		result.Warnings = append(result.Warnings,
			"this plan is expected to be slower than the default set at some load; a larger budget would help")
	}
	return result, nil
}

// An offer is the set that each preference gives, and the one that the options ask for.
type offer struct{ forStart, forLatency, wanted *candidate }

func (s *search) offer() (offer, error) {
	p := s.problem
	if s.smallestWith(s.noSlower) == nil {
		s.surveyTo(lowestPrice)
	}
	compiles := bucketing.CompilesMisses(p.rules)
	if compiles {
		s.seekFewest()
	}
	if s.smallestWith(s.noSlower) == nil {
		// If the own list cannot be made safe, the search goes on without it.
		if err := s.admitOwnList(); err != nil && !s.fitsAny() {
			return offer{}, err
		}
	}
	if !s.fitsAny() {
		return offer{}, p.overBudget(s.candidates[0].footprint)
	}

	var o offer
	if fewest := s.smallestWith(s.noSlower); compiles && fewest != nil {
		o.forStart = fewest
		o.forLatency = s.knee(fewest)
	} else {
		// Either graphs are cheap, or the budget leaves no choice.
		fastest := s.fastest()
		o = offer{forStart: fastest, forLatency: fastest, wanted: fastest}
	}

	var err error
	switch {
	case p.options.MaxPaddingPct > 0:
		o.wanted, err = s.fewestForPadding()
	case o.wanted != nil:
	case p.options.hasBudget():
		o.wanted = s.fastest()
	case p.options.Prefer == PreferLatency:
		o.wanted = o.forLatency
	default:
		o.wanted = o.forStart
	}
	return o, err
}

// growTo puts grown in the place of the wanted set, and of any other that it has outgrown on the way.
func (o *offer) growTo(grown *candidate) {
	for _, c := range []**candidate{&o.forStart, &o.forLatency} {
		if *c == o.wanted || (*c).size >= o.wanted.size && (*c).size <= grown.size {
			*c = grown
		}
	}
	o.wanted = grown
}

// previousOr returns the previous set if it still meets the options and fresh is not clearly better.
// replays may be nil.
func (s *search) previousOr(fresh *candidate, replays *replayer) (*candidate, error) {
	p := s.problem
	if len(p.options.Previous) == 0 || !p.assess(p.options.Previous).Safe {
		return fresh, nil
	}
	previous := s.evaluate(p.options.Previous)
	missesTarget := p.options.MaxPaddingPct > 0 && previous.forecast.paddingPct > p.options.MaxPaddingPct
	if !s.fits(previous.footprint) || missesTarget || s.clearlyBetter(fresh, previous) {
		return fresh, nil
	}
	if replays != nil {
		excess, err := replays.excess(previous)
		if err != nil || excess > 0 {
			return fresh, err
		}
	}
	return previous, nil
}

// clearlyBetter reports whether fresh is worth the compiles that a change from previous costs.
func (s *search) clearlyBetter(fresh, previous *candidate) bool {
	if bucketing.CompilesMisses(s.problem.rules) && fresh.size <= (1-clearlyFewer)*previous.size {
		return true
	}
	faster := previous.forecast.latency() - fresh.forecast.latency()
	fasterOverall := previous.forecast.overall - fresh.forecast.overall
	return max(faster, fasterOverall) > clearlyFaster
}

func (c *candidate) point() Point {
	return Point{
		Graphs:        c.footprint.graphs,
		PaddingPct:    c.forecast.paddingPct,
		LatencyPct:    100 * c.forecast.latency(),
		WarmupSeconds: c.footprint.seconds,
		MemoryBytes:   c.footprint.bytes,
	}
}

// points describes the curve, with fresh as the one point for its number of graphs.
func (s *search) points(fresh *candidate) []Point {
	points := []Point{fresh.point()}
	for _, c := range slices.Backward(s.curve()) {
		if s.fits(c.footprint) {
			points = append(points, c.point())
		}
	}
	slices.SortStableFunc(points, func(a, b Point) int { return cmp.Compare(a.Graphs, b.Graphs) })
	return slices.CompactFunc(points, func(a, b Point) bool { return a.Graphs == b.Graphs })
}
