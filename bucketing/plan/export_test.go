package plan

import (
	"maps"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// A Judge applies the test that a default plan must pass with the fewest graphs. It prices each phase
// apart, so that brute force can try every pair of them.
type Judge struct{ demand *demand }

// PhaseMillis is the time of one phase of each scenario.
type PhaseMillis [len(outlooks)]float64

func NewJudge(rules bucketing.Rules, usage bucketing.Usage, criteria bucketing.Criteria) (Judge, error) {
	p, err := newProblem(rules, usage, Options{Criteria: criteria})
	if err != nil {
		return Judge{}, err
	}
	// Small limits have few shapes, so the steps are much quicker to go through once they are merged.
	d := newDemand(p)
	for i, scenario := range d.scenarios {
		weights := map[bucketing.Shape]float64{}
		for _, s := range scenario.steps {
			weights[s.shape] += s.weight
		}
		d.scenarios[i].steps = nil
		for _, shape := range slices.SortedFunc(maps.Keys(weights), bucketing.Shape.Compare) {
			d.scenarios[i].steps = append(d.scenarios[i].steps, step{shape, weights[shape]})
		}
	}
	return Judge{d}, nil
}

// Millis prices the steps that have a bucket in set.
func (j Judge) Millis(set bucketing.Set) PhaseMillis {
	p := j.demand.problem
	lookup := p.rules.Lookup(set)
	var millis PhaseMillis
	for i, scenario := range j.demand.scenarios {
		for _, s := range scenario.steps {
			if found := lookup(s.shape); found >= 0 {
				millis[i] += s.weight * p.family[0].StepMillis(set[found])
			}
		}
	}
	return millis
}

// NoSlower reports whether every scenario keeps its tolerance, give or take slack.
func (j Judge) NoSlower(prefill, decode PhaseMillis, slack float64) bool {
	for i := range j.demand.scenarios {
		scenario := &j.demand.scenarios[i]
		if scenario.change(prefill[i]+decode[i], scenario.ownMillis[0]) > outlooks[i].tolerance+slack {
			return false
		}
	}
	return true
}
