package plan

import "fmt"

// A replayer compares candidates with the engine's own list by [Options.Replay].
type replayer struct {
	search *search
	own    Latency
}

func newReplayer(s *search) (*replayer, error) {
	own, err := s.problem.options.Replay(s.problem.rules.Default())
	if err != nil {
		return nil, fmt.Errorf("replay the default set: %w", err)
	}
	return &replayer{search: s, own: own}, nil
}

// excess is how far the replay of a candidate is past its tolerances, or 0 if it is no slower.
func (r *replayer) excess(c *candidate) (float64, error) {
	latency, err := r.search.problem.options.Replay(c.buckets)
	if err != nil {
		return 0, fmt.Errorf("replay a plan of %d graphs: %w", c.footprint.graphs, err)
	}
	over := func(millis, own, tolerance float64) float64 {
		if own == 0 {
			return 0
		}
		return max(0, millis/own-1-tolerance)
	}
	return max(
		over(latency.MeanMillis, r.own.MeanMillis, replayMeanTolerance),
		over(latency.P99Millis, r.own.P99Millis, replayTailTolerance),
	), nil
}

// grow returns the first candidate, from start on up the curve, whose replay is no slower. The last
// resort is the own list. If that cannot be had, it returns the least slow, and says so.
func (r *replayer) grow(start *candidate) (found *candidate, slower bool, err error) {
	s := r.search
	leastExcess := unlimited
	for c := start; c != nil && c != s.ownList; c = r.after(c) {
		excess, err := r.excess(c)
		if err != nil || excess == 0 {
			return c, false, err
		}
		if excess < leastExcess {
			found, leastExcess = c, excess
		}
	}
	if err := s.admitOwnList(); err == nil && s.fits(s.ownList.footprint) {
		return s.ownList, false, nil
	}
	return found, true, nil
}

// after is the next candidate to try after c, or nil if there is none.
func (r *replayer) after(c *candidate) *candidate {
	s := r.search
	larger := func(next *candidate) bool { return next.size >= c.size*replayGrowth && next.value < c.value }
	if s.smallestWith(larger) == nil {
		s.surveyTo(lowestPrice)
	}
	return s.smallestWith(larger)
}
