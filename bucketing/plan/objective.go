package plan

import (
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// An objective folds the scenarios and the costs into the one number that a part minimises: the
// weight of each step times the blended time of its bucket. Its unit is the own list's latency.
type objective struct {
	demand *demand
	// scenarios and members are the shares of each scenario and each cost of the family.
	scenarios, members []float64
	// stepScale and costScale turn those shares into factors on weights and on milliseconds.
	stepScale, costScale []float64
}

// newObjective weights the scenarios as the outlooks say, and all costs alike.
func newObjective(d *demand) *objective {
	var scenarios []float64
	for _, outlook := range outlooks {
		scenarios = append(scenarios, outlook.weight)
	}
	return weigh(d, scenarios, slices.Repeat([]float64{1}, len(d.problem.family)))
}

// recordedObjective is the time of the recorded steps by the cost that figures are given in, which is
// what padding measures.
func recordedObjective(d *demand) *objective {
	scenarios := make([]float64, len(outlooks))
	scenarios[asRecorded] = 1
	scenarios[anyShape] = outlooks[anyShape].weight
	members := make([]float64, len(d.problem.family))
	members[0] = 1
	return weigh(d, scenarios, members)
}

// stressing returns an objective that cares more about whatever f is too slow on, and less about what it
// has room to spare on.
func (o *objective) stressing(f forecast) *objective {
	byScenario := slices.Repeat([]float64{-unlimited}, len(o.scenarios))
	byMember := slices.Repeat([]float64{-unlimited}, len(o.members))
	for i := range byScenario {
		for member := range byMember {
			byScenario[i] = max(byScenario[i], f.excess(i, member))
			byMember[member] = max(byMember[member], f.excess(i, member))
		}
	}
	return weigh(o.demand, stress(o.scenarios, byScenario), stress(o.members, byMember))
}

// stress returns shares, each changed according to its worst excess.
func stress(shares, excesses []float64) []float64 {
	shares = slices.Clone(shares)
	for i, excess := range excesses {
		if excess > 0 {
			shares[i] *= emphasis
		} else {
			shares[i] *= math.Pow(emphasis, max(-1, excess/ampleRoom))
		}
	}
	return shares
}

func weigh(d *demand, scenarios, members []float64) *objective {
	o := &objective{demand: d, scenarios: scenarios, members: members}
	yardstick := d.scenarios[usualLoad]
	if len(yardstick.steps) == 0 {
		yardstick = d.scenarios[anyShape]
	}
	for member, share := range members {
		o.costScale = append(o.costScale, share/yardstick.ownMillis[member])
	}

	var total float64
	for i, share := range scenarios {
		if len(d.scenarios[i].steps) > 0 {
			total += share
		}
	}
	o.stepScale = make([]float64, len(scenarios))
	for i, scenario := range d.scenarios {
		if len(scenario.steps) > 0 {
			o.stepScale[i] = scenarios[i] / total * scenario.feedback / o.blend(scenario.ownMillis)
		}
	}
	return o
}

// blend folds the times by each cost of the family into one.
func (o *objective) blend(millis []float64) float64 {
	var sum float64
	for member, scale := range o.costScale {
		sum += scale * millis[member]
	}
	return sum
}

// time is the blended time of one step.
func (o *objective) time(route bucketing.Route) float64 {
	var sum float64
	for member, cost := range o.demand.problem.family {
		sum += o.costScale[member] * route.Millis(cost)
	}
	return sum
}

// steps yields the steps of all scenarios, always in the same order.
func (o *objective) steps(yield func(step) bool) {
	for i, scenario := range o.demand.scenarios {
		for _, s := range scenario.steps {
			if !yield(step{s.shape, s.weight * o.stepScale[i]}) {
				return
			}
		}
	}
}

// compileCharge is what a bucket adds to the objective because it is not compiled yet.
func (p *problem) compileCharge(bucket bucketing.Shape) float64 {
	previous := p.options.Previous
	if len(previous) == 0 || previous.Contains(bucket) {
		return 0
	}
	return compilePrice
}
