package plan

import (
	"cmp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A subset is the one part of rules whose lookup the planner cannot see into. It starts from a safe
// set and drops buckets, asking the rules each time, so its sets are safe but not the smallest.
type subset struct {
	problem *problem
	safe    bucketing.Set
}

// survey drops the buckets that draw the least traffic first.
func (s subset) survey(o *objective, _, _ float64) []choice {
	p := s.problem
	router := bucketing.NewRouter(p.rules, s.safe)
	traffic := map[bucketing.Shape]float64{}
	for step := range o.steps {
		traffic[router.Route(step.shape).Bucket] += step.weight
	}
	optional := s.safe.Without(p.pinned)
	slices.SortStableFunc(optional, func(a, b bucketing.Shape) int { return cmp.Compare(traffic[a], traffic[b]) })

	set := s.safe
	choices := []choice{s.choice(o, set)}
	for _, bucket := range optional[:min(len(optional), maxPlanned)] {
		fewer, _ := p.rules.Load(set.Without(bucketing.Set{bucket}))
		if len(fewer) < len(set) && p.assess(fewer).Safe {
			set = fewer
			choices = append(choices, s.choice(o, set))
		}
	}
	return choices
}

func (s subset) choice(o *objective, set bucketing.Set) choice {
	p := s.problem
	return choice{set, p.size(p.footprint(set)), o.demand.forecast(set).overall}
}

func (subset) refine(_ *objective, near choice, _ float64) []choice { return []choice{near} }
