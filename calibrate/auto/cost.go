package auto

import (
	"math"

	"github.com/bucketwarm/bucketwarm/bucketing"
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
	var ratios []float64
	for _, measured := range fitted.Measured {
		ratios = append(ratios, measured.Millis/last.StepMillis(measured.Bucket))
	}
	// A host that is slower in every bucket alike changes no plan, so only the spread counts.
	level := median(ratios)
	for _, ratio := range ratios {
		if math.Abs(ratio/level-1) > costTolerance {
			return fitted
		}
	}
	kept := *last
	kept.Compile = fitted.Compile
	kept.Memory = fitted.Memory
	return &kept
}
