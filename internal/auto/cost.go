package auto

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
)

// costTolerance is how far a measured bucket may be from what the last cost says of it. It is about
// what the same bucket varies by from run to run.
const costTolerance = 0.1

// steadyCost returns the step cost of the last plan for as long as it explains the times that fitted
// was measured on, and otherwise fitted. last may be nil.
//
// A plan goes right up to its bound on slowdown, so by any new fit it is a little over. If the cost
// followed every new recording, so would the plan, and each start would compile anew.
func steadyCost(last, fitted *bucketing.CostModel) *bucketing.CostModel {
	if last == nil || len(last.Measured) == 0 || len(fitted.Measured) == 0 || last.BlockSize != fitted.BlockSize {
		return fitted
	}
	if costfit.Misfit(last, fitted) > costTolerance {
		return fitted
	}
	kept := *last
	kept.Compile = fitted.Compile
	kept.Memory = fitted.Memory
	return &kept
}
