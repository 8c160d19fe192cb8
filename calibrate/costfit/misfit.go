package costfit

import (
	"math"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Misfit says how far an earlier cost is from the times that fitted was measured on. It is the largest
// relative error in any measured bucket, so 0.1 is a tenth. It is 0 if fitted has no measurements.
//
// A host that is slower in every bucket alike changes no plan, so the errors are taken after both
// have been brought to one level.
func Misfit(earlier, fitted *bucketing.CostModel) float64 {
	var ratios []float64
	for _, measured := range fitted.Measured {
		expected := earlier.StepMillis(measured.Bucket)
		if expected == 0 {
			return math.Inf(1)
		}
		ratios = append(ratios, measured.Millis/expected)
	}
	if len(ratios) == 0 {
		return 0
	}
	slices.Sort(ratios)
	level := ratios[len(ratios)/2]
	return max(1-ratios[0]/level, ratios[len(ratios)-1]/level-1)
}
