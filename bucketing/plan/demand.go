package plan

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// An outlook is one way that traffic may turn out.
type outlook struct {
	// rate is that of the arrivals, against the recording. It is 0 where latency is not forecast.
	rate float64
	// tolerance is how much slower than the engine's own list a plan may be.
	tolerance float64
	// weight is how much it counts in the search.
	weight float64
}

// The outlooks that the code refers to.
const (
	asRecorded = 0
	usualLoad  = 1
	anyShape   = 6
)

// A step is a shape with a weight: how often it runs, times the requests that wait on it.
type step struct {
	shape  bucketing.Shape
	weight float64
}

// A scenario is the steps of one outlook. Their weighted time is the latency of all requests together.
type scenario struct {
	steps []step
	// feedback is how many times over a change in their time shows in latency.
	feedback float64
	// ownMillis is their time on the engine's own list, by each cost of the family.
	ownMillis []float64
}

// A demand is the traffic that a plan is made for. Without usage, only anyShape has steps.
type demand struct {
	problem   *problem
	scenarios [len(outlooks)]scenario
	// unpaddedMillis is the time of the recorded steps without any padding.
	unpaddedMillis float64
}

// newDemand fills in the scenarios of the given outlooks, or of all if none is given.
func newDemand(p *problem, only ...int) *demand {
	d := &demand{problem: p}
	recorded := recordedSteps(p)
	for _, s := range recorded {
		d.unpaddedMillis += s.weight * bucketing.UnpaddedMillis(p.rules, p.family[0], s.shape)
	}
	queue := measureQueue(p, recorded)
	expected := expectedShapes(p)
	for i, outlook := range outlooks {
		rng := rand.New(rand.NewPCG(1, uint64(i)))
		switch {
		case len(only) > 0 && !slices.Contains(only, i):
		case i == asRecorded:
			d.scenarios[i] = scenario{steps: recorded, feedback: 1}
		case i == anyShape:
			d.scenarios[i] = scenario{steps: spreadSteps(p, rng), feedback: 1}
		default:
			load := queue.at(outlook.rate, p.rules.Limits())
			steps := stepsAt(load, recorded, p.rules.Limits(), expected, rng)
			d.scenarios[i] = scenario{steps: steps, feedback: load.feedback}
		}
	}
	for i, millis := range d.millis(p.own) {
		d.scenarios[i].ownMillis = millis
	}
	return d
}

// recordedSteps lists, in order, the steps of the usage that the engine can run under its limits.
func recordedSteps(p *problem) []step {
	runnable := bucketing.Runnable(p.rules)
	steps := make([]step, 0, len(p.usage))
	for shape, count := range p.usage {
		if count > 0 && (runnable(shape) || !p.own.Route(shape).Missed()) {
			steps = append(steps, step{shape, float64(count)})
		}
	}
	slices.SortFunc(steps, func(a, b step) int { return a.shape.Compare(b.shape) })
	return steps
}

// expectedShapes returns the test of whether a shape may be forecast. Where a miss compiles, that is
// so only if every safe set has a bucket for it.
func expectedShapes(p *problem) func(bucketing.Shape) bool {
	if !bucketing.CompilesMisses(p.rules) {
		return bucketing.Runnable(p.rules)
	}
	var corners []bucketing.Shape
	for _, region := range p.rules.Admissible() {
		corners = append(corners, region.Largest())
	}
	admissible := bucketing.FirstFit(bucketing.NewSet(corners...), bucketing.Shape.Compare)
	return func(shape bucketing.Shape) bool { return admissible(shape) >= 0 }
}

// stepsAt draws the steps that the recorded requests would run in under another load. The prompts and
// the output tokens are the same, and the decode batches differ.
func stepsAt(
	load load, recorded []step, limits bucketing.Limits, expected func(bucketing.Shape) bool, rng *rand.Rand,
) []step {
	var prefills, decodes []step
	for _, s := range recorded {
		if s.shape.Phase == bucketing.Prefill {
			prefills = append(prefills, step{s.shape, s.weight * load.waiting})
		} else {
			decodes = append(decodes, step{s.shape, s.weight * float64(s.shape.Batch)})
		}
	}
	steps := slices.Concat(resample(prefills), resample(decodes))
	for i, s := range steps {
		var drawn bucketing.Shape
		if s.shape.Phase == bucketing.Prefill {
			drawn = relength(s.shape, limits, rng)
		} else {
			drawn = rebatch(s.shape, load.batchScale, limits, rng)
		}
		if expected(drawn) {
			steps[i].shape = drawn
		}
	}
	return steps
}

// resample returns a fixed number of steps of equal weight, taken at even spaces along the weights of
// steps. So the work on a scenario does not grow with the recording.
func resample(steps []step) []step {
	var total float64
	for _, s := range steps {
		total += s.weight
	}
	share := total / draws
	sample := make([]step, 0, draws)
	var passed float64
	for _, s := range steps {
		passed += s.weight
		for (float64(len(sample))+0.5)*share < passed {
			sample = append(sample, step{s.shape, share})
		}
	}
	return sample
}

// spreadSteps draws admissible shapes evenly on a log scale, as many of each phase. Each is weighted
// so that it takes the same time on the engine's own list.
func spreadSteps(p *problem, rng *rand.Rand) []step {
	logWidth := func(v bucketing.Interval) float64 { return math.Log(float64(v.Max+2) / float64(v.Min+1)) }
	draw := func(v bucketing.Interval) int {
		return min(v.Max, int(float64(v.Min+1)*math.Exp(logWidth(v)*rng.Float64()))-1)
	}

	// A region is known here by its largest shape.
	regions := map[bucketing.Shape]bucketing.Region{}
	var volumes [2][]step
	for _, r := range p.rules.Admissible() {
		regions[r.Largest()] = r
		volume := logWidth(r.Batch) * logWidth(r.Query) * logWidth(r.Blocks)
		volumes[r.Phase] = append(volumes[r.Phase], step{r.Largest(), volume})
	}
	steps := slices.Concat(resample(volumes[bucketing.Prefill]), resample(volumes[bucketing.Decode]))
	for i, s := range steps {
		r := regions[s.shape]
		shape := bucketing.Shape{Phase: r.Phase, Batch: draw(r.Batch), Query: draw(r.Query), Blocks: draw(r.Blocks)}
		steps[i] = step{shape, 1 / p.own.Route(shape).Millis(p.family[0])}
	}
	return steps
}
