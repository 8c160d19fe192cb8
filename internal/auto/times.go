package auto

import (
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
)

// times takes each bucket's step times from the most recent tables that have any. They must be from
// the running version of the engine if any table is, since a new version may have new kernels.
func (h History) times(tables []table, limits bucketing.Limits) bucketing.Times {
	thisVersion, anyVersion := bucketing.Times{}, bucketing.Times{}
	for _, t := range tables {
		if !sameKernels(t.Limits, limits) {
			continue
		}
		addOlder(anyVersion, t)
		if t.EngineVersion == h.origin.EngineVersion {
			addOlder(thisVersion, t)
		}
	}
	if len(thisVersion) > 0 {
		return thisVersion
	}
	return anyVersion
}

// enoughTimedSteps in a bucket say all there is to say of its time, so older ones are not added.
const enoughTimedSteps = 100

// addOlder adds the times of t to those of more recent tables.
//
// Its host may have been busier or idler than theirs, which would make the buckets that only it ran
// look dear or cheap. So its times are first brought to the same level.
func addOlder(sum bucketing.Times, t table) {
	level := relativeSpeed(sum, t.Times)
	for bucket, timing := range t.Times {
		if sum[bucket].Steps.Count() >= enoughTimedSteps {
			timing.Steps = nil
		}
		timing.Steps = timing.Steps.Scaled(level)
		sum.Add(bucketing.Times{bucket: timing})
	}
}

// relativeSpeed is how many times as long a step takes in recent as in older, by the buckets that both
// have timed. It is 1 if there are none.
func relativeSpeed(recent, older bucketing.Times) float64 {
	var ratios []float64
	for bucket, timing := range older {
		was, is := costfit.TypicalMillis(timing.Steps), costfit.TypicalMillis(recent[bucket].Steps)
		if was > 0 && is > 0 {
			ratios = append(ratios, is/was)
		}
	}
	if len(ratios) == 0 {
		return 1
	}
	slices.Sort(ratios)
	return ratios[len(ratios)/2]
}

// sameKernels reports whether a bucket does the same work under both limits.
func sameKernels(a, b bucketing.Limits) bool {
	return a.BlockSize == b.BlockSize && a.ContiguousPA == b.ContiguousPA && a.SpeculativeTokens == b.SpeculativeTokens
}
