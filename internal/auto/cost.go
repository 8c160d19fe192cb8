package auto

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// How far a measured bucket may be from what the last cost says of it.
const (
	// usualMisfit is what a bucket's time varies by from run to run on a quiet host.
	usualMisfit = 0.1
	// noisyMisfit is what it varies by on a busy one. That much is forgiven only if, by the new times,
	// the last plan passes its bound by no more than usualMisfit.
	noisyMisfit = 0.25
)

// steadyCost returns the step cost of the last plan for as long as it explains the times that fitted
// was measured on, and otherwise fitted. last is zero if there is no plan.
//
// A plan goes right up to its bound on slowdown, so by any new fit it is a little over. If the cost
// followed every new recording, so would the plan, and each start would compile anew.
func steadyCost(rules bucketing.Rules, last configfiles.File, fitted *bucketing.CostModel) *bucketing.CostModel {
	cost := last.Criteria.Cost
	if cost == nil || len(cost.Measured) == 0 || len(fitted.Measured) == 0 || cost.BlockSize != fitted.BlockSize {
		return fitted
	}
	misfit := costfit.Misfit(cost, fitted)
	if misfit > noisyMisfit {
		return fitted
	}
	if misfit > usualMisfit {
		slowdown := bucketing.Assess(rules, last.Buckets, nil, bucketing.Criteria{Cost: fitted}).WorstSlowdown
		if slowdown > (1+usualMisfit)*bucketing.DefaultMaxSlowdown {
			return fitted
		}
	}
	kept := *cost
	kept.Compile = fitted.Compile
	kept.Memory = fitted.Memory
	return &kept
}
