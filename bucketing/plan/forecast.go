package plan

import "github.com/bucketwarm/bucketwarm/bucketing"

// Forecast is the change in mean request latency, in percent, if the requests behind usage ran on set
// in place of baseline. It is negative if set is faster, and 0 if usage has no step to go by.
//
// It is a model, made from the usage alone: each step counts once for every request that waits on it,
// and slower steps make larger batches. It leaves out compiles.
func Forecast(
	rules bucketing.Rules, usage bucketing.Usage, criteria bucketing.Criteria, set, baseline bucketing.Set,
) float64 {
	cost := criteria.For(rules).Cost
	p := &problem{
		rules:  rules,
		usage:  usage,
		family: []bucketing.Cost{cost},
		own:    bucketing.NewRouter(rules, rules.Default()),
	}
	d := newDemand(p, usualLoad)
	millis := func(buckets bucketing.Set) float64 {
		loaded, _ := rules.Load(buckets)
		return d.millis(bucketing.NewRouter(rules, loaded))[usualLoad][0]
	}
	return 100 * d.scenarios[usualLoad].change(millis(set), millis(baseline))
}

// change is how much latency rises when the scenario takes millis in place of baseline.
func (s *scenario) change(millis, baseline float64) float64 {
	if baseline == 0 {
		return 0
	}
	// A gain shrinks the batches, which weakens the feedback, so latency never reaches zero.
	ratio := millis / baseline
	if ratio < 1 {
		return 1/(1+s.feedback*(1/ratio-1)) - 1
	}
	return s.feedback * (ratio - 1)
}

// A table has a number for each scenario and each cost of the family.
type table [len(outlooks)][]float64

// millis is the time of the scenarios on the buckets of router.
func (d *demand) millis(router *bucketing.Router) table {
	family := d.problem.family
	var millis table
	weights := make([]float64, len(router.Buckets()))
	for i, scenario := range d.scenarios {
		millis[i] = make([]float64, len(family))
		add := func(route bucketing.Route, weight float64) {
			for member, cost := range family {
				millis[i][member] += weight * route.Millis(cost)
			}
		}
		clear(weights)
		for _, s := range scenario.steps {
			route := router.Route(s.shape)
			if route.Missed() {
				add(route, s.weight)
			} else {
				weights[route.Index] += s.weight
			}
		}
		for j, bucket := range router.Buckets() {
			if weights[j] > 0 {
				add(bucketing.Route{Bucket: bucket, Index: j}, weights[j])
			}
		}
	}
	return millis
}

// A forecast is how a set serves the demand.
type forecast struct {
	// changes are those of latency against the engine's own list.
	changes table
	// overall is their mean, by the weights of the outlooks.
	overall    float64
	paddingPct float64
}

func (d *demand) forecast(loaded bucketing.Set) forecast {
	millis := d.millis(bucketing.NewRouter(d.problem.rules, loaded))
	var f forecast
	var sum, weights float64
	for i, scenario := range d.scenarios {
		for member, own := range scenario.ownMillis {
			change := scenario.change(millis[i][member], own)
			f.changes[i] = append(f.changes[i], change)
			if own > 0 {
				sum += outlooks[i].weight * change
				weights += outlooks[i].weight
			}
		}
	}
	f.overall = sum / weights
	if d.unpaddedMillis > 0 {
		f.paddingPct = 100 * (millis[asRecorded][0]/d.unpaddedMillis - 1)
	}
	return f
}

// latency is the change at the recorded load, by the cost that figures are given in.
func (f forecast) latency() float64 { return f.changes[usualLoad][0] }

// excess is how far one scenario, by one cost, is past its tolerance. It is negative if there is room.
func (f forecast) excess(scenario, member int) float64 {
	tolerance := outlooks[scenario].tolerance
	if member > 0 {
		tolerance = familyLeniency*tolerance + familyTolerance
	}
	return f.changes[scenario][member] - tolerance
}

// shortfall is the largest excess. It is 0 for a set that is no slower than the own list.
func (f forecast) shortfall() float64 {
	var worst float64
	for i, changes := range f.changes {
		for member := range changes {
			worst = max(worst, f.excess(i, member))
		}
	}
	return worst
}
