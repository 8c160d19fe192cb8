package costfit

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

const (
	// sharingRounds is how often the estimates of the buckets in doubt are corrected.
	sharingRounds = 8
	// A step says little of a pass that is a small part of it, so that pass is not recorded. It must
	// be leastOfStep of the whole step, and leastOfDoubt of the part that was in doubt.
	leastOfStep  = 0.1
	leastOfDoubt = 0.25
)

// estimate is the time of a pass in some bucket.
type estimate struct {
	millis  float64
	inDoubt bool
}

type estimates map[bucketing.Shape]estimate

// share divides the time of each new step among its passes, in proportion to their estimates. So a
// step that the host delayed looks delayed in every pass, and is not mistaken for a slow bucket.
func (c *Collector) share() {
	fresh := c.window[len(c.window)-c.unshared:]
	if slices.ContainsFunc(fresh, func(s step) bool { return len(s.buckets) > 1 }) {
		estimates := c.firstEstimates()
		for range sharingRounds {
			estimates.correct(c.window)
		}
		for _, s := range fresh {
			c.shareStep(s, estimates)
		}
	}
	c.unshared = 0
	c.window = slices.Delete(c.window, 0, max(0, len(c.window)-windowSteps))
}

func (c *Collector) shareStep(s step, estimates estimates) {
	if len(s.buckets) == 1 {
		return // it was recorded as it came
	}
	known, doubted := estimates.split(s)
	whole := known + doubted
	for _, bucket := range s.buckets {
		e := estimates[bucket]
		if e.inDoubt && e.millis >= leastOfStep*whole && e.millis >= leastOfDoubt*doubted {
			c.observe(bucket, s.millis*e.millis/whole)
		}
	}
}

// firstEstimates gives each bucket in the window the time that it takes alone or, if that is in
// doubt, the time that a fit to all steps so far predicts.
func (c *Collector) firstEstimates() estimates {
	model := FromTimes(c.all, c.BlockSize)
	first := estimates{}
	for _, s := range c.window {
		for _, bucket := range s.buckets {
			if _, found := first[bucket]; found {
				continue
			}
			if c.inDoubt(bucket) {
				first[bucket] = estimate{millis: model.StepMillis(bucket), inDoubt: true}
			} else {
				first[bucket] = estimate{millis: TypicalMillis(c.alone[bucket].histogram)}
			}
		}
	}
	return first
}

// correct scales each estimate in doubt by the typical error of the steps that it is part of, once
// the known passes are taken out of them.
func (e estimates) correct(steps []step) {
	// Noise can make the known passes seem to take a whole step. This much is always left.
	const leastLeft = 0.01

	ratios := bucketing.Times{} // a histogram holds a ratio as well as it does a time
	for _, s := range steps {
		known, doubted := e.split(s)
		left := max(s.millis-known, leastLeft*s.millis)
		for _, bucket := range s.buckets {
			if e[bucket].inDoubt {
				ratios.Observe(bucket, left/doubted)
			}
		}
	}
	for bucket, ofBucket := range ratios {
		e[bucket] = estimate{millis: TypicalMillis(ofBucket.Steps) * e[bucket].millis, inDoubt: true}
	}
}

// split sums the estimates of a step's passes: those that are known, and those in doubt.
func (e estimates) split(s step) (known, doubted float64) {
	for _, bucket := range s.buckets {
		pass := e[bucket]
		if pass.inDoubt {
			doubted += pass.millis
		} else {
			known += pass.millis
		}
	}
	return known, doubted
}
